"""Keeps and serves copies of an all-reduce run's model, so that it does not live only on volunteers' laptops."""

import time
from functools import partial
from typing import NamedTuple

from loguru import logger

from swarmpulse.schemas.chain import PART_SIZE, ModelCopy, Payload
from swarmpulse.schemas.report import CopyOffer
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.stored import CHECKPOINT_INFO_FILE, WEIGHTS_FILE, CheckpointInfo
from swarmpulse.swarm.allreduce.coordinator.download import JOIN_TIMEOUT, ModelDownload
from swarmpulse.swarm.allreduce.coordinator.notices import AllReduceNotices
from swarmpulse.swarm.allreduce.weight_sources import (
    STOCK_TRAINERS,
    Source,
    averaging_peers,
    offers,
    rewinds,
    sources,
    stock_sources,
)
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.work import with_work
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.protocol.standings import ModelFacts
from swarmpulse.swarm.runtime.errors import SwarmpulseError, gist
from swarmpulse.swarm.runtime.files import load_stored
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.kept_models import KeptModels, step_of
from swarmpulse.swarm.sync.model_keeper import KeeperContext

_SOURCES_TO_TRY = 3
_FINAL_ROUNDS = 3
_IDLE = 3600.0
_UNASKED_PERIOD = 600.0  # between copies without `checkpoint_every`, in case the last peer is killed


class _Job(NamedTuple):
    spec: RunSpec
    candidates: list[Source]
    final: bool


