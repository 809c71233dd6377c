"""The hivemind.Optimizer that a peer hands out: how it starts, rests, survives its DHT, and ends."""

import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from swarmpulse.schemas.calls import Layout
from swarmpulse.schemas.report import Sketch
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.core.health import keep_sketch
from swarmpulse.swarm.hive.children import tied_to_this_process
from swarmpulse.swarm.hive.node import Node
from swarmpulse.swarm.hive.rounds import make_interruptible
from swarmpulse.swarm.hive.settings import settings_for
from swarmpulse.swarm.hive.stepping import SteppingOptimizer
from swarmpulse.swarm.hive.tracker import Tracker
from swarmpulse.swarm.weights import Sketcher, fingerprint


class SwarmOptimizer(SteppingOptimizer):
    def __init__(
        self, node: Node, run_id: str, task: Task, on_download: Callable[[], None], *, ranks: int, **options: Any
    ) -> None:
        self.defaults: dict[str, Any] = {}  # Lightning reads it
        self.after_step: Callable[[], object] = lambda: None
        self.seen_batch_size: int | None = None
        """What a framework's callback has counted for this step. It serves when the user gives no batch size."""
        self.time_waited = 0.0
        self.sketches: list[Sketch] = []
        self._node, self._ranks, self._on_download = node, ranks, on_download
        self._ending = self._resting = self._is_shut_down = False
        options["tracker_opts"] = {"private_key": node.stock_signer.key, **options.get("tracker_opts", {})}
        # hivemind forbids dots in a prefix, and drops `client_mode` unless it is given here as well.
        self._settings = {
            "run_id": run_id.replace(".", "_"),
            "client_mode": node.client_mode,
            **settings_for(task, options),
        }
        self._start()

    def step(self, closure: Callable[[], Any] | None = None, batch_size: int | None = None, **kwargs: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        batch_size = batch_size or self.batch_size_per_step or self.seen_batch_size
        if batch_size is None:
            raise ValueError("The swarm must know your batch size. Pass batch_size_per_step= to peer.optimizer().")
        began = time.monotonic()
        if self.cut_off and self._node.alive and not self._ending:
            self._move_to_new_dht()
        elif not self._giving_up:
            before = self.completed_step
            self._step(batch_size * self._ranks, **kwargs)
            if self.completed_step == before + 1 and (sketch := self._sketcher.sketch(self.completed_step)):
                self.sketches = keep_sketch(self.sketches, sketch)
        self.time_waited += time.monotonic() - began
        self.after_step()
        return loss

    def give_up(self, *, at_once: bool) -> None:
        """From any thread: end the waits of a `step` in progress, and take no further one.

        An all-reduce that is under way is left to finish, unless `at_once`: others' weights depend on it.
        """
        self._ending = True
        self._end_waits(at_once)

    def end_pointless_waits(self) -> None:
        """From any thread: do not wait out a round that nobody is left to join."""
        if self.cut_off or self.tracker.alone:
            self._end_waits(at_once=self.cut_off)

    def rest(self, *, alone: bool) -> None:
        """From any thread. Resting `alone`, we leave the swarm's count, so that nobody waits for us at their steps.

        When all rest, all stay listed: should the run end meanwhile, they must find each other to settle.
        """
        self._resting = True
        if alone:
            self.tracker.withdraw()
        self._end_waits(at_once=False)

    def wake(self) -> None:
        """The next `step` downloads whatever we have missed."""
        if not self._resting:
            return
        self._resting, self._missed_in_a_row = False, 0
        if self.grad_averager is not None:
            self.grad_averager.reset_accumulated_grads_()
        self._should_check_synchronization_on_update = True
        self.tracker.rejoin(self.local_epoch)

    @property
    def cut_off(self) -> bool:
        """Whether the DHT process that our averagers and tracker talk to has died."""
        return self.dht is not self._node.dht or not self._node.alive

    def layout(self, names: Mapping[torch.Tensor, str], *, of_task: bool) -> Layout:
        parameters = enumerate(self.state_averager.main_parameters)
        shapes = {names.get(each, f"parameter_{number}"): list(each.shape) for number, each in parameters}
        return Layout(shapes=shapes, prefix=self.state_averager.prefix, of_task=of_task)

    def final_fingerprint(self) -> str:
        return fingerprint(self.state_averager.main_parameters)

    def shutdown(self) -> None:
        if not self._is_shut_down:
            self._is_shut_down = self._ending = True
            self._stop_helpers()

    def close(self) -> None:
        self.shutdown()

    def __del__(self) -> None:
        """Lightning's wrapper inherits this method, and hivemind's would shut us down when a wrapper is dropped."""

    @property
    def _giving_up(self) -> bool:
        return self._ending or self._resting or self.cut_off

    def _start(self) -> None:
        on_sigint = signal.getsignal(signal.SIGINT)
        try:
            with tied_to_this_process(self._node.socket_folder):
                super().__init__(dht=self._node.dht, **self._settings)
        finally:
            signal.signal(signal.SIGINT, on_sigint)  # starting an averager makes this process ignore SIGINT
        self._averagers = [
            make_interruptible(each, self._own_step) for each in (self.state_averager, self.grad_averager) if each
        ]
        self.take_model_weights()  # hivemind's trial step has decayed its copy
        self._sketcher = Sketcher(each for group in self.opt.param_groups for each in group["params"])
        self.opt._opt_called = True  # or the scheduler warns when it catches up with a downloaded step

    def _make_progress_tracker(self, target_batch_size: int, **options: Any) -> Tracker:
        options |= {"client_mode": self.client_mode, "status_loglevel": self.status_loglevel}
        return Tracker(self.dht, self.run_id, target_batch_size, start=True, **options)

    def _end_waits(self, at_once: bool) -> None:
        for averager in self._averagers:
            averager.cancel_rounds(running_too=at_once)
            if at_once:
                averager.abandoned.set()

    def _move_to_new_dht(self) -> None:
        state = self.state_dict()
        self._stop_helpers()
        self._start()
        self.load_state_dict(state)
        self.load_state_from_peers()

    def _stop_helpers(self) -> None:
        self._end_waits(at_once=True)
        self.state_averager.allow_state_sharing = False
        self.tracker.shutdown(goodbye=not self.cut_off)
        for averager in self._averagers:
            averager.end(gracefully=not self.cut_off)
        self.state_averager.step_executor.shutdown(wait=False)
