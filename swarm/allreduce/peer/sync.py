"""The `WeightSync` of an all-reduce run."""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch
import wrapt
from loguru import logger

from swarmpulse.schemas.calls import Layout
from swarmpulse.schemas.report import Averaging, CopyOffer
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.allreduce.peer.averagers import State
from swarmpulse.swarm.allreduce.peer.copies import HandOver
from swarmpulse.swarm.allreduce.peer.donors import Donors
from swarmpulse.swarm.allreduce.peer.final_sync import sync_final_weights
from swarmpulse.swarm.allreduce.peer.optimizer import Callbacks, SwarmOptimizer
from swarmpulse.swarm.allreduce.peer.outsiders import Outsiders
from swarmpulse.swarm.allreduce.peer.resources import require_bandwidth, require_resources
from swarmpulse.swarm.allreduce.peer.settings import settings_for
from swarmpulse.swarm.allreduce.peer.start_check import StartCheck
from swarmpulse.swarm.allreduce.peer.task_optimizer import TaskOptimizer, base_rate
from swarmpulse.swarm.control.orders import Halt
from swarmpulse.swarm.dht.stock import state_prefix
from swarmpulse.swarm.metrics.health import keep_sketch
from swarmpulse.swarm.protocol.fingerprint import Sketcher, fingerprint
from swarmpulse.swarm.runtime.errors import NodeDown
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.shapes import OtherModel
from swarmpulse.swarm.sync.step_driver import parameters_in
from swarmpulse.swarm.sync.weight_sync import SyncContext, SyncStatus, Unpack

_WATCH_PERIOD = 0.1