class ModelArchiver:
    """The `ModelKeeper` of an all-reduce run. It downloads from stock trainers only if `checkpoint_every` is set."""

    def __init__(self, context: KeeperContext) -> None:
        self._context = context
        self._notices = AllReduceNotices(context.timeline)
        self._models = KeptModels(context.folder.path)
        self._served = BlobStore(context.folder.path / "served")
        self._kept_copy: CopyOffer | None = None
        self._job: _Job | None = None  # the refresh thread sets it, and the worker clears it
        self._tried_step = self._models.furthest_step or 0
        self._tried_at = time.monotonic()
        self._has_averaged = False
        self._tried_offers: set[CopyOffer | None] = set()
        self._final_rounds: dict[int, int] = {}  # by term
        self._worker = Worker("model download", self._turn)
        self._download = ModelDownload(context, lambda: self._worker.closing)
        try:
            self._serve_latest()  # before any peer is told that there is no copy
        except (SwarmpulseError, OSError) as error:
            logger.warning("Peers cannot get the copy in {}: {}", self._models.latest, gist(error))
        self._worker.start(after=_IDLE)

    def before_fold(self, status: RunStatus) -> RunStatus:
        return status

    def after_fold(self, status: RunStatus) -> RunStatus:
        return with_work(status).model_copy(update={"warnings": self._notices.warnings})

    def review(self, orders: Orders, ledger: Ledger, status: RunStatus, *, in_charge: bool) -> ModelFacts:
        assert orders.spec is not None
        peers = averaging_peers(ledger, status)
        self._notices.review(peers, orders.spec)
        if status.model_step is not None:
            self._notices.review_rewinds(rewinds(ledger, status.updated_at - orders.spec.longest_turn))
        ended = orders.has_ended(status.updated_at)
        offered = offers(peers, status.model_step or 0)
        self._has_averaged |= bool(peers and status.model_step)
        if in_charge and self._keeps_copies(orders.spec) and self._job is None:
            self._start_what_is_due(orders, ledger, status, offered)
        job = self._job
        awaited = [*(job.candidates if job else ()), *(self._worth_taking(offered, orders, ended) if in_charge else ())]
        trainers = [
            (peer, each) for peer, each in peers if peer.step is not None and (ended or peer.state != "stopping")
        ]
        return ModelFacts(
            wants_weights=in_charge and self.needs_peers(orders),
            holders=frozenset(peer.id for peer, each in trainers if each.contact),
            trainers=frozenset(peer.id for peer, _ in trainers),
            stopping=frozenset(peer.id for peer, _ in peers if peer.state == "stopping"),
            settled=frozenset({peer.id for peer, each in peers if each.offer} - {each.peer_id for each in awaited}),
            kept_copy=self._kept_copy,
        )

    def needs_peers(self, orders: Orders) -> bool:
        spec = orders.spec
        if spec is None or not self._keeps_copies(spec) or (orders.stop and orders.stop.cause == "diverged"):
            return False
        return self._final_rounds.get(spec.term, 0) < _FINAL_ROUNDS

    def is_busy(self, orders: Orders) -> bool:
        return self._job is not None

    def close(self) -> None:
        self._worker.close()
        self._download.cancel()
        self._worker.close(timeout=JOIN_TIMEOUT)
        self._served.keep_only(set())

    def _keeps_copies(self, spec: RunSpec) -> bool:
        return spec.checkpoint_every is not None or self._has_averaged

    def _trusts_stock_trainers(self, ledger: Ledger) -> bool:
        """Whether to take stock trainers' weights. Anyone can pose as one, and must not replace members' weights."""
        return not self._context.node.is_private or not any(each.latest.report.averaging for each in ledger)

    def _is_due(self, spec: RunSpec, step: int) -> bool:
        if spec.checkpoint_every is None:
            return step > self._tried_step and time.monotonic() - self._tried_at >= _UNASKED_PERIOD
        return step // spec.checkpoint_every > self._tried_step // spec.checkpoint_every

    def _worth_taking(self, offered: list[Source], orders: Orders, ended: bool) -> list[Source]:
        least_step = self._kept_copy.step + 1 if self._kept_copy else 1
        if ended and self.needs_peers(orders):
            least_step = 0
        untried = [each for each in offered if each.offer not in self._tried_offers]
        return [each for each in untried if each.offer and each.offer.step >= least_step]

    def _start_what_is_due(self, orders: Orders, ledger: Ledger, status: RunStatus, offered: list[Source]) -> None:
        spec = orders.spec
        assert spec is not None
        stock = stock_sources(status) if spec.checkpoint_every and self._trusts_stock_trainers(ledger) else []
        step = status.step or 0
        shared = bool(averaging_peers(ledger, status))
        ended = orders.has_ended(status.updated_at)
        self._tried_step = min(self._tried_step, step)  # the run may have gone back
        found = self._worth_taking(offered, orders, ended)[:1]
        self._tried_offers.update(each.offer for each in found)
        if not found and ended and self.needs_peers(orders):
            found = sources(ledger, status, final=True) or ([] if shared else stock)
        elif not found and not ended and self._is_due(spec, step):
            found = sources(ledger, status, final=False) or stock
            if not found and not shared and status.model_step is None:
                self._notices.tell_of_nothing_to_keep()
        if found:
            self._tried_step = step
            self._tried_at = time.monotonic()
            is_final = ended and (found[0].final is not None or found[0] is STOCK_TRAINERS)
            self._job = _Job(spec, found[:_SOURCES_TO_TRY], final=is_final)
            self._worker.nudge()

    def _turn(self) -> float:
        if (job := self._job) is not None:
            try:
                kept = self._try(job)
                if job.final:
                    rounds = _FINAL_ROUNDS if kept else self._final_rounds.get(job.spec.term, 0) + 1
                    self._final_rounds[job.spec.term] = rounds
            finally:
                self._job = None
        return _IDLE

    def _try(self, job: _Job) -> bool:
        problems = []
        for source in job.candidates:
            try:
                self._keep(job, source)
                return True
            except (SwarmpulseError, OSError) as error:
                problems.append(f"{source.peer_id}: {gist(error)}")
                if self._worker.closing:
                    return False
        logger.warning("Could not download the model. The run goes on. {}", " ".join(problems))
        return False

    def _keep(self, job: _Job, source: Source) -> None:
        with self._models.draft() as draft:
            found = self._download.run(source, draft)
            if source.final not in (None, found.fingerprint):
                raise SwarmpulseError("It sent other weights than most peers ended with.")
            if found.of_task:
                try:
                    for name, content in self._context.task_work.model_files().items():
                        (draft / name).write_bytes(content)
                except SwarmpulseError as error:
                    logger.warning("The weights are kept without their config. {}", error)
            info = CheckpointInfo(
                run_id=job.spec.run_id,
                step=found.step,
                fingerprint=found.fingerprint,
                source=None if source is STOCK_TRAINERS else source.peer_id,
                names=found.names,
            )
            furthest = self._models.install(draft, info, final=job.final)
        self._serve_latest()
        if step_of(furthest) > found.step:
            logger.warning("The swarm is at step {:,}, so the links stay with the further {}", found.step, furthest)
        else:
            logger.info("Kept the model in {}", furthest)
        self._context.timeline.note_kept(found.step)

    def _serve_latest(self) -> None:
        latest = self._models.latest
        if not latest.exists():
            return
        info = load_stored(latest / CHECKPOINT_INFO_FILE, CheckpointInfo)
        if info.source is None and self._context.node.is_private:  # the copy came from a stock trainer
            return
        with (latest / WEIGHTS_FILE).open("rb") as file:
            parts = [self._served.put(part) for part in iter(partial(file.read, PART_SIZE), b"")]
            copy = ModelCopy(step=info.step, names=info.names, file=Payload(size=file.tell(), parts=parts))
        digest = self._served.put_message(copy)
        self._context.node.serve_blobs(self._served)
        self._kept_copy = CopyOffer(node=self._context.node.id, digest=digest, step=info.step)
        self._served.keep_only({digest, *parts})
