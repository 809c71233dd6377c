"""Whose updates go into a sparse run's steps. docs/security.md says what these rules achieve.

Every update is screened, which needs no data. Where the coordinator has the data, it also recomputes a sequence now
and then. No single result leaves a peer out, since honest ones differ in device, precision and dropout.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence

from swarmpulse.schemas.checks import Check, CheckHistory, Fault

_WINDOW = 8
_FAILED_SCREENS = 4
_FAILED_WITNESSES = 3
_ALIGNMENTS = 32
_EVIDENCE = 7.0  # a log-likelihood ratio
_LEAST_UNEXPLAINED = 0.05  # checks of one update can agree almost exactly, and that is no evidence
_HONEST_SPREAD = 3.0  # honest alignments drift, and can stay a little below zero for several updates
_NOISE_WINDOW = 24  # a small model's honest alignments can stay near zero for ten checks
_NOISE_CEILING = 49.0  # a sum of `_NOISE_WINDOW` squared standard normal values is below this 99.8% of the time
_CLEAR_SIGNAL = 28.0  # a sum of a few squares that noise does not reach
_PROVING_CHECKS = 3
_PROVING_TIME = 60.0
_RECOVERY_CHECKS = 6
_FOUND_BY_CHECKS = ("not_computed", "points_away", "noise")
_URGENCY = 8
_NORMS = 16
_MOST_PEERS = 4096


def newcomer_share(target_batch_size: int) -> int:
    """The most samples that an unproven peer is credited with in one step while other peers work."""
    return math.ceil(target_batch_size / 2)


class Trust:
    """Tracks which peers are proven and which are left out. In a run that recomputes nothing, screens alone decide."""

    def __init__(self, histories: Mapping[str, CheckHistory] | None = None, *, recomputes: bool = False) -> None:
        self.recomputes = recomputes
        self.interrupted = False
        """True while a run's checker is down. Excluded peers stay excluded, and newcomers stay newcomers."""
        self.gradient_norms: deque[float] = deque(maxlen=_NORMS)
        """The gradient norms of the most recently recomputed sequences."""
        self.histories = dict(histories or {})  # least recently heard first
        self.left_out: Mapping[str, Fault] = {}
        self.proven: frozenset[str] = frozenset()
        """This and `left_out` are replaced, never mutated, so other threads may read them."""
        self._owed: Counter[str] = Counter()
        self._publish()

    def screened(self, peer: str, fault: Fault | None, now: float, *, overclaims: bool = False) -> None:
        """Record the result of screening an update. It `overclaims` if it claims more samples than an update may."""
        history = self._history_of(peer)
        history.screens = [*history.screens, fault][-_WINDOW:]
        if fault or overclaims or history.clean_since is None:
            history.clean_since = now
        faults = Counter(filter(None, history.screens))
        is_clean = len(history.screens) == _WINDOW and not faults
        if faults.total() >= _FAILED_SCREENS and fault:
            self._leave_out(history, faults.most_common(1)[0][0])
        elif history.left_out:
            if is_clean and (not self.recomputes or (self.interrupted and history.left_out not in _FOUND_BY_CHECKS)):
                self._take_back(history)
        elif not self.recomputes:
            self._set_proven(history, not overclaims and (history.proven or is_clean))

    def review(self, now: float) -> None:
        """Update who is proven. Without recomputing, time suffices: in a slow step a newcomer can send few updates."""
        for history in self.histories.values():
            if self.recomputes:  # it may have been proven at an earlier start, which checked nothing
                self._set_proven(history, history.proven and history.witnesses.count(True) >= _PROVING_CHECKS)
            elif (
                not history.left_out and history.clean_since is not None and now - history.clean_since >= _PROVING_TIME
            ):
                self._set_proven(history, True)

    def checked(self, peer: str, check: Check) -> None:
        history = self._history_of(peer)
        history.witnesses = [*history.witnesses, check.witnessed][-_WINDOW:]
        if check.gradient_norm:
            self.gradient_norms.append(check.gradient_norm)
        if check.alignment is not None:
            history.alignments = [*history.alignments, check.alignment][-_ALIGNMENTS:]
        if history.left_out:
            if _has_recovered(history):
                self._take_back(history)
        elif fault := _fault_in_checks(history):
            self._leave_out(history, fault)
        elif history.witnesses[-_PROVING_CHECKS:] == [True] * _PROVING_CHECKS:
            self._set_proven(history, True)

    def urgency(self, peer: str, share_of_step: float) -> float:
        """How often to check this peer, relative to a small peer that has always passed."""
        history = self.histories.get(peer)
        if history is not None and history.left_out:  # its updates are not used, so there is no hurry
            return _URGENCY / 2 if _looks_well(history) else 1
        is_doubted = history is None or not history.proven or not _looks_well(history)
        return 1 + _URGENCY * (is_doubted + min(share_of_step, 1))

    def next_to_check(self, shares_of_step: Mapping[str, float]) -> str:
        """Choose the next peer to check, by a round robin that is weighted by `urgency`."""
        self._owed.update({peer: round(self.urgency(peer, share)) for peer, share in shares_of_step.items()})
        chosen = max(shares_of_step, key=self._owed.__getitem__)
        del self._owed[chosen]
        return chosen

    def _history_of(self, peer: str) -> CheckHistory:
        history = self.histories[peer] = self.histories.pop(peer) if peer in self.histories else CheckHistory()
        if len(self.histories) > _MOST_PEERS:  # a forgotten peer is a newcomer again, as it could be with a new key
            oldest = next(iter(self.histories))
            del self.histories[oldest], self._owed[oldest]
            self._publish()
        return history

    def _leave_out(self, history: CheckHistory, fault: Fault) -> None:
        if history.left_out != fault:
            history.left_out = fault
            history.proven = False
            history.witnesses = []
            history.alignments = []
            self._publish()

    def _take_back(self, history: CheckHistory) -> None:
        history.left_out = None
        history.screens = []
        history.clean_since = None
        history.witnesses = history.witnesses[-_RECOVERY_CHECKS:]
        history.alignments = history.alignments[-_RECOVERY_CHECKS:]
        self._publish()

    def _set_proven(self, history: CheckHistory, proven: bool) -> None:
        if history.proven != proven:
            history.proven = proven
            self._publish()

    def _publish(self) -> None:
        self.left_out = {peer: each.left_out for peer, each in self.histories.items() if each.left_out}
        self.proven = frozenset(peer for peer, each in self.histories.items() if each.proven)


