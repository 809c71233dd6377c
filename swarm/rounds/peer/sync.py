"""The `WeightSync` of a sparse run."""

import threading
import time
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from functools import partial

from loguru import logger

from swarmpulse.schemas.chain import ModelInfo
from swarmpulse.schemas.report import Averaging
from swarmpulse.schemas.rounds import Head
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.control.orders import Halt
from swarmpulse.swarm.rounds.chain.catch_up import Link, Route
from swarmpulse.swarm.rounds.codecs import update_codec
from swarmpulse.swarm.rounds.peer.assigned_data import AssignedData
from swarmpulse.swarm.rounds.peer.downloader import Downloader
from swarmpulse.swarm.rounds.peer.error_buffer import ErrorBuffer
from swarmpulse.swarm.rounds.peer.optimizer import SparseOptimizer
from swarmpulse.swarm.rounds.peer.replica import Replica
from swarmpulse.swarm.rounds.peer.script_settings import ScriptSettings
from swarmpulse.swarm.rounds.peer.uploader import TOO_LATE, Uploader
from swarmpulse.swarm.rounds.staleness import MAX_AGE, ORDINARY_AGE, PeerPosition, must_wait
from swarmpulse.swarm.rounds.watcher import RoundWatcher
from swarmpulse.swarm.runtime.errors import NodeDown
from swarmpulse.swarm.runtime.waiting import wait_until
from swarmpulse.swarm.sync.step_driver import parameters_in
from swarmpulse.swarm.sync.weight_sync import SyncContext, SyncStatus, Unpack

NO_COORDINATOR = "no coordinator answers, and steps need one"
NO_MORE_STEPS = "the coordinator takes no more steps"
BANNED = "the organiser has banned this peer"
_GRACE = 3.0  # seconds: a coordinator's restart or a takeover that is this quick is not reported
_FINAL_GRACE = 20.0
_FLUSH_SILENCE = 10.0
_LONGEST_FLUSH = 120.0
_TICK = 0.1