class AllReduceSync:
    """Peers average their gradients with each other, and each steps its own optimizer. `options` are hivemind's.

    hivemind's optimizer dies with its DHT process, so the user gets a proxy, behind which it is replaced.
    """

    def __init__(self, context: SyncContext, options: Mapping[str, Any]) -> None:
        self._context = context
        self._node = node = context.member.node
        spec = context.member.orders.spec
        self._account = context.driver.account
        self._task_optimizer: TaskOptimizer | None = None
        if options.get("optimizer") is None:
            own = self._task_optimizer = TaskOptimizer(lambda: self._spec, context.groups, clips=context.of_task)
            options = {**options, "optimizer": own.adamw, "scheduler": options.get("scheduler")}
            if options["scheduler"] is None and (own.has_schedule or context.of_task):
                options |= {"scheduler": own.schedule}
        self._settings = {
            "client_mode": node.client_mode,  # the optimizer does not inherit this from the DHT
            "params": context.groups,
            **settings_for(spec.task if spec else Task(), options, node.stock_signer.key),
        }
        self._parameters = parameters_in(context.groups)
        sizes = [each.numel() for each in self._parameters]
        require_resources(sizes)
        require_bandwidth(sum(sizes), self._settings["averaging_timeout"], node.traffic)
        self._start = StartCheck(context)
        self._outsiders = Outsiders(context.member)
        self._completed_step = 0  # `local_epoch` itself rises in the middle of a step
        self._downloading = self._resting = self._ending = self._abandoned = False
        self._averaging_now = False
        self._other_model: OtherModel | None = None
        self._current = self._build(initial=fingerprint(self._parameters))
        self._proxy = wrapt.ObjectProxy(self._current)
        self.optimizer = cast(SwarmOptimizer, self._proxy)
        contact = None if node.client_mode else node.id
        self._averaging = Averaging(contact=contact, parameters=self._layout.parameters)
        self._watcher = Worker("all-reduce watcher", self._watch)
        self._watcher.start()

    def dealt_samples(self, unpack: Unpack) -> None:
        """In all-reduce, each peer brings its own data."""

    def status(self) -> SyncStatus:
        failure = self._start.refusal
        if self._other_model is not None:
            failure = Halt("failed", str(self._other_model), lacks_weights=True)
        spec = self._spec
        if spec is not None and spec.task.coordinator_steps:
            failure = Halt("disconnected", "the run has turned out to be sparse. Start again", lacks_weights=True)
        has_weights = self._start.passed and failure is None
        return SyncStatus(self._completed_step, self._downloading, has_weights, failure=failure, ends_with_others=True)

    def describe(self) -> Averaging:
        facts = {
            "failed_rounds": self._current.failed_rounds,
            "failing": self._current.failing,
            "learning_rate": base_rate(self._current.opt.param_groups[0]),
            "rewind": self._start.rewind,
            "apart": self._built_in is not None,
        }
        return self._averaging.model_copy(update=facts)

    def load_weights(self, state_dict: Mapping[str, object] | None) -> None:
        if state_dict is None:
            with self._current.weights.first_download():
                self._current.load_state_from_peers()
        else:
            self._current.load_state_dict(dict(state_dict))
            self._current.load_state_from_peers()
        if self._other_model is not None:
            raise self._other_model
        self._start.pass_if_up_to_date(self._completed_step)

    def propose(self, settings: Mapping[str, float], defaults: Container[str] = ()) -> None:
        """Apply the script's settings to the task's optimizer. One that the user has built keeps its own."""
        if self._task_optimizer is not None:
            self._task_optimizer.wishes.add(settings, defaults)
            self._follow_wishes()

    def pause(self, *, alone: bool) -> None:
        """End a step's waits. Unless we rest `alone`, stay listed: peers must find each other if the run ends."""
        self._resting = True
        if alone:
            self._current.tracker.withdraw()
        self._end_waits(running_too=False)

    def resume(self) -> None:
        if self._resting:
            self._resting = False
            self._current.rejoin()

    def interrupt(self, *, at_once: bool) -> None:
        """Take no further step. Unless `at_once`, a running all-reduce finishes, since others' weights depend on it."""
        self._ending = True
        self._abandoned |= at_once
        self._end_waits(running_too=at_once)

    def wind_up(self, cut_short: Callable[[], bool]) -> None:
        optimizer = self._current
        is_alone = optimizer.tracker.alone or optimizer.tracker.global_progress.num_peers <= 1
        is_behind = optimizer.tracker.global_epoch > optimizer.local_epoch
        is_untouched = not optimizer.weights.user_changed_model  # the user may have loaded the best weights
        if optimizer.samples_held and is_alone and is_untouched and not is_behind and not self._giving_up():
            self._account.deliver(optimizer.take_short_step())
            self._completed_step = optimizer.local_epoch

    def finalize(self, timeout: float) -> bool:
        optimizer = self._current
        # A straggler's last step may wait out two rounds.
        agreed = sync_final_weights(optimizer, self._cancelled, min(timeout, 3 * optimizer.averaging_timeout))
        self._completed_step = optimizer.local_epoch
        if self._keeps_copies:
            self._describe(final=fingerprint(optimizer.weights.copies))
        return agreed

    def hand_over(self, halt: Halt | None, cut_short: Callable[[], bool]) -> None:
        if not self._keeps_copies or not self.status().has_weights:
            return
        final = self._averaging.final is not None
        hand_over = HandOver(self._context.member, cut_short)
        self._current.tracker.withdraw()  # or the others would wait for us meanwhile
        with suppress(NodeDown):
            if final and not self._node.client_mode:
                hand_over.await_final_download()
            elif hand_over.is_last_with(self._completed_step, final=final):
                weights = dict(zip(self._layout.shapes, self._current.weights.copies, strict=True))
                hand_over.give(weights, self._completed_step, self._layout.of_task, self._offer)

    def close(self) -> None:
        self._ending = self._abandoned = True
        self._watcher.close()
        self._current.shutdown(gracefully=not self._cut_off)

    @property
    def _spec(self) -> RunSpec | None:
        return self._context.member.orders.spec

    @property
    def _keeps_copies(self) -> bool:
        spec = self._spec
        return spec is not None and (spec.checkpoint_every is not None or self._completed_step > 0)

    @property
    def _cut_off(self) -> bool:
        """Whether the DHT process that the optimizer talks to has died."""
        return self._current.dht is not self._node.dht or not self._node.alive

    @property
    def _namespace(self) -> str | None:
        spec = self._spec
        return spec.namespace if spec else None

    def _cancelled(self) -> bool:
        return self._abandoned or self._cut_off

    def _giving_up(self) -> bool:
        return self._ending or self._resting or self._cut_off or self._current.is_shut_down

    def _build(self, initial: str | None) -> SwarmOptimizer:
        """Create the optimizer, but post our layout first: hivemind lists us as a donor while it starts. Without one,
        others would take us for a stock trainer, and download starting weights that they already have."""
        callbacks = Callbacks(self._step, self._download, self._giving_up, self._note_jump, self._outsiders.includes)
        self._built_in = self._namespace
        prefix = self._built_in or self._context.member.run.run_id.replace(".", "_")  # hivemind forbids dots
        settings = {"run_id": prefix} | self._settings
        self._post_layout(state_prefix(settings["run_id"]), initial)
        with self._node.forking_averagers():
            optimizer = SwarmOptimizer(callbacks, dht=self._node.dht, **settings)
        self._sketcher = Sketcher(optimizer.weights.copies)
        return optimizer

    def _step(self, closure: Callable[[], Any] | None, batch_size: int | None, **kwargs: Any) -> Any:
        work = partial(self._take_batch, **kwargs)
        return self._context.driver.step(work, closure, batch_size, check_gradients="grad_scaler" not in kwargs)

    def _take_batch(self, samples: int, **kwargs: Any) -> None:
        """Accumulate a batch, and count as dropped whatever hivemind has since emptied out without stepping on it."""
        self._accumulate(samples, **kwargs)
        lost = self._account.work.held - self._current.samples_held
        self._account.drop(lost, "ended" if self._ending else "stale")

    def _accumulate(self, samples: int, **kwargs: Any) -> None:
        optimizer = self._current
        if (self._cut_off or self._built_in != self._namespace) and self._node.alive and not self._ending:
            self._replace_optimizer()
        if self._ending or self._cut_off or optimizer.is_shut_down:
            return
        if self._resting:  # a pause has begun during the batch
            if self.status().has_weights and optimizer.grad_averager is not None:
                optimizer.grad_averager.accumulate_grads_(samples)
            return
        if optimizer.weights.user_changed_model:
            optimizer.weights.take_from_model()
            self._update_layout()
        if not self._start.passed:
            self._start.run(optimizer)
            self._context.report_now()
        if self.status().has_weights:
            before = self._completed_step
            self._account.deliver(optimizer.take_step(samples, **kwargs))
            step = self._completed_step = optimizer.local_epoch
            if step == before + 1 and (sketch := self._sketcher.sketch(step)):
                self._describe(sketches=keep_sketch(self._averaging.sketches, sketch))

    def _replace_optimizer(self) -> None:
        old = self._current
        state = old.state_dict()
        old.shutdown(gracefully=not self._cut_off)
        self._current = self._proxy.__wrapped__ = self._build(self._layout.initial)
        self._current.failed_rounds = old.failed_rounds
        self._current.load_state_dict(state)
        self._current.load_state_from_peers()

    def _download(self) -> State | None:
        """Download the swarm's state for hivemind. This must not raise, or hivemind would retry for ever."""
        optimizer = self._current
        donors = Donors(self._context.member, optimizer.state_averager, self._layout, self._cancelled)
        self._downloading = True
        try:
            with self._context.activities.during("transferring"):
                return donors.download(swarm_has_stepped=optimizer.tracker.global_epoch > 0)
        except OtherModel as error:
            if self._completed_step == 0 or not self._start.passed:  # a newcomer must not drive out those who train
                self._other_model = error
        except NodeDown:
            logger.warning("Could not download the weights, because the network process is down.")
        finally:
            self._downloading = False
        return None

    def _note_jump(self) -> None:
        self._completed_step = self._current.local_epoch
        self._update_layout()
        self._follow_wishes()
        self._context.on_jump()

    def _follow_wishes(self) -> None:
        if self._task_optimizer is not None:
            self._task_optimizer.follow_wishes(self._current.opt, self._current.state_averager.scheduler)

    def _update_layout(self) -> None:
        optimizer = self._current
        initial = fingerprint(optimizer.weights.copies) if optimizer.local_epoch == 0 else None
        self._post_layout(optimizer.state_averager.prefix, initial)

    def _post_layout(self, prefix: str, initial: str | None) -> None:
        names: dict[torch.Tensor, str] = {each: name for name, each in self._context.model.named_parameters()}
        parameters = enumerate(self._parameters)
        self._layout = Layout(
            shapes={names.get(each, f"parameter_{number}"): list(each.shape) for number, each in parameters},
            prefix=prefix,
            of_task=self._context.of_task,
            instance=self._outsiders.own_instance,
            initial=initial,
        )
        with suppress(NodeDown):  # the node posts it again when it restarts
            self._node.post_layout(self._layout)

    def _offer(self, offer: CopyOffer) -> None:
        self._describe(offer=offer)
        self._context.report_now()

    def _describe(self, **changes: object) -> None:
        self._averaging = self._averaging.model_copy(update=changes)

    def _watch(self) -> float:
        averaging = any(each.is_transferring for each in self._current.averagers)
        self._context.activities.change("transferring", averaging - self._averaging_now)
        self._averaging_now = averaging
        if self._cut_off or self._current.tracker.alone:  # nobody is left to join a round
            self._end_waits(running_too=self._cut_off)
        return _WATCH_PERIOD

    def _end_waits(self, *, running_too: bool) -> None:
        for averager in self._current.averagers:
            averager.cancel_rounds(running_too=running_too)