def _fault_in_checks(history: CheckHistory) -> Fault | None:
    alignments = history.alignments
    if history.witnesses.count(False) >= _FAILED_WITNESSES:
        return "not_computed"
    stretches = (alignments[start:] for start in range(len(alignments)))
    if any(_evidence_of_direction(each, _HONEST_SPREAD) <= -_EVIDENCE for each in stretches):
        return "points_away"
    # Gradients of one model share a few directions, so real updates give large values, of either sign.
    if len(alignments) >= _NOISE_WINDOW and _sum_of_squares(alignments[-_NOISE_WINDOW:]) < _NOISE_CEILING:
        return "noise"
    return None


def _evidence_of_direction(alignments: Sequence[float], added_spread: float = 0.0) -> float:
    """The log-likelihood ratio of Student's test against a mean of zero, with the sign of the mean."""
    count = len(alignments)
    explained = sum(alignments) ** 2 / (count * (_sum_of_squares(alignments) + count * added_spread**2) or 1)
    return math.copysign((count - 1) / 2 * math.log(max(1 - explained, _LEAST_UNEXPLAINED)), sum(alignments))


def _sum_of_squares(alignments: Sequence[float]) -> float:
    return sum(each**2 for each in alignments)


def _looks_well(history: CheckHistory) -> bool:
    recent = history.alignments[-_PROVING_CHECKS:]
    points_well = not recent or (sum(recent) > 0 and _sum_of_squares(recent) >= _CLEAR_SIGNAL)
    return points_well and all(history.witnesses[-_PROVING_CHECKS:]) and not any(history.screens[-_PROVING_CHECKS:])


def _has_recovered(history: CheckHistory) -> bool:
    if history.witnesses[-_RECOVERY_CHECKS:] != [True] * _RECOVERY_CHECKS or any(history.screens[-_PROVING_CHECKS:]):
        return False
    recent = history.alignments[-_RECOVERY_CHECKS:]
    return not recent or (_evidence_of_direction(recent) >= _EVIDENCE / 2 and _sum_of_squares(recent) >= _CLEAR_SIGNAL)
