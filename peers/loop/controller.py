"""Decides, between two steps, whether a training loop goes on."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, SupportsInt

from loguru import logger

from swarmpulse.peers.loop.agreement import RANK_GONE, Vote, agree
from swarmpulse.peers.loop.batches import Batch
from swarmpulse.peers.loop.causes import StopCauses
from swarmpulse.peers.loop.failures import failure_of
from swarmpulse.peers.loop.link import LoopState, SwarmLink
from swarmpulse.peers.loop.ranks import Ranks
from swarmpulse.peers.loop.resting import rest, working_time
from swarmpulse.peers.loop.signals import INTERRUPTED, halting_on_signals
from swarmpulse.peers.loop.tally import Tally
from swarmpulse.peers.loop.throttle import Throttle
from swarmpulse.schemas.report import RUN_PAUSED
from swarmpulse.swarm.control.lifecycle import Event, after
from swarmpulse.swarm.control.orders import EXIT_CODES, Halt
from swarmpulse.swarm.control.throttle import rest_after
from swarmpulse.swarm.control.time_limit import TimeLimit
from swarmpulse.swarm.runtime.activities import Activities
from swarmpulse.swarm.runtime.rank import launched_by_lightning

if TYPE_CHECKING:
    import torch

NextMove = Literal["go", "pause", "stop"]
EXIT_FILE_VARIABLE = "SWARMPULSE_EXIT_FILE"
OUT_OF_TIME = Halt("timeout", "this process's time limit is near")
_PAUSE_POLL = 0.1


class LoopController:
    """Counts a loop's batches, and stops or holds it for time, signals, heat, divergence and its swarm's orders.

    A `Peer` and each guard hold one. It belongs to the training thread: others may only use `causes` and
    `reason_to_hold`. Under several ranks, every rank must make the same calls.
    """

    def __init__(
        self,
        limit: TimeLimit | None = None,
        throttle: Throttle | None = None,
        *,
        stop_on_nan: bool = True,
        of_peer: bool = False,
    ) -> None:
        self.limit = limit
        self.throttle = throttle
        self.link = SwarmLink()
        self.tally = Tally()
        self.activities = Activities()
        self.ranks = Ranks()
        self.causes = StopCauses(self._present_causes, of_peer=of_peer)
        self.halt: Halt | None = None
        """Why training ended, as all ranks have agreed."""
        self.resources = ExitStack()
        """Resources to close together with the controller."""
        self._stop_on_nan = stop_on_nan
        self._loop = LoopState()
        self._checkpoint_asked = 0  # the numbers of the organiser's requests
        self._checkpoint_told = 0
        self._checkpoint_saved = 0
        self._step_began: tuple[float, float] | None = None
        self.resources.callback(self.causes.close)
        if throttle is not None:
            self.resources.callback(throttle.close)

    def begin(self, already_ended: Halt | None) -> None:
        """Reset the life cycle. If the run has `already_ended`, the loop stops at once."""
        self.causes.clear()
        self.causes.add(already_ended)
        self.halt = already_ended
        self._loop = LoopState("stopping" if already_ended else "syncing")

    def stop_on_signals(self) -> None:
        """Treat Ctrl-C, SIGTERM and SIGUSR1 as reasons to stop, until the controller is closed."""
        self.resources.enter_context(halting_on_signals(self.causes.add))

    def find_ranks(self) -> bool:
        """Connect to the other ranks, and say if there are any. Lightning starts or connects them only in `fit`."""
        if self.ranks.size == 1 and self.ranks.connect():
            self.link.meet_ranks()
        return self.ranks.size > 1

    def report(
        self,
        *,
        step: SupportsInt,
        loss: SupportsFloat | None = None,
        samples: SupportsInt = 0,
        tokens: SupportsInt | None = None,
        scaler: Any = None,
    ) -> None:
        self.activities.begin()
        self.tally.pooling = self.find_ranks()
        scaled = scaler is not None and scaler.is_enabled()
        self.tally.add(Batch.capture(step, loss, samples, tokens, time.monotonic(), scaled))
        if self._loop.state == "syncing":
            self._move("batch")
            self.link.update(self._loop)

    def should_stop(self, while_paused: Callable[[], object] = lambda: None) -> bool:
        """Whether to leave the loop. It waits through every pause or rest, and calls `while_paused` now and then."""
        while (verdict := self.poll(while_held=while_paused)) == "pause":
            while_paused()
            self._rest(_PAUSE_POLL)
        return verdict == "stop"

    def poll(self, *, last_step: bool = False, while_held: Callable[[], object] = lambda: None) -> NextMove:
        """Like `should_stop`, but it returns when the run is paused, so that the caller can save first.

        After the `last_step`, a time limit is not why training ends, and there is nothing to rest for.
        """
        if self._loop.state in ("stopping", "left"):
            return "stop"
        self.activities.begin()
        self._after_step(last_step)
        while True:
            vote = self._agree(check_limit=not last_step)
            if vote.cause is not None:
                return self._stop(vote.cause)
            hold = None if last_step else vote.hold
            self._hold(hold)
            if last_step:
                self.link.wind_up(self._must_go_now)
            if hold is None:
                self._step_began = working_time(), self._time_waited()
                return "go"
            if hold == RUN_PAUSED:
                return "pause"
            while_held()
            self._rest(_PAUSE_POLL)

    def reason_to_hold(self) -> str | None:
        return self._first_hold(self.link.instructions().hold)

    def should_checkpoint(self) -> bool:
        """True once per checkpoint request. The swarm is told at the next `poll` that it has been saved."""
        if self._checkpoint_asked <= self._checkpoint_told:
            return False
        self._checkpoint_told = self._checkpoint_saved = self._checkpoint_asked
        return True

    def checkpoint_failed(self) -> None:
        """Undo `should_checkpoint`, so that the organiser is not told of a checkpoint that does not exist."""
        self._checkpoint_saved = 0

    def check_weights(self, parameters: Iterable["torch.Tensor"]) -> bool:
        ruined = not self.should_save or not all(each.isfinite().all() for each in parameters)
        ruined = bool(self.ranks.add_up([ruined])[0])
        never_trained = self.halt is not None and (self.halt.ending == "already_ended" or self.halt.lacks_weights)
        if ruined and not never_trained:
            logger.warning("These weights are not saved, so that the last good checkpoint stays.")
            self.tally.diverged_at = self.tally.diverged_at or self.tally.state.step
        return not ruined

    @property
    def should_save(self) -> bool:
        self.tally.wait_for_device()
        halt = self.halt or self.causes.winner
        return self._divergence() is None and (halt is None or halt.allows_saving)

    @property
    def exit_code(self) -> int:
        # Lightning kills rank 0, saving or not, as soon as a rank that it launched has exited with an error.
        if self.halt is None or (launched_by_lightning() and self.halt.ending != "failed"):
            return 0
        return EXIT_CODES[self.halt.ending]

    @property
    def reason(self) -> str | None:
        return self.halt.reason if self.halt else None

    @property
    def is_closed(self) -> bool:
        return self._loop.state == "left"

    @property
    def may_exit_in_step(self) -> bool:
        """Whether an exit now leaves no other rank waiting."""
        return self.halt is not None or self.ranks.size == 1

    def close_after(self, error: BaseException | None) -> None:
        """Close at the end of a `with` block, which `error` may have ended."""
        in_step = error is None or (isinstance(error, SystemExit) and self.may_exit_in_step)
        if isinstance(error, KeyboardInterrupt):
            self.halt = self.halt or INTERRUPTED
        elif isinstance(error, Exception):
            self.halt = failure_of(error)
        self.close(in_step=in_step)

    def close(self, *, in_step: bool = True) -> None:
        """End the loop. `in_step` says that the other ranks are closing too, not waiting for us somewhere else."""
        if self.is_closed:
            return
        self._move("close")
        with self.resources:
            self.tally.wait_for_device()
            self.causes.add(self._divergence())
            vote = Vote(self.causes.winner, None, 0, closing=not in_step)
            while not vote.closing:
                self.find_ranks()
                vote = agree(self.ranks, self.tally, Vote(self.causes.winner, None, 0, closing=True))
            self.halt = self.halt or vote.cause
            if in_step and vote.cause is not RANK_GONE:
                self._run_out()
            self.link.leave(self.halt, lambda: not in_step or self._must_go_now())
            if self.exit_code and self.ranks.rank == 0 and (path := os.environ.get(EXIT_FILE_VARIABLE)):
                Path(path).write_text(f"{self.exit_code}\n")  # torchrun turns every failing code into 1
        if in_step:  # torchrun kills all ranks once one has exited with an error
            with suppress(RuntimeError):
                self.ranks.add_up([0])

    def _run_out(self) -> None:
        """If no rank has a cause to stop, the loop ended by itself: let the link wind up, and share its outcome."""
        with suppress(RuntimeError):  # a rank has gone
            if not self.ranks.add_up([self.halt is not None])[0]:
                self.halt = self.ranks.share(self.link.run_out(self._must_go_now))

    def _move(self, event: Event) -> None:
        self._loop = self._loop._replace(state=after(self._loop.state, event))

    def _agree(self, *, check_limit: bool) -> Vote:
        self.find_ranks()
        if check_limit and self.limit is not None and not self.limit.has_room(time.time()):
            self.causes.add(OUT_OF_TIME)
        self.tally.catch_up()
        self.causes.add(self._divergence())
        wanted = self.link.instructions()
        self.causes.add(wanted.halt)
        mine = Vote(self.causes.winner, self._first_hold(wanted.hold), wanted.checkpoint_request, closing=False)
        vote = agree(self.ranks, self.tally, mine)
        self._checkpoint_asked = vote.checkpoint_request
        return vote

    def _after_step(self, last_step: bool) -> None:
        if self.throttle is not None:
            self.throttle.start()
        if self._step_began is None:
            return
        began, waited_before = self._step_began
        self._step_began = None
        if self.limit is not None:
            self.limit.note_step(working_time() - began)
        if self.throttle is not None and self.throttle.duty_cycle < 1 and not last_step:
            self.tally.wait_for_device()  # or the GPU would work off its queue during our rest
            busy = working_time() - began - (self._time_waited() - waited_before)
            until = time.monotonic() + rest_after(busy, self.throttle.duty_cycle)
            while (left := until - time.monotonic()) > 0 and self.causes.refresh_with_siblings() is None:
                self._rest(min(left, _PAUSE_POLL))

    def _rest(self, seconds: float) -> None:
        with self.activities.during("resting"):
            rest(seconds)

    def _hold(self, reason: str | None) -> None:
        if reason is not None:
            self.causes.refresh_with_siblings()
        if reason != self._loop.hold:
            logger.info("Paused: {}." if reason else "Resumed.", reason)
            with self.tally.current() as meter:
                meter.forget_pace()
        state = after(self._loop.state, "hold" if reason else "go")
        self._loop = LoopState(state, reason, self._checkpoint_saved)
        self.link.update(self._loop)

    def _stop(self, cause: Halt) -> NextMove:
        self.tally.wait_for_device()  # a loss that is still on its way decides whether we may save
        self.halt = cause if cause is RANK_GONE else self._agree(check_limit=False).cause or cause
        self._move("stop")
        logger.bind(lasting=True).info("Stopping: {}.", self.halt.reason)
        self.causes.tell_peers(self.halt)
        with self.activities.during("waiting"):
            self.link.finish(self.halt)
        return "stop"

    def _present_causes(self) -> Iterator[Halt | None]:
        if self.limit is not None and time.time() >= self.limit.stop_time:
            yield OUT_OF_TIME
        self.tally.catch_up()
        yield self._divergence()
        yield self.link.instructions().halt

    def _divergence(self) -> Halt | None:
        if not self._stop_on_nan or self.tally.diverged_at is None:
            return None
        return Halt("diverged", f"the loss or the weights were not finite at step {self.tally.diverged_at}")

    def _first_hold(self, of_swarm: str | None) -> str | None:
        """The reason to wait: the run's pause first, since frameworks save for it, then the throttle, then the rest."""
        own = self.throttle.reason if self.throttle else None
        return of_swarm if of_swarm == RUN_PAUSED else own or of_swarm

    def _time_waited(self) -> float:
        paces_itself = self.throttle is not None and self.throttle.duty_cycle < 1
        return self.link.instructions().time_waited if paces_itself else 0.0

    def _must_go_now(self) -> bool:
        """Whether to cut a clean exit short: the time limit is over, or this process has a new reason to stop."""
        out_of_time = self.limit is not None and time.time() >= self.limit.end_time
        return out_of_time or any(cause != self.halt for cause in self.causes.own)
