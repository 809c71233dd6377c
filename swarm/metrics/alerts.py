"""An organiser's alert rules, and the built-in one for a loss spike. Each alert is announced as it begins and ends."""

import difflib
import operator
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple, Self

from swarmpulse.schemas.durations import SECONDS, parse_duration
from swarmpulse.schemas.status import RunStatus

LOSS_SPIKE = "loss spike"
USER_PREFIX = "user/"
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "==": operator.eq, "!=": operator.ne}
_COMPARISONS |= {"<": operator.lt, ">": operator.gt}
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_RULE = re.compile(rf"([A-Za-z0-9_./-]{{1,37}}) ?({'|'.join(_COMPARISONS)}) ?({_NUMBER})(?: for (.+))?", re.ASCII)
_LONGEST_RULE = 100

_READINGS = 60
_LEAST_READINGS = 8
_DEVIATIONS = 8
_LEAST_SHARE = 0.3
_LEAST_RISE = 0.25
_CALM_READINGS = 8


_RATES = ("steps_per_second", "samples_per_second", "tokens_per_second")
FIGURES: dict[str, Callable[[RunStatus], float | None]] = {
    **{name: operator.attrgetter(name) for name in ("step", "loss", "eval_loss", "eval_perplexity", "passes")},
    **{name: operator.attrgetter(name) for name in ("active_peers", "progress", "eta_seconds", "banned")},
    **{name: operator.attrgetter(name) for name in ("samples_total", "tokens_total", "samples_accepted")},
    **{name: operator.attrgetter(name) for name in _RATES},
    "flagged_peers": lambda status: sum(bool(peer.flags) for peer in status.peers),
}


@dataclass(frozen=True)
class Rule:
    """An alert rule, such as `active_peers < 3 for 10m`. A name that is not in `FIGURES` means a custom metric."""

    text: str
    name: str
    comparison: str
    threshold: float
    seconds: float

    @classmethod
    def parse(cls, given: object) -> Self:
        text = " ".join(str(given).split())
        found = _RULE.fullmatch(text) if len(text) <= _LONGEST_RULE else None
        if found is None:
            raise ValueError(f'{text!a:.80} is not a rule. Quote one like "active_peers < 3 for 10m" or "loss > 4"')
        name, comparison, threshold, duration = found.groups()
        is_plain = name in FIGURES or name.startswith(USER_PREFIX)
        if not is_plain and (close := difflib.get_close_matches(name, FIGURES, n=1, cutoff=0.8)):
            raise ValueError(f"did you mean {close[0]}? For a metric of your own, write {USER_PREFIX}{name}")
        return cls(text, name, comparison, float(threshold), parse_duration(duration or 0, SECONDS))

    def read(self, status: RunStatus) -> float | None:
        if self.name in _RATES and FIGURES[self.name](status) is None:
            return 0.0 if self._stands_still(status) else None
        if self.name in FIGURES:
            return FIGURES[self.name](status)
        return status.user_metrics.get(self.name, status.user_metrics.get(self.name.removeprefix(USER_PREFIX)))

    def _stands_still(self, status: RunStatus) -> bool:
        """Whether an unknown rate counts as 0. A training peer may be just starting, so that needs a `for` duration."""
        has_begun = status.tokens_total if self.name == "tokens_per_second" else status.samples_total
        is_clear = self.seconds or not any(peer.state == "training" for peer in status.peers)
        return status.state == "running" and bool(has_begun and is_clear)

    def holds(self, value: float) -> bool:
        return bool(_COMPARISONS[self.comparison](value, self.threshold))


class Change(NamedTuple):
    """The beginning or the end of an alert."""

    name: str
    began: bool
    detail: str


class Alerts:
    """Tracks alerts. Store `firing`, each active one's threshold or usual loss, so that a restart repeats none."""

    def __init__(self, rules: Iterable[Rule], firing: Mapping[str, float]) -> None:
        self._rules = list(dict.fromkeys(rules))
        known = {LOSS_SPIKE, *(rule.text for rule in self._rules)}
        self.firing = {name: level for name, level in firing.items() if name in known}
        self._true_since: dict[Rule, float] = {}
        self._losses: deque[float] = deque(maxlen=_READINGS)
        self._readings_in_spike = 0
        self._calm_readings = 0
        self._work: tuple[int | None, int] | None = None

    def review(self, status: RunStatus) -> list[Change]:
        """The alerts that begin or end now. Unknown figures change none, nor does the run's end, when all leave."""
        if status.state not in ("running", "paused"):
            return []
        return list(filter(None, [*(self._review_rule(rule, status) for rule in self._rules), self._spike(status)]))

    def _review_rule(self, rule: Rule, status: RunStatus) -> Change | None:
        value = rule.read(status)
        if value is None or not rule.holds(value):
            self._true_since.pop(rule, None)
        if value is None:
            return None
        detail = f"{rule.name} is {value:,.6g}"
        if not rule.holds(value):
            return None if self.firing.pop(rule.text, None) is None else Change(rule.text, False, detail)
        since = self._true_since.setdefault(rule, status.updated_at)
        if rule.text in self.firing or status.updated_at - since < rule.seconds:
            return None
        self.firing[rule.text] = rule.threshold
        return Change(rule.text, True, detail)

    def _spike(self, status: RunStatus) -> Change | None:
        """The start or end of a loss spike, if any. Only a refresh that brings new work counts as a reading."""
        loss = status.loss
        if loss is None or self._work == (status.step, status.samples_total):
            return None
        self._work = status.step, status.samples_total
        if LOSS_SPIKE in self.firing:
            return self._end_of_spike(loss)
        if len(self._losses) >= _LEAST_READINGS:
            usual = median(self._losses)
            if loss > usual + self._least_rise(usual):
                self.firing[LOSS_SPIKE] = usual
                self._readings_in_spike = self._calm_readings = 0
                return Change(LOSS_SPIKE, True, f"the loss is {loss:.4g}, and was about {usual:.4g}")
        self._losses.append(loss)
        return None

    def _end_of_spike(self, loss: float) -> Change | None:
        """End the spike only after several calm readings in a row, so that a swinging loss raises one alert."""
        usual = self.firing[LOSS_SPIKE]
        self._readings_in_spike += 1
        is_calm = loss <= usual + self._least_rise(usual) / 2
        self._calm_readings = self._calm_readings + 1 if is_calm else 0
        if self._calm_readings >= _CALM_READINGS:
            detail = f"the loss is back at {loss:.4g}"
        elif self._readings_in_spike >= 10 * _READINGS:
            self._losses.clear()
            detail = f"the loss has stayed up, at {loss:.4g}, which now counts as usual"
        else:
            return None
        del self.firing[LOSS_SPIKE]
        return Change(LOSS_SPIKE, False, detail)

    def _least_rise(self, usual: float) -> float:
        noise = median(abs(each - usual) for each in self._losses) if self._losses else 0.0
        return max(_DEVIATIONS * noise, _LEAST_SHARE * abs(usual), _LEAST_RISE)