class SparseSync:
    """Sends this peer's gradients to the coordinator, and adds the steps that it publishes to the model.

    Threads watch, upload and download. Only the training thread touches the model.
    """

    def __init__(self, context: SyncContext, options: Mapping[str, object]) -> None:
        self._context = context
        self._member = member = context.member
        self._account = context.driver.account
        self._script = ScriptSettings(context.groups, options)
        self._replica = Replica(context.model, parameters_in(context.groups))
        trained = self._replica.parts.trained
        self._buffer = ErrorBuffer(
            [each.tensor for each in trained], update_codec([each.describe() for each in trained])
        )
        self._news = threading.Event()
        self._led_at = time.monotonic()
        self._was_led = True
        self._has_loaded = False
        self._resting = self._ending = self._abandoned = self._catching_up = False
        self.optimizer = SparseOptimizer(
            context.groups, lambda: self._spec.optimizer, partial(context.driver.step, self._take_batch)
        )

        self._watcher = RoundWatcher(member.node, self._contacts, lambda: self._uploader.poll(), self._hear_news)
        self._downloader = Downloader(member, self._watcher, self._check_model, self._news.set, context.activities)
        self._uploader = Uploader(member, self._watcher, self._buffer, self._account, context.activities)
        self._dealt = AssignedData(
            member,
            self._watcher,
            self._buffer.unjudged_spans,
            self._downloader.mirrors,
            self._apply_downloaded,
            self._room_left,
            context.activities,
        )
        self._downloader.start()
        self._uploader.start()

    def dealt_samples(self, unpack: Unpack) -> AssignedData:
        self._dealt.unpack = unpack
        return self._dealt

    def status(self) -> SyncStatus:
        other_model = self._downloader.other_model
        return SyncStatus(
            step=self.optimizer.local_epoch,
            downloading=self._catching_up,
            has_weights=self._replica.link is not None,
            hold=self._reason_to_hold(),
            failure=Halt("failed", str(other_model), lacks_weights=True) if other_model else None,
        )

    def describe(self) -> Averaging:
        return Averaging(parameters=sum(each.tensor.numel() for each in self._replica.parts.trained), apart=True)

    def load_weights(self, state_dict: Mapping[str, object] | None) -> None:
        """Catch up with the run's head, even during a pause, so that a model saved for the pause is the run's."""
        self._follow_until(lambda: self._head() or self._cannot_load())
        if (goal := self._head()) is not None:  # a fixed goal, since the head may keep moving
            self._follow_until(lambda: self._has_reached(goal.step) or self._cannot_load())
        match state_dict:
            case {"state": {"local_epoch": int(step)}} if self._replica.link is None:  # the run may have gone back
                self.optimizer.local_epoch = step
        self._has_loaded = True
        if self._downloader.other_model is not None:
            raise self._downloader.other_model

    def propose(self, settings: Mapping[str, float], defaults: Container[str] = ()) -> None:
        self._script.wishes.add(settings, defaults)

    def pause(self, *, alone: bool) -> None:
        self._resting = self._dealt.resting = True
        self._uploader.working = False
        self._downloader.resting = self._has_loaded and not self._ending
        self._news.set()

    def resume(self) -> None:
        if self._resting:
            self._resting = self._downloader.resting = self._dealt.resting = False
            self._uploader.working = not self._ending and not self._uploader.finished
            self._downloader.nudge()

    def interrupt(self, *, at_once: bool) -> None:
        self._ending = True
        self._abandoned |= at_once
        self._uploader.working = self._downloader.resting = False
        self._uploader.nudge()
        self._news.set()

    def wind_up(self, cut_short: Callable[[], bool]) -> None:
        uploader = self._uploader
        if uploader.finished or self._ending or not (self._account.work.held or self._account.work.delivered):
            return
        uploader.working = self._downloader.resting = False
        uploader.finished = uploader.flushing = True
        self._flush(cut_short)
        give_up = time.monotonic() + _LONGEST_FLUSH
        is_untouched = not self._replica.changed_by_others  # the user may have loaded the best weights
        if (leader := self._watcher.active_leader()) and uploader.delivered_after is not None and is_untouched:
            self._watcher.ask(leader.contact, uploader.poll())
            step = uploader.delivered_after + 1
            self._follow_until(
                lambda: not self._awaits_step(step) or self._ending or cut_short() or time.monotonic() > give_up
            )

    def finalize(self, timeout: float) -> bool:
        give_up = time.monotonic() + timeout
        self._replica.check_all()
        self._follow_until(
            lambda: self._has_final_weights() or self._no_end_to_wait_for() or time.monotonic() > give_up
        )
        if self._replica.link is not None:
            self._replica.restore_buffers()
        return self._has_final_weights()

    def hand_over(self, halt: Halt | None, cut_short: Callable[[], bool]) -> None:
        """Upload the remaining work without waiting for a call, so that it still goes into the open step."""
        self.interrupt(at_once=True)
        self._uploader.flushing = True
        self._flush(cut_short)

    def close(self) -> None:
        self.interrupt(at_once=True)
        self._uploader.close()
        self._downloader.close()
        self._dealt.close()
        self._watcher.close()
        if leader := self._watcher.active_leader():
            with suppress(NodeDown):
                self._watcher.say_goodbye(leader.contact, self._uploader.poll(pending=0))

    @property
    def _spec(self) -> RunSpec:
        """The run's current spec. It is read each time, since the organiser may tune it."""
        assert self._member.orders.spec is not None
        return self._member.orders.spec

    def _check_model(self, info: ModelInfo) -> None:
        self._replica.parts.check_against(info)
        self._script.check_groups(self._replica.parts, info, self._spec)

    def _flush(self, cut_short: Callable[[], bool]) -> None:
        """Wait until all work is uploaded, the upload stalls, or `_LONGEST_FLUSH` has passed."""
        uploader = self._uploader
        uploader.nudge()
        began = time.monotonic()

        def is_over() -> bool:
            is_silent = time.monotonic() - max(began, uploader.progressed_at) > _FLUSH_SILENCE
            return uploader.is_idle or not self._watcher.active_leader() or is_silent or cut_short()

        wait_until(is_over, _LONGEST_FLUSH)

    def _awaits_step(self, step: int) -> bool:
        leader = self._watcher.active_leader()
        is_coming = leader is not None and leader.state.mode == "leading" and not leader.state.anyone_works
        return is_coming and (self.optimizer.local_epoch < step or self._steps_behind() > 0)

    def _cannot_load(self) -> bool:
        return self._ending or self._reason_to_hold() == NO_COORDINATOR

    def _has_reached(self, step: int) -> bool:
        link = self._replica.link
        return link is not None and (link.step.step >= step or self._steps_behind() == 0)

    def _contacts(self) -> list[str]:
        return list(self._member.subscriber.coordinators.values())

    def _hear_news(self) -> None:
        is_led = self._is_led()
        if is_led or self._was_led:
            self._led_at = time.monotonic()
        self._was_led = is_led
        self._downloader.nudge()
        self._uploader.nudge()
        self._dealt.nudge()
        self._news.set()

    def _take_batch(self, samples: int) -> None:
        uploader = self._uploader
        if uploader.finished and not self._ending:  # the loop has found more data
            uploader.finished = uploader.flushing = False
            uploader.working = not self._resting
        self._replica.check_untouched()
        if self._script.wishes.values:
            uploader.wish = self._script.review(self._spec, self.optimizer.local_epoch)
        link = self._replica.link
        if link is not None and self._steps_behind() <= MAX_AGE and not self._buffer.is_full:
            self._buffer.add(samples, link, self._replica.buffers(), self._dealt.signs)
            uploader.nudge()
        elif link is not None and self._is_rolled_back(link):
            self._account.drop(samples, "undone")
        else:
            self._account.drop(samples, "stale", TOO_LATE if link else "the model did not hold the run's weights")
        if self._ending:
            return
        self._follow_until(
            lambda: self._resting or self._ending or self._reason_to_hold() or self._may_compute(samples)
        )

    def _may_compute(self, batch_size: int) -> bool:
        leader = self._watcher.active_leader()
        if leader is None or leader.state.mode != "leading" or self._buffer.is_full:
            return False
        state = leader.state
        if state.left_out:
            return self._uploader.probation.is_due and self._uploader.is_idle and self._steps_behind() <= ORDINARY_AGE
        buffer = self._buffer
        position = PeerPosition(self._steps_behind(), buffer.pending_samples, buffer.last_taken, state.full, state.room)
        return not must_wait(position, batch_size, self._spec.task.target_batch_size)

    def _room_left(self) -> int | None:
        leader = self._watcher.active_leader()
        room = leader and leader.state.room
        return max(1, room - self._buffer.pending_samples) if room else None

    def _follow_until(self, condition: Callable[[], object]) -> None:
        """Apply the steps that have been downloaded, and wait for more, until `condition` holds."""
        try:
            while True:
                self._news.clear()
                self._apply_downloaded()
                if condition() or self._abandoned or self._downloader.other_model is not None:
                    return
                self._catching_up = self._steps_behind() > ORDINARY_AGE
                self._news.wait(_TICK)
        finally:
            self._catching_up = False

    def _apply_downloaded(self) -> None:
        replica = self._replica
        fetched = self._downloader.fetched
        if fetched is not None and fetched.digests is replica.digests and fetched.route.end != replica.link:
            before = replica.link
            replica.apply(fetched, self._downloader.store)
            if replica.link is not None:  # None means that a blob was damaged
                self._note_new_weights(before, fetched.route)
        if self._downloader.digests is not replica.digests:
            self._downloader.digests = replica.digests
            self._downloader.nudge()

    def _note_new_weights(self, before: Link | None, route: Route) -> None:
        self._buffer.last_taken = 0
        self.optimizer.local_epoch = route.end.step.step
        went_back = before is not None and before.step.rollback != route.end.step.rollback
        is_far = went_back or route.snapshot is not None or len(route.steps) > MAX_AGE
        if is_far:
            is_undone = went_back or (before is not None and self._is_rolled_back(before))
            self._account.drop(self._buffer.clear(), "undone" if is_undone else "stale")
        if went_back:
            logger.info("The organiser has rolled the run back. Going on from step {:,}.", route.end.step.step)
        elif route.snapshot is not None:
            logger.info("Loaded the snapshot of step {:,}.", route.end.step.step)
        elif len(route.steps) > (ORDINARY_AGE if before else 0):
            logger.info("Replayed steps {:,} to {:,}.", route.start.step.step + 1, route.end.step.step)
        if before is None or is_far:
            self._context.on_jump()

    def _head(self) -> Head | None:
        furthest = self._watcher.furthest()
        return furthest.state.head if furthest else None

    def _steps_behind(self) -> int:
        """How many steps the model lags the head. Over `MAX_AGE` if its weights are not the run's."""
        head = self._head()
        link = self._replica.link
        if link is None or self._is_rolled_back(link):
            return MAX_AGE + 1
        return 0 if head is None or head.digest == link.digest else max(1, head.step - link.step.step)

    def _is_rolled_back(self, link: Link) -> bool:
        head = self._head()
        return head is not None and head.rollback > link.step.rollback

    def _reason_to_hold(self) -> str | None:
        spec = self._member.orders.spec
        if spec is not None and self._member.identity.id in spec.banned:
            return BANNED
        if self._is_led() or not self._watcher.has_tried_all or time.monotonic() - self._led_at < _GRACE:
            return None
        return NO_MORE_STEPS if self._watcher.leader() else NO_COORDINATOR

    def _is_led(self) -> bool:
        """Whether a coordinator leads and steps are still to come, be they new or yet to be downloaded."""
        leader = self._watcher.leader()
        return leader is not None and (leader.state.mode != "final" or self._steps_behind() > 0)

    def _has_final_weights(self) -> bool:
        leader = self._watcher.leader()
        link = self._replica.link
        if leader is None or link is None:
            return False
        return leader.state.mode == "final" and leader.state.head.digest == link.digest

    def _no_end_to_wait_for(self) -> bool:
        """Whether to stop waiting for final weights: no coordinator has led for a while, or the run was extended."""
        orders = self._member.orders
        head = self._head()
        if not self._is_led() and time.monotonic() - self._led_at > _FINAL_GRACE:
            return True
        return (
            head is not None and not orders.stop and not orders.halt(self._member.clock.now(), head.step, shared=True)
        )
