"""The loss that `--target_loss` is judged by. It falls when the model learns, not when peers with hard data leave."""

import heapq
import math
from collections import deque
from statistics import median
from typing import NamedTuple

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.metrics.consensus import QUORUM
from swarmpulse.swarm.metrics.loss import is_behind
from swarmpulse.swarm.metrics.plausibility import IMPLAUSIBLE_FLAGS
from swarmpulse.swarm.metrics.progress import votes

LOSS_READINGS = 5
_MEMORY = 0.8  # of the old value, at each reading
_MOST_PROFILES = 512
_LEAST_RATE = _LEAST_LOSS = 1e-9
_SUSPECT_FLAGS = {"loss_outlier", "speed_outlier", *IMPLAUSIBLE_FLAGS}


class LossProfile(NamedTuple):
    """One peer's running means, over the readings that it took part in."""

    loss: float
    level: float
    """The loss that a peer with data of average difficulty had at the same readings."""
    rate: float

    @property
    def difficulty(self) -> float:
        return self.loss / self.level


class TargetLoss:
    """Estimates the loss that the run would have if all its peers were present.

    An absent peer is assumed to improve in proportion with those present. `profiles` says how hard each one's data is.
    """

    def __init__(self, profiles: dict[str, LossProfile] | None = None) -> None:
        self.profiles = profiles or {}
        """Each peer's profile, by ID. The dict is replaced, never changed in place."""
        self._readings: deque[float] = deque(maxlen=LOSS_READINGS)
        self._read_at = -math.inf
        self._work_read: tuple[int, int | None] | None = None
        self._level: float | None = None
        self._last_correction = 1.0

    @property
    def smoothed(self) -> float | None:
        return median(self._readings) if len(self._readings) == LOSS_READINGS else None

    def is_held_back(self, spec: RunSpec) -> bool:
        """Whether only the correction for absent peers keeps the target from being reached."""
        smoothed = self.smoothed
        if smoothed is None or spec.target_loss is None:
            return False
        plainly_reached = smoothed / self._last_correction <= spec.target_loss
        return plainly_reached and min(self._readings) > spec.target_loss

    def forget_readings(self) -> None:
        self._readings.clear()

    def read(self, spec: RunSpec, status: RunStatus) -> None:
        """Take a reading, at most once per report period and only after new work, so no lucky batch counts twice."""
        work = status.samples_total, status.step
        if status.loss is None or work == self._work_read or 0 <= status.updated_at - self._read_at < spec.period:
            return
        self._read_at = status.updated_at
        self._work_read = work
        voters = [peer for peer in status.peers if votes(peer) and peer.loss is not None]
        if status.peers and not voters:  # the loss is an old one
            return
        self._last_correction = self._correction(spec, status, voters) if status.loss > 0 else 1.0
        reading = status.loss * self._last_correction
        if len(voters) >= QUORUM:  # the mean follows whoever claims the most samples, so the typical peer must agree
            reading = max(reading, median(peer.loss or 0.0 for peer in voters))
        self._readings.append(reading)

    def _correction(self, spec: RunSpec, status: RunStatus, voters: list[PeerStatus]) -> float:
        """The factor, at least 1, by which the data of all peers is harder than that of the peers present."""
        doubted = {*spec.banned, *(peer.id for peer in status.peers if _SUSPECT_FLAGS.intersection(peer.flags))}
        here = {
            peer.id: (max(peer.loss or 0.0, _LEAST_LOSS), max(peer.samples_per_second or 0.0, _LEAST_RATE))
            for peer in voters
            if peer.id not in doubted and not is_behind(peer.step, status.step)
        }
        if not here:
            return 1.0
        self._learn(here, {peer: each for peer, each in self.profiles.items() if peer not in doubted})
        present = [each for peer, each in self.profiles.items() if peer in here]
        return max(1.0, _difficulty(list(self.profiles.values())) / _difficulty(present)) if present else 1.0

    def _learn(self, here: dict[str, tuple[float, float]], profiles: dict[str, LossProfile]) -> None:
        known = [(*here[peer], profiles[peer].difficulty) for peer in here if peer in profiles]
        if known or self._level is None:
            known = known or [(loss, rate, 1.0) for loss, rate in here.values()]
            self._level = sum(loss * rate for loss, rate, _ in known) / sum(rate * hard for _, rate, hard in known)
        for peer, (loss, rate) in here.items():
            old = profiles.get(peer, LossProfile(0.0, 0.0, 0.0))
            new = zip(old, (loss, self._level, rate), strict=True)
            profiles[peer] = LossProfile(*(_MEMORY * before + (1 - _MEMORY) * now for before, now in new))
        self.profiles = dict(heapq.nlargest(_MOST_PROFILES, profiles.items(), key=lambda item: item[1].rate))


def _difficulty(profiles: list[LossProfile]) -> float:
    return sum(each.rate * each.difficulty for each in profiles) / sum(each.rate for each in profiles)
