"""A small model with every kind of tensor, and a peer that trains it in a thread of the test's own process."""

import threading
import time

import torch
from safetensors.torch import load_file

from support import PATIENCE
from swarmpulse.swarm.control.orders import Halt

TASK = {"target_batch_size": 32, "optimizer": {"learning_rate": 0.003}}


def seeded_linear(inputs, outputs, generator):
    layer = torch.nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -(inputs**-0.5), inputs**-0.5, generator=generator)
    return layer


class Net(torch.nn.Module):
    """It has batch norm, a tied weight, a frozen layer and a constant table. It learns the sum of its inputs."""

    def __init__(self, seed=0, width=96):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)  # trainees' threads draw from the global one meanwhile
        self.frozen = seeded_linear(4, width, generator).requires_grad_(False)
        self.norm = torch.nn.BatchNorm1d(width)
        self.first = seeded_linear(width, width, generator)
        self.second = seeded_linear(width, width, generator)
        self.second.weight = self.first.weight
        self.out = seeded_linear(width, 1, generator)
        self.register_buffer("table", torch.randperm(9, generator=generator))

    def forward(self, points):
        hidden = self.norm(self.frozen(points))
        hidden = hidden + self.second(self.first(hidden).tanh())
        return (self.out(hidden) - points.sum(dim=1, keepdim=True)).square().mean()


class Trainee:
    """Trains until its peer is told to stop, or it is closed. While `awake` is clear, it is stuck in a batch."""

    def __init__(self, peer, model=None, batch_size=8, batch_time=0.01):
        self.peer = peer
        self.model = model or Net()
        self.optimizer = peer.optimizer(self.model, batch_size_per_step=batch_size)
        self.first_step = self.step
        self.checkpoints = 0
        self.awake = threading.Event()
        self.awake.set()
        self._error = None
        self._thread = threading.Thread(target=self._train, args=(batch_size, batch_time), daemon=True)
        self._thread.start()

    @property
    def step(self):
        return self.optimizer.local_epoch

    def _train(self, batch_size, batch_time):
        try:
            while not self.peer.should_stop():
                self.checkpoints += self.peer.should_checkpoint()
                loss = self.model(torch.randn(batch_size, 4, dtype=self.model.out.weight.dtype))
                loss.backward()
                time.sleep(batch_time)
                self.awake.wait()
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.peer.report(step=self.step, loss=loss, samples=batch_size)
        except BaseException as error:
            self._error = error

    def wait(self):
        """Returns why it ended."""
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()
        self.peer.close()
        if self._error is not None:
            raise self._error
        return self.peer.reason

    def close(self):
        self.peer.controller.causes.add(Halt("finished", "the test is over"))
        self.awake.set()
        self.wait()


def kept(state_dir, link="final"):
    return load_file(state_dir / "checkpoints" / link / "model.safetensors")


def same_bits(model, state):
    own = model.state_dict()
    return own.keys() == state.keys() and all(torch.equal(own[name], state[name]) for name in own)


def row_of(coordinator, trainee):
    return next((each for each in coordinator.status().peers if each.id == trainee.peer.id), None)


def accepted(coordinator, trainee):
    row = row_of(coordinator, trainee)
    return row.samples_accepted if row else 0
