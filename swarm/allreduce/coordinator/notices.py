"""Tells the organiser of an all-reduce run what keeps it from working."""

import math
import time

from loguru import logger

from swarmpulse.schemas.report import Averaging, Rewind
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import PeerStatus
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.allreduce.bandwidth import HOME_UPLOAD, allreduce_upload
from swarmpulse.swarm.runtime.progress_bar import format_size
from swarmpulse.swarm.sync.model_keeper import Timeline

_SPARSE_ADVICE = 'Sparse rounds work for such volunteers: put sync = { method = "sparse" } under [task].'
_PERIODS_OF_CLIENTS = 3


def tell_upload(task: Task, parameters: int) -> None:
    size, speed = allreduce_upload(task, parameters)
    logger.info(
        "All-reduce of {:,} parameters: each peer uploads {} a step or more, and needs {:.2g} Mbit/s of upload.",
        parameters,
        format_size(size),
        speed,
    )
    if speed > HOME_UPLOAD:
        logger.warning(
            "A home link has about {:g} Mbit/s of upload, which is too little. {}", HOME_UPLOAD, _SPARSE_ADVICE
        )


class AllReduceNotices:
    """Warns the organiser about an all-reduce run's problems, once for each."""

    def __init__(self, timeline: Timeline) -> None:
        self.warnings: list[str] = []
        self._timeline = timeline
        self._rewinds: set[tuple[str, Rewind]] = set()
        self._reachable_at = time.monotonic()
        self._told_of_clients = self._told_of_no_weights = False

    def review(self, peers: list[tuple[PeerStatus, Averaging]], spec: RunSpec) -> None:
        self._compare_rates(peers)
        if len(peers) < 2 or any(averaging.contact for _, averaging in peers):
            self._reachable_at = time.monotonic()
        elif not self._told_of_clients and time.monotonic() - self._reachable_at > _PERIODS_OF_CLIENTS * spec.period:
            self._told_of_clients = True
            logger.warning("Only clients have joined, and they cannot average: each trains alone. {}", _SPARSE_ADVICE)

    def tell_of_nothing_to_keep(self) -> None:
        if not self._told_of_no_weights:
            self._told_of_no_weights = True
            logger.warning(
                "--checkpoint_every keeps nothing: these peers only report. peer.optimizer() shares weights."
            )

    def review_rewinds(self, rewinds: list[tuple[PeerStatus, Rewind]]) -> None:
        for peer, rewind in rewinds:
            if (peer.id, rewind) not in self._rewinds:
                self._rewinds.add((peer.id, rewind))
                outcome = "did not train" if rewind.from_step is None else f"trains from step {rewind.from_step:,}"
                text = f"{peer.label} found nobody with the weights of step {rewind.run_step:,}, and {outcome}"
                advice = "A peer that has them must be online, and not a client."
                logger.warning("{}. {}", text, advice)
                self._timeline.note("model", text)

    def _compare_rates(self, peers: list[tuple[PeerStatus, Averaging]]) -> None:
        """Warn if peers' learning rates differ. Each steps its own optimizer, so nothing else would show it."""
        rates = sorted(
            (each.learning_rate, peer.label) for peer, each in peers if each.learning_rate and peer.state == "training"
        )
        warnings = []
        if rates and not math.isclose(rates[0][0], rates[-1][0]):
            lowest, highest = (f"{rate:g} ({label})" for rate, label in (rates[0], rates[-1]))
            warnings = [f"Peers train with learning rates from {lowest} to {highest}. Give all of them the same."]
        if warnings and not self.warnings:
            logger.warning("{}", warnings[0])
        self.warnings = warnings
