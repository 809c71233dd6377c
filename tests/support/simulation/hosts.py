"""A machine with one role, which it starts as its user would, and starts again after it has ended."""

import time

import torch

import swarmpulse
from support import LOOPBACK
from support.simulation.scheduler import Machine, Process
from support.sparse import Net
from swarmpulse.peers.peer.peer import Peer
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.peers.training.trainer import Trainer
from swarmpulse.swarm.control.orders import Halt

WIDTH = 16
_TIME_TO_TRY_AGAIN = 30.0


class Host:
    """`role` is its `Coordinator` or its `Peer`, while it has one. `faults` are the kinds that it has had."""

    def __init__(self, swarm, name, **machine):
        self.swarm, self.name = swarm, name
        self.machine = Machine(swarm.world, name, **machine)
        self.folder = swarm.folder / name
        self.process = self.role = self.id = None
        self.faults = set()
        self.launches = 0
        self.is_troubled = False

    def __repr__(self):
        return self.name

    @property
    def is_running(self):
        return self.process is not None and self.process.alive

    def start(self):
        def run():
            while not self._try():
                time.sleep(_TIME_TO_TRY_AGAIN)
            process.kill()

        process = self.process = Process(self.machine, self.name)
        process.held.callback(setattr, self, "role", None)
        self.launches += 1
        self.swarm.world.spawn(process, run)

    def _try(self):
        try:
            self._run()
        except swarmpulse.JoinError:
            return self.swarm.is_ending
        except swarmpulse.SwarmpulseError as error:
            if "No space left" not in str(error):
                raise
            return False
        finally:
            self.role = None
        return True


class CoordinatorHost(Host):
    def __init__(self, swarm, name, **options):
        super().__init__(swarm, name, up=12.5e6, down=12.5e6, latency=0.01, batch_time=0.5)
        self.options = {"state_dir": self.folder, "host_maddrs": LOOPBACK, "dashboard": "off"} | options
        self._must_leave = False

    def leave(self):
        self._must_leave = True

    def _run(self):
        self._must_leave = False
        with swarmpulse.coordinate(**self.options) as self.role:
            self.id = self.role.id
            while not self._must_leave:
                time.sleep(1)


class PeerHost(Host):
    """`computed` counts the samples of its forward passes, and knows nothing of the product's own counts."""

    def __init__(self, swarm, name, batch_size, **machine):
        super().__init__(swarm, name, **machine)
        self.batch_size = batch_size
        self.computed = 0
        self.model = self.optimizer = self.ending = None

    def leave(self):
        self.role.controller.causes.add(Halt("interrupted", "interrupted by Ctrl-C"))

    def _run(self):
        self.optimizer = self.ending = None
        given = {"initial_peers": self.swarm.addresses, "state_dir": self.folder, "host_maddrs": LOOPBACK}
        options = TrainerOptions.parse(given | {"name": self.name, "batch_size": self.batch_size})
        with Peer(options.model_copy(update={"max_gpu_temp": None}), volunteer=True, gpus=[]) as self.role:
            self.id, peer = self.role.id, self.role
            if peer.reason is None:
                (self._train_the_task if self.swarm.plan.dealt else self._train_own_model)(peer, options)
        self.ending = peer.controller.halt

    def _train_the_task(self, peer, options):
        trainer = Trainer(peer, peer.spec, options, torch.device("cpu"))
        self.model, self.optimizer = trainer._shared, trainer._optimizer
        self.model.get_input_embeddings().register_forward_hook(self._count)
        trainer.run()

    def _train_own_model(self, peer, options):
        self.model = Net(width=WIDTH)
        self.model.register_forward_hook(self._count)
        optimizer = self.optimizer = peer.optimizer(self.model, batch_size_per_step=self.batch_size)
        while not peer.controller.should_stop(peer.should_checkpoint):
            peer.should_checkpoint()
            loss = self.model(torch.randn(self.batch_size, 4))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            peer.report(step=optimizer.local_epoch, loss=loss, samples=self.batch_size)

    def _count(self, module, arguments, output):
        self.computed += len(arguments[0])
