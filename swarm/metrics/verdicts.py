"""In words: whether a peer's work counts now, and what each of its flags means, with the figures behind it."""

from statistics import median
from typing import NamedTuple

from swarmpulse.schemas.checks import EXPLANATIONS, FAILED_CHECKS
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.metrics.account import Account
from swarmpulse.swarm.metrics.plausibility import IMPLAUSIBLE_FLAGS

_NO_CREDIT = "It gets no credit for what it reports, and is left out of the loss and the speed."
_ONLY_A_NOTICE = "None: its work counts as usual."


class Verdict(NamedTuple):
    counted: bool
    text: str


class FlagInWords(NamedTuple):
    flag: str
    text: str
    effect: str


def is_counted(peer: PeerStatus, spec: RunSpec) -> Verdict:
    if peer.id in spec.banned:
        return Verdict(False, "The organiser has banned it, so it is in none of the run's figures.")
    if FAILED_CHECKS in peer.flags:
        return Verdict(False, "Its updates fail the coordinator's checks, so they go into no step.")
    if set(peer.flags) & set(IMPLAUSIBLE_FLAGS) and not spec.task.coordinator_steps:
        return Verdict(False, "The coordinator does not believe its counts.")
    if peer.state == "training":
        return Verdict(True, "It trains, and its work counts.")
    why = {
        "syncing": "It is still loading the model or the weights",
        "paused": f"It is paused ({peer.pause_reason or 'it gives no reason'})",
        "stopping": "It is about to leave",
        "left": f"It has left ({peer.failure or peer.ending or 'it gave no reason'})",
        "lost": "Its reports have stopped",
    }[peer.state]
    return Verdict(False, f"{why}." + " Its earlier work keeps its credit." * bool(peer.credit))


def flags_in_words(
    peer: PeerStatus, account: Account, status: RunStatus, spec: RunSpec, fault: str | None
) -> list[FlagInWords]:
    """Explain each of the peer's flags and its effect. `fault` is what the checks have found, if anything."""
    rates = [each.samples_per_second for each in status.peers if each.samples_per_second]
    usual_rate = _figure(median(rates) if rates else None)
    ratio = f"{spec.max_speed_ratio:g}"
    own_step = _figure(peer.step)
    no_credit = "It is left out of the loss and the speed." if spec.task.coordinator_steps else _NO_CREDIT
    words = {
        "step_outlier": (
            f"It reports step {own_step}, and the run is at {_figure(status.step)}.",
            "Its step is not believed.",
        ),
        "loss_outlier": (
            f"It reports a loss of {_figure(peer.loss)} over {_figure(account.weight)} samples, and the run's is "
            f"{_figure(status.loss)}.",
            "Its loss is left out of the run's, or weighs less in it.",
        ),
        "speed_outlier": (
            f"It reports {_figure(peer.samples_per_second)} samples a second. The median peer does {usual_rate}, and "
            f"up to {ratio} times that is believed, for tokens too.",
            "It is left out of the run's speed and ETA.",
        ),
        "counter_jumped": (
            f"It claims {_figure(account.samples)} samples and {_figure(account.tokens or 0)} tokens. That is more "
            f"than {ratio} times the median peer's speed, now {usual_rate} samples a second, can explain.",
            no_credit,
        ),
        "counter_went_back": (
            f"Its total, now {_figure(account.samples)} samples, fell without a restart.",
            no_credit,
        ),
        FAILED_CHECKS: (
            f"The coordinator has found that {EXPLANATIONS.get(fault or '', 'its updates fail the checks')}. It has "
            f"{_figure(peer.samples_accepted)} samples in the model, and its last report told of "
            f"{_figure(account.samples)}.",
            "Its updates go into no step until they pass again.",
        ),
        "straggler": (f"It is at step {own_step}, and the run at {_figure(status.step)}.", _ONLY_A_NOTICE),
        "averaging_failed": (
            f"Its last round of averaging failed. So far {_figure(peer.failed_rounds)} have.",
            "It took that step on its own gradients. Its samples count as usual.",
        ),
        "weights_differ": (
            f"Near step {own_step}, its weights were more than 0.1% from the others'.",
            "The coordinator takes no copy of the model from it. Its samples count as usual.",
        ),
        "cannot_obey": (
            "It is a stock hivemind trainer, which reads no decisions.",
            "It trains on after a stop or a pause, and nobody waits for its answer.",
        ),
        "estimated_total": (
            f"It publishes no total, so its {_figure(account.samples)} samples are estimated from its steps.",
            "The run's total is an estimate too.",
        ),
    }
    return [FlagInWords(flag, *words[flag]) for flag in peer.flags]


def _figure(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
