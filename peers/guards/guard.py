"""Decides, between two steps, whether a loop goes on. A `Peer` is a guard that also hears a coordinator."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat, SupportsInt

from loguru import logger

from swarmpulse.peers.guards.batches import Batch
from swarmpulse.peers.guards.comfort import Comfort
from swarmpulse.peers.guards.ranks import Ranks
from swarmpulse.peers.guards.resting import rest, working_time
from swarmpulse.peers.guards.signals import INTERRUPTED, halting_on_signals
from swarmpulse.peers.guards.tally import POOL_SIZE, Tally
from swarmpulse.peers.guards.train_state import TrainState
from swarmpulse.schemas.report import RUN_PAUSED
from swarmpulse.swarm.core.comfort import rest_after
from swarmpulse.swarm.core.orders import EXIT_CODES, Halt
from swarmpulse.swarm.core.time_limit import TimeLimit
from swarmpulse.swarm.rank import launched_by_lightning

if TYPE_CHECKING:
    import torch

Verdict = Literal["go", "pause", "stop"]

EXIT_FILE_VARIABLE = "SWARMPULSE_EXIT_FILE"
OUT_OF_TIME = Halt("timeout", "this process's time limit is near")
_PAUSE_POLL = 0.1

_open_guards: list["Guard"] = []


class Guard:
    _is_peer = False

    def __init__(
        self, limit: TimeLimit | None = None, comfort: Comfort | None = None, *, stop_on_nan: bool = True
    ) -> None:
        self._limit, self._comfort, self._stop_on_nan = limit, comfort, stop_on_nan
        self._tally, self._ranks, self._stack = Tally(), Ranks(), ExitStack()
        self._cause: Halt | None = None  # what this rank has seen
        self._halt: Halt | None = None  # what all ranks have agreed on
        self._own_cause: Halt | None = None  # the first that is not the whole run's; it cuts an orderly end short
        self._closed = False
        self._held_for: str | None = None
        # The numbers of the organiser's requests.
        self._checkpoint_asked = self._checkpoint_seen = self._checkpoint_taken = 0
        self._step_began: tuple[float, float] | None = None
        if comfort is not None:
            self._stack.callback(comfort.close)
        _open_guards.append(self)
        self._stack.callback(_open_guards.remove, self)

    def report(
        self,
        *,
        step: SupportsInt,
        loss: SupportsFloat | None = None,
        samples: SupportsInt = 0,
        tokens: SupportsInt | None = None,
        scaler: Any = None,
    ) -> None:
        """Count one batch, whose mean loss is `loss`. This waits neither for the network nor for a GPU.

        With an enabled gradient `scaler`, a loss that is not finite is an overflow that the scaler skips.
        """
        self._tally.pooling = self._find_ranks()
        scaled = scaler is not None and scaler.is_enabled()
        self._tally.add(Batch.capture(step, loss, samples, tokens, time.monotonic(), scaled))
        self._counted()

    def should_stop(self) -> bool:
        """Whether to leave the training loop. Every rank must ask, and all get one answer. It waits while paused."""
        return self._sit_out_pause(lambda: None)

    def _sit_out_pause(self, meanwhile: Callable[[], object]) -> bool:
        while (verdict := self._poll()) == "pause":
            meanwhile()
            rest(_PAUSE_POLL)
        return verdict == "stop"

    def should_checkpoint(self) -> bool:
        """True once for each `swarmpulse checkpoint`. Ask after `should_stop`, and all ranks get one answer."""
        if self._checkpoint_asked <= self._checkpoint_seen:
            return False
        self._checkpoint_seen = self._checkpoint_taken = self._checkpoint_asked
        return True

    def _checkpoint_failed(self) -> None:
        """So that the organiser is not told of a checkpoint that does not exist."""
        self._checkpoint_taken = 0

    def _poll(self, *, last_step: bool = False) -> Verdict:
        """Like `should_stop`, but it returns when the run is paused, so that the caller can save first.

        After the `last_step`, a time limit is not why training ends, and there is nothing to rest for.
        """
        if self._halt is not None or self._closed:
            return "stop"
        self._after_step(last_step)
        while True:
            if self._limit is not None and not last_step and not self._limit.has_room(time.time()):
                self._end(OUT_OF_TIME)
            self._review()
            cause, hold, _ = self._agree()
            if cause is not None:
                return self._stop(cause)
            self._hold(None if last_step else hold)
            if hold is None or last_step:
                self._step_began = working_time(), self._time_waited()
                return "go"
            if hold == RUN_PAUSED:
                return "pause"
            rest(_PAUSE_POLL)

    def _after_step(self, last_step: bool) -> None:
        if self._comfort is not None:
            self._comfort.start()
        if self._step_began is None:
            return
        (began, waited), now, self._step_began = self._step_began, working_time(), None
        if self._limit is not None:
            self._limit.note_step(now - began)
        if self._comfort is not None and self._comfort.duty_cycle < 1 and not last_step:
            self._tally.wait_for_device()  # or the GPU would work off its queue during our rest
            busy = working_time() - began - (self._time_waited() - waited)
            until = time.monotonic() + rest_after(busy, self._comfort.duty_cycle)
            while (left := until - time.monotonic()) > 0 and self._find_cause() is None:
                rest(min(left, _PAUSE_POLL))

    def _stop(self, cause: Halt) -> Verdict:
        self._tally.wait_for_device()  # a loss that is still on its way decides whether we may save
        self._review()
        self._halt = self._agree()[0] or cause
        logger.info("Stopping: {}.", self._halt.reason)
        self._wind_up(self._halt)
        return "stop"

    def _find_ranks(self) -> bool:
        """Whether there are other ranks. Lightning starts or connects them only inside `fit`."""
        if self._ranks.size == 1 and self._ranks.connect():
            self._meet_ranks()
        return self._ranks.size > 1

    def _halt_on_signals(self) -> None:
        """Until it is closed, take Ctrl-C, SIGTERM and SIGUSR1 as causes."""
        self._stack.enter_context(halting_on_signals(self._end))

    def check_weights(self, parameters: Iterable["torch.Tensor"]) -> bool:
        """Whether these may be saved: the step that ruins them can have a finite loss. Every rank must ask."""
        ruined = not self.should_save or not all(each.isfinite().all() for each in parameters)
        ruined = bool(self._ranks.add_up([ruined])[0])
        if ruined and (self._halt is None or self._halt.ending != "already_ended"):
            logger.warning("These weights are not saved, so that the last good checkpoint stays.")
            self._tally.diverged_at = self._tally.diverged_at or self._tally.state.step
        return not ruined

    @property
    def should_save(self) -> bool:
        """False when saving would put something worse in the place of the last checkpoint."""
        self._tally.wait_for_device()
        halt = self._halt or self._cause
        diverged = self._stop_on_nan and self._tally.diverged_at is not None
        return not diverged and (halt is None or halt.ending not in ("diverged", "already_ended"))

    @property
    def exit_code(self) -> int:
        # Lightning kills rank 0, saving or not, as soon as a rank that it launched has exited with an error.
        if self._halt is None or (launched_by_lightning() and self._halt.ending != "failed"):
            return 0
        return EXIT_CODES[self._halt.ending]

    @property
    def reason(self) -> str | None:
        """Why training ended, once it has."""
        return self._halt.reason if self._halt else None

    @property
    def train_state(self) -> TrainState:
        return self._tally.state

    def close(self) -> None:
        self._close(in_step=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        in_step = error is None or (isinstance(error, SystemExit) and self._halt is not None)
        if isinstance(error, KeyboardInterrupt):
            self._halt = self._halt or INTERRUPTED
        elif isinstance(error, Exception):
            self._halt = Halt("failed", f"training raised {type(error).__name__}")
        self._close(in_step=in_step)

    def _close(self, *, in_step: bool) -> None:
        """`in_step` says that the other ranks are closing too, and not waiting for us somewhere else."""
        if self._closed:
            return
        self._closed = True
        with self._stack:
            self._tally.wait_for_device()
            self._check_for_divergence()
            cause, everyone_is_here = self._cause, not in_step
            while not everyone_is_here:
                cause, _, everyone_is_here = self._agree()
            self._halt = self._halt or cause
            self._leave()
            if self.exit_code and self._ranks.rank == 0 and (path := os.environ.get(EXIT_FILE_VARIABLE)):
                Path(path).write_text(f"{self.exit_code}\n")  # torchrun turns every failing code into 1
        if in_step:  # torchrun kills all ranks once one has exited with an error
            with suppress(RuntimeError):
                self._ranks.add_up([0])

    def _end(self, cause: Halt) -> None:
        """The first cause stands, unless it would let ruined weights be saved. Signal handlers call this: no locks."""
        if not cause.shared:
            self._own_cause = self._own_cause or cause
        if self._cause is None or (
            cause.ending == "diverged" and self._cause.ending not in ("diverged", "already_ended")
        ):
            self._cause = cause

    def _agree(self) -> tuple[Halt | None, str | None, bool]:
        """The cause for which all ranks stop, the reason for which they wait, and whether all are closing."""
        cause, hold, ranks = self._cause, self._reason_to_hold(), self._ranks
        if not self._find_ranks():
            self._checkpoint_asked = self._checkpoint_request()
            return cause, hold, True
        # Each rank has a place of its own in the sum, so all learn whose cause or reason is the most urgent.
        urgencies = [0.0] * ranks.size
        urgencies[ranks.rank] = (3 if cause.ending == "diverged" else 2) if cause else 1 if hold else 0
        try:
            sums = ranks.add_up([*self._tally.take_pool(), self._closed, self._checkpoint_request(), *urgencies])
            closing, request, *urgencies = sums[POOL_SIZE:]
            cause, hold = (
                ranks.share((cause, hold), urgencies.index(max(urgencies))) if any(urgencies) else (None, None)
            )
        except RuntimeError:  # gloo's way of saying that a connection closed
            return self._halt or Halt("failed", "another rank has gone"), None, True
        self._checkpoint_asked = int(request)
        self._tally.add_pooled(sums[:POOL_SIZE])
        if cause is None and 0 < closing < ranks.size:
            cause = Halt("finished", "another rank has finished")
        return cause, hold, closing == ranks.size

    def _find_cause(self) -> Halt | None:
        """For whoever holds the loop. The process's other guards get no turn meanwhile, so it looks for them too."""
        for guard in list(_open_guards):
            if guard is self or not (guard._is_peer and self._is_peer):
                if guard._limit is not None and time.time() >= guard._limit.stop_time:
                    guard._end(OUT_OF_TIME)
                guard._review()
                if cause := guard._own_cause or guard._cause:
                    self._end(cause)
        return self._own_cause or self._halt or self._cause

    def _hold(self, reason: str | None) -> None:
        if reason is not None:
            self._find_cause()
        if reason != self._held_for:
            logger.info("Paused: {}." if reason else "Resumed.", reason)
            with self._tally.current() as meter:
                meter.forget_pace()
        self._carry_on(reason)
        self._held_for = reason

    def _check_for_divergence(self) -> None:
        if self._stop_on_nan and self._tally.diverged_at is not None:
            self._end(Halt("diverged", f"the loss or the weights were not finite at step {self._tally.diverged_at}"))

    # A peer extends these.

    def _meet_ranks(self) -> None:
        pass

    def _counted(self) -> None:
        pass

    def _review(self) -> None:
        self._check_for_divergence()

    def _reason_to_hold(self) -> str | None:
        return self._comfort.reason if self._comfort else None

    def _checkpoint_request(self) -> int:
        return 0

    def _time_waited(self) -> float:
        """Seconds so far that steps spent waiting instead of computing."""
        return 0.0

    def _carry_on(self, hold: str | None) -> None:
        pass

    def _wind_up(self, halt: Halt) -> None:
        for guard in _open_guards:
            if guard._is_peer:  # so that the swarm and `peer.exit_code` know
                guard._end(halt)

    def _leave(self) -> None:
        pass
