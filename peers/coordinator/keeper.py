"""Keeps copies of the model, so that a run's result does not live only on volunteers' laptops.

Each download goes through a passing node in a process of its own, so that no failure or size disturbs the figures.
"""

import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from loguru import logger

from swarmpulse.peers.coordinator.founding import Seat
from swarmpulse.peers.coordinator.recorder import Recorder
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.stored import CHECKPOINT_INFO_FILE, CheckpointInfo
from swarmpulse.swarm.addresses import local_address
from swarmpulse.swarm.core.keeping import Source, sources
from swarmpulse.swarm.core.ledger import Ledger
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.entry import enter, start_visitor_node
from swarmpulse.swarm.errors import SwarmpulseError, gist
from swarmpulse.swarm.files import flush_to_disk, point_link
from swarmpulse.swarm.worker import Worker

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node

KEPT = 3
_SOURCES_TO_TRY = 3
_FINAL_ROUNDS = 3
_JOIN_TIMEOUT = 30.0
_SLOWEST_LINK = 100_000  # bytes a second
_IDLE = 3600.0


class Keeper:
    def __init__(self, seat: Seat, recorder: Recorder) -> None:
        self._recorder = recorder
        self._seat, self.folder = seat, seat.folder.path / "checkpoints"
        self._job: tuple[RunSpec, list[Source]] | None = None
        self._visitor: Node | None = None
        self._tried_step = max(map(_step_of, self._copies()), default=0)
        self._final_rounds: dict[int, int] = {}  # by term
        self._worker = Worker("model download", self._turn)
        self._worker.start(after=_IDLE)

    @property
    def busy(self) -> bool:
        return self._job is not None

    def wants_final(self, orders: Orders) -> bool:
        spec = orders.spec
        if spec is None or spec.checkpoint_every is None or (orders.stop and orders.stop.cause == "diverged"):
            return False
        return self._final_rounds.get(spec.term, 0) < _FINAL_ROUNDS

    def review(self, orders: Orders, ledger: Ledger, status: RunStatus) -> None:
        """Start a download if one is due. It returns at once."""
        spec = orders.spec
        if spec is None or spec.checkpoint_every is None or self.busy or status.step is None:
            return
        if orders.has_ended(status.updated_at):
            found = sources(ledger, status, final=True) if self.wants_final(orders) else []
        else:
            due = status.step // spec.checkpoint_every > self._tried_step // spec.checkpoint_every
            found = sources(ledger, status, final=False) if due else []
        if found:
            self._job, self._tried_step = (spec, found[:_SOURCES_TO_TRY]), status.step
            self._worker.nudge()

    def close(self) -> None:
        self._worker.close()
        if (visitor := self._visitor) is not None:
            visitor.close()
        self._worker.close(timeout=_JOIN_TIMEOUT)

    def _turn(self) -> float:
        if self._job is not None:
            spec, candidates = self._job
            try:
                kept = self._try(spec, candidates)
                if candidates[0].final is not None:
                    self._final_rounds[spec.term] = _FINAL_ROUNDS if kept else self._final_rounds.get(spec.term, 0) + 1
            finally:
                self._job = self._visitor = None
        return _IDLE

    def _try(self, spec: RunSpec, candidates: list[Source]) -> bool:
        problems = []
        for source in candidates:
            try:
                logger.info("Kept the model in {}", copy := self._download(spec, source))
                self._recorder.note("model", f"kept the model of step {_step_of(copy):,}")
                return True
            except (SwarmpulseError, OSError) as error:
                problems.append(f"{source.peer_id}: {gist(error)}")
                if self._worker.closing:
                    return False
        logger.warning("Could not download the model. The run goes on. {}", " ".join(problems))
        return False

    def _download(self, spec: RunSpec, source: Source) -> Path:
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(".draft-*"):  # of a coordinator that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        size = 4 * source.parameters
        if 3 * size > psutil.virtual_memory().available or 2 * size > shutil.disk_usage(self.folder).free:
            raise SwarmpulseError(f"This machine lacks the memory or disk space for a model of {size / 2**30:.1f} GiB.")
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=self.folder) as temporary:
            (draft := Path(temporary, "model")).mkdir()
            step, weights, of_task = self._fetch(source, draft / "model.safetensors", 60 + size / _SLOWEST_LINK)
            if source.final not in (None, weights):
                raise SwarmpulseError("It sent other weights than most peers ended with.")
            if of_task:
                _add_config(spec, draft)
            info = CheckpointInfo(run_id=spec.run_id, step=step, fingerprint=weights, source=source.peer_id)
            (draft / CHECKPOINT_INFO_FILE).write_text(info.model_dump_json())
            return self._shelve(draft, step, final=source.final is not None)

    def _fetch(self, source: Source, path: Path, timeout: float) -> tuple[int, str, bool]:
        seat = self._seat
        with closing(start_visitor_node(seat.invitation)) as visitor:
            self._visitor = visitor
            enter(visitor, [local_address(seat.folder.memory.host_maddrs, seat.node.id)], _JOIN_TIMEOUT)
            layout = visitor.ask_layout(source.contact)
            if layout is None or layout.parameters != source.parameters:
                raise SwarmpulseError("It does not answer, or names another model than most peers have.")
            return *visitor.download_weights(source.contact, layout, path, timeout), layout.of_task

    def _shelve(self, draft: Path, step: int, *, final: bool) -> Path:
        for path in [*draft.iterdir(), draft]:
            flush_to_disk(path)
        place = draft.rename(self.folder / f"step-{step}-{time.time_ns() // 10**6}")
        for link in ["latest", *["final"] * final]:
            point_link(self.folder / link, place)
        by_age = sorted(self._copies(), key=lambda path: int(path.name.rsplit("-", 1)[1]))
        for old in by_age[:-KEPT]:
            if old.name not in ((self.folder / "final").resolve().name, place.name):
                shutil.rmtree(old, ignore_errors=True)
        return place

    def _copies(self) -> list[Path]:
        return [path for path in self.folder.glob("step-*-*") if path.name.replace("-", "")[4:].isdigit()]


def _step_of(copy: Path) -> int:
    return int(copy.name.split("-")[1])


def _add_config(spec: RunSpec, folder: Path) -> None:
    """With these files, `from_pretrained` opens the folder. They come from our own spec, never from the peer."""
    from swarmpulse.peers.training.architecture import load_config, load_tokenizer  # imports transformers

    try:
        tokenizer = load_tokenizer(spec.task.model)
        load_config(spec.task, tokenizer, to_train=False).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    except SwarmpulseError as error:
        logger.warning("The weights are kept without their config. {}", error)
