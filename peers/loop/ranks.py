"""Lets the ranks of one job agree. They use a gloo group of their own, so that agreeing never waits for a GPU."""

import itertools
import os
import pickle
from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from swarmpulse.swarm.runtime.rank import process_group, rank, world_size

if TYPE_CHECKING:
    import torch

Shared = TypeVar("Shared")

_TIMEOUT = timedelta(hours=2)  # rank 0 may be downloading weights or saving. If it dies, the others know at once
_serials = itertools.count()
# A gloo thread that is the last to hold a collective frees its tensors, which takes the GIL. If Python exits meanwhile,
# the process aborts. So we keep the latest collectives alive too: as many as a group has threads.
_finished: deque[object] = deque(maxlen=2)


class Ranks:
    """Collective operations among a job's ranks. Every rank must make the same calls in the same order."""

    def __init__(self) -> None:
        self.rank = rank()
        self.size = 1
        self._group: Any = None
        if not self.connect() and "RANK" in os.environ and "MASTER_ADDR" in os.environ and world_size() > 1:
            self._use(_group_from_torchrun())

    def connect(self) -> bool:
        """Connect to the other ranks, and say if there are any. Called at every step, so cheap when there are none."""
        if self._group is None and (distributed := process_group()) and distributed.get_world_size() > 1:
            self._use(distributed.new_group(backend="gloo", timeout=_TIMEOUT))
        return self._group is not None

    def _use(self, group: object) -> None:
        self._group = group
        self.rank = rank()
        self.size = world_size()

    def add_up(self, values: list[float]) -> list[float]:
        if self._group is None:
            return values
        import torch

        sums = torch.tensor(values, dtype=torch.float64, device="cpu")
        _finish(self._group.allreduce([sums]))
        return sums.tolist()

    def share(self, value: Shared, source: int = 0) -> Shared:
        """The value of rank `source`. The ranks are one program, so pickle is safe here."""
        if self._group is None:
            return value
        import torch

        payload = pickle.dumps(value) if self.rank == source else b""
        (length,) = self.add_up([len(payload)])
        buffer = bytearray(payload or int(length))
        self.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        shared: Shared = pickle.loads(buffer)
        return shared

    def broadcast(self, tensor: "torch.Tensor", source: int = 0) -> None:
        import torch.distributed as dist

        options = dist.BroadcastOptions()
        options.rootRank = source
        _finish(self._group.broadcast([tensor], options))


def _finish(collective: Any) -> None:
    collective.wait()
    _finished.append(collective)


def _group_from_torchrun() -> object:
    """A gloo group built from torchrun's store alone, since creating the default group is up to the user's program."""
    import torch.distributed as dist
    from torch.distributed.rendezvous import rendezvous

    store, own_rank, size = next(rendezvous("env://", timeout=_TIMEOUT))
    prefix = f"swarmpulse/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_serials)}"
    own_store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    return dist.ProcessGroupGloo(own_store, own_rank, size, _TIMEOUT)
