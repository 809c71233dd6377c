"""Whose updates go into a sparse run's steps. docs/security.md says what these rules achieve.

Every update is screened, which needs no data. Where the coordinator has the data, it also recomputes a sequence now
and then. No single result leaves a peer out, since honest ones differ in device, precision and dropout.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence

from swarmpulse.schemas.checks import Check, Conduct, Fault

_WINDOW = 8
_FAILED_SCREENS = 4
_FAILED_WITNESSES = 3
_ALIGNMENTS = 32
_EVIDENCE = 7.0  # a log-likelihood ratio
_LEAST_UNEXPLAINED = 0.05  # checks of one update can agree almost exactly, and that is no evidence
_HONEST_SPREAD = 3.0  # honest alignments drift, and can stay a little below zero for several updates
_NOISE_WINDOW = 24  # a small model's honest alignments can stay near zero for ten checks
_NOISE_CEILING = 49.0  # so many squares of standard normal values stay below it 998 times in 1,000
_CLEAR_SIGNAL = 28.0  # a sum of a few squares that noise does not reach
_PROVING_CHECKS = 3
_PROVING_TIME = 60.0
_RECOVERY_CHECKS = 6
_FOUND_BY_CHECKS = ("not_computed", "points_away", "noise")
_URGENCY = 8
_NORMS = 16
_MOST_PEERS = 4096


def newcomer_share(target_batch_size: int) -> int:
    """The most that a peer counts for in one step until it is proven, if anybody else works."""
    return math.ceil(target_batch_size / 2)


class Trust:
    """Where nothing is recomputed, screens alone prove a peer and bring it back."""

    def __init__(self, conducts: Mapping[str, Conduct] | None = None, *, recomputes: bool = False) -> None:
        self.recomputes = recomputes
        self.interrupted = False
        """True while a run that `recomputes` cannot. Excluded peers stay excluded, and newcomers stay newcomers."""
        self.gradient_norms: deque[float] = deque(maxlen=_NORMS)
        """Of the sequences that were last recomputed."""
        self.conducts = dict(conducts or {})  # the least lately heard first
        self.left_out: Mapping[str, Fault] = {}
        self.proven: frozenset[str] = frozenset()
        """Both are replaced and never changed, so other threads may read them."""
        self._owed: Counter[str] = Counter()
        self._publish()

    def screened(self, peer: str, fault: Fault | None, now: float, *, overclaims: bool = False) -> None:
        """An update `overclaims` if it names more samples than any step counts."""
        conduct = self._conduct_of(peer)
        conduct.screens = [*conduct.screens, fault][-_WINDOW:]
        if fault or overclaims or conduct.clean_since is None:
            conduct.clean_since = now
        faults = Counter(filter(None, conduct.screens))
        is_clean = len(conduct.screens) == _WINDOW and not faults
        if faults.total() >= _FAILED_SCREENS and fault:
            self._leave_out(conduct, faults.most_common(1)[0][0])
        elif conduct.left_out:
            if is_clean and (not self.recomputes or (self.interrupted and conduct.left_out not in _FOUND_BY_CHECKS)):
                self._take_back(conduct)
        elif not self.recomputes:
            self._set_proven(conduct, not overclaims and (conduct.proven or is_clean))

    def review(self, now: float) -> None:
        """Without recomputing, time proves a newcomer: one that waits for a slow step has no chance to send more."""
        for conduct in self.conducts.values():
            if self.recomputes:  # it may have been proven at an earlier start, which checked nothing
                self._set_proven(conduct, conduct.proven and conduct.witnesses.count(True) >= _PROVING_CHECKS)
            elif (
                not conduct.left_out and conduct.clean_since is not None and now - conduct.clean_since >= _PROVING_TIME
            ):
                self._set_proven(conduct, True)

    def checked(self, peer: str, check: Check) -> None:
        conduct = self._conduct_of(peer)
        conduct.witnesses = [*conduct.witnesses, check.witnessed][-_WINDOW:]
        if check.gradient_norm:
            self.gradient_norms.append(check.gradient_norm)
        if check.alignment is not None:
            conduct.alignments = [*conduct.alignments, check.alignment][-_ALIGNMENTS:]
        if conduct.left_out:
            if _has_recovered(conduct):
                self._take_back(conduct)
        elif fault := _fault_in_checks(conduct):
            self._leave_out(conduct, fault)
        elif conduct.witnesses[-_PROVING_CHECKS:] == [True] * _PROVING_CHECKS:
            self._set_proven(conduct, True)

    def urgency(self, peer: str, share_of_step: float) -> float:
        """How often it should be checked, beside a small peer that has always passed."""
        conduct = self.conducts.get(peer)
        if conduct is not None and conduct.left_out:  # it does no harm meanwhile
            return _URGENCY / 2 if _looks_well(conduct) else 1
        is_doubted = conduct is None or not conduct.proven or not _looks_well(conduct)
        return 1 + _URGENCY * (is_doubted + min(share_of_step, 1))

    def next_to_check(self, shares_of_step: Mapping[str, float]) -> str:
        """One of these peers. Each gets its turns by its `urgency`."""
        self._owed.update({peer: round(self.urgency(peer, share)) for peer, share in shares_of_step.items()})
        chosen = max(shares_of_step, key=self._owed.__getitem__)
        del self._owed[chosen]
        return chosen

    def _conduct_of(self, peer: str) -> Conduct:
        conduct = self.conducts[peer] = self.conducts.pop(peer) if peer in self.conducts else Conduct()
        if len(self.conducts) > _MOST_PEERS:  # it would come back as a newcomer, as it could with a new key
            oldest = next(iter(self.conducts))
            del self.conducts[oldest], self._owed[oldest]
            self._publish()
        return conduct

    def _leave_out(self, conduct: Conduct, fault: Fault) -> None:
        if conduct.left_out != fault:
            conduct.left_out = fault
            conduct.proven = False
            conduct.witnesses = []
            conduct.alignments = []
            self._publish()

    def _take_back(self, conduct: Conduct) -> None:
        conduct.left_out = None
        conduct.screens = []
        conduct.clean_since = None
        conduct.witnesses = conduct.witnesses[-_RECOVERY_CHECKS:]
        conduct.alignments = conduct.alignments[-_RECOVERY_CHECKS:]
        self._publish()

    def _set_proven(self, conduct: Conduct, proven: bool) -> None:
        if conduct.proven != proven:
            conduct.proven = proven
            self._publish()

    def _publish(self) -> None:
        self.left_out = {peer: each.left_out for peer, each in self.conducts.items() if each.left_out}
        self.proven = frozenset(peer for peer, each in self.conducts.items() if each.proven)


def _fault_in_checks(conduct: Conduct) -> Fault | None:
    alignments = conduct.alignments
    if conduct.witnesses.count(False) >= _FAILED_WITNESSES:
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


def _looks_well(conduct: Conduct) -> bool:
    recent = conduct.alignments[-_PROVING_CHECKS:]
    points_well = not recent or (sum(recent) > 0 and _sum_of_squares(recent) >= _CLEAR_SIGNAL)
    return points_well and all(conduct.witnesses[-_PROVING_CHECKS:]) and not any(conduct.screens[-_PROVING_CHECKS:])


def _has_recovered(conduct: Conduct) -> bool:
    if conduct.witnesses[-_RECOVERY_CHECKS:] != [True] * _RECOVERY_CHECKS or any(conduct.screens[-_PROVING_CHECKS:]):
        return False
    recent = conduct.alignments[-_RECOVERY_CHECKS:]
    return not recent or (_evidence_of_direction(recent) >= _EVIDENCE / 2 and _sum_of_squares(recent) >= _CLEAR_SIGNAL)
