"""Measures a sparse run's weights on its held-out sequences, and keeps the best. No step waits for it."""

import math
import threading
import time
from collections import deque
from pathlib import Path

import safetensors
from loguru import logger

from swarmpulse.schemas.chain import Step
from swarmpulse.schemas.status import HeldOut
from swarmpulse.schemas.stored import CheckpointInfo
from swarmpulse.swarm.rounds.chain.chain import Chain, StepWeights
from swarmpulse.swarm.rounds.coordinator.checkpoints import write_checkpoint
from swarmpulse.swarm.runtime.errors import SwarmpulseError, gist
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.kept_models import KeptModels
from swarmpulse.swarm.sync.model_keeper import KeeperContext

_IDLE = 5.0
_LONGEST_WAIT = 60.0
_WAITING_BYTES = 2**28


class Evaluator:
    """Evaluates steps in a separate process. If that falls behind, steps are skipped, but never the first or last."""

    def __init__(self, context: KeeperContext) -> None:
        self.held_out = context.database.held_out()
        self._context = context
        self._models = KeptModels(context.folder.path)
        self._offered = self.held_out.step if self.held_out and self.held_out.step else None
        self._waiting: deque[tuple[StepWeights, float]] = deque()  # the first is being evaluated
        self._lock = threading.Lock()
        self._noting = threading.Lock()
        self._rollback = max((each.revision for each in context.database.rollbacks()), default=0)
        self._is_due = False
        self._process = context.task_work.evaluation()
        self._worker = Worker("evaluation", self._turn)
        self._worker.start()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def follow_rollback(self, head: Step) -> None:
        """Forget the results of steps that a rollback has undone. Call it from the thread that owns the chain."""
        order = self._context.spec.rollback
        last = min(head.step, order.to_step) if order and order.revision == head.rollback else head.step
        if head.rollback == self._rollback:
            return
        with self._noting:
            self._rollback = head.rollback
            self._offered = None
            self._is_due = True
            if (known := self.held_out) and known.step > last:
                best = {"step": known.best_step, "loss": known.best_loss, "since_best": 0}
                self.held_out = known.model_copy(update=best) if known.best_step <= last else None
                self._context.database.note_held_out(self.held_out)

    def review(self, chain: Chain, *, final: bool) -> None:
        """Queue the head for evaluation if it is due. Call it at every step, from the thread that owns the chain."""
        choice = self._context.spec.task.evaluation
        corpus = self._context.spec.corpus
        step = chain.link.step.step
        if (
            not (choice and corpus and corpus.held_out)
            or step == self._offered
            or not (final or self._is_due or step % choice.every == 0)
        ):
            return
        self._offered = step
        self._is_due = False
        waiting = self._waiting
        with self._lock:
            while len(waiting) > 1 and (
                time.monotonic() - waiting[1][1] > _LONGEST_WAIT or len(waiting) * chain.vector.nbytes > _WAITING_BYTES
            ):
                del waiting[1]
            weights = chain.weights()._replace(vector=chain.vector.clone(), credit=dict(chain.credit))
            waiting.append((weights, time.monotonic()))
        if final:
            logger.info("Evaluating the last step.")
        self._worker.nudge()

    def close(self) -> None:
        self._worker.close()
        self._process.close()
        self._worker.close(timeout=10)

    def _turn(self) -> float:
        if not self._waiting:
            return _IDLE
        weights = self._waiting[0][0]
        try:
            self._evaluate(weights)
        except (SwarmpulseError, OSError, safetensors.SafetensorError) as error:
            if not self._worker.closing:
                logger.warning("Step {:,} was not evaluated. Training goes on. {}", weights.link.step.step, gist(error))
        finally:
            with self._lock:
                self._waiting.popleft()
        return 0

    def _evaluate(self, weights: StepWeights) -> None:
        with self._models.draft("evaluated") as draft:
            fingerprint = write_checkpoint(weights, draft)
            loss = self._process.ask(draft)
            if not math.isfinite(loss):
                raise SwarmpulseError("Its loss is not finite.")
            with self._noting:
                if weights.link.step.rollback == self._rollback:
                    self._note(weights.link.step, loss, draft, fingerprint)

    def _note(self, evaluated: Step, loss: float, draft: Path, fingerprint: str) -> None:
        step = evaluated.step
        if self.held_out is None or step in (0, self.held_out.best_step):  # step 0 can be replaced until step 1
            held_out = HeldOut(step=step, loss=loss, best_step=step, best_loss=loss)
        else:
            held_out = self.held_out.followed_by(step, loss)
        if not held_out.since_best:
            info = CheckpointInfo(run_id=self._context.run.run_id, step=step, fingerprint=fingerprint)
            self._models.install_best(draft, info)
        self._context.timeline.note_evaluation(held_out, evaluated.closed_at)
        self.held_out = held_out
        verdict = (
            f"the best was {held_out.best_loss:.4f}, at step {held_out.best_step:,}"
            if held_out.since_best
            else "the best so far"
        )
        logger.info("Held-out loss at step {:,}: {:.4f} ({}).", step, loss, verdict)
