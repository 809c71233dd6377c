"""Error feedback: the sum of a peer's gradients, minus all that it has sent."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import torch

from swarmpulse.schemas.chain import MAX_SPANS, MAX_WITNESSES, Spans
from swarmpulse.swarm.rounds.chain.catch_up import Link
from swarmpulse.swarm.rounds.codecs.codec import Codec
from swarmpulse.swarm.rounds.dealing.spans import union
from swarmpulse.swarm.rounds.updates import Update, Witness

_OLDEST_WITNESS = 255  # such an update is refused anyway


class Pending(NamedTuple):
    """The samples that have been added and not sent."""

    samples: int
    base: Link
    """The step on whose weights the oldest of these samples was computed."""
    buffers: torch.Tensor


class ErrorBuffer:
    """The unsent gradient sum. The training thread adds and the uploader takes, so no upload waits for a batch."""

    def __init__(self, parameters: list[torch.Tensor], codec: Codec) -> None:
        self.pending: Pending | None = None
        self.last_taken = 0
        """The number of samples in the last update. It is reset to 0 when the weights change."""
        self.in_flight: Spans = ()
        """The positions in the last update. The uploader clears them once it has a verdict."""
        self._parameters = parameters
        self._codec = codec
        self._witnesses: dict[int, tuple[int, bytes]] = {}  # steps and signs, by position
        self._pending_spans: Spans = ()
        self._sizes = [each.numel() for each in parameters]
        self._sum: torch.Tensor | None = None  # made at the first batch: a framework may move the model until then
        self._encoded: list[bytes] = []  # the blocks that have left the sum, if a `take` has failed halfway
        self._ran_out = False
        self._lock = threading.Lock()

    @property
    def pending_samples(self) -> int:
        pending = self.pending
        return pending.samples if pending else 0

    @property
    def is_full(self) -> bool:
        """Whether another batch could exceed an update's limits on spans or witnesses. A batch takes up to half."""
        return 2 * len(self._pending_spans) > MAX_SPANS or 2 * len(self._witnesses) > MAX_WITNESSES

    def unjudged_spans(self) -> Spans:
        with self._lock:
            return union(self._pending_spans, self.in_flight)

    @torch.no_grad()
    def add(self, samples: int, base: Link, buffers: torch.Tensor, signs: Mapping[int, bytes]) -> None:
        """Add the parameters' `.grad`, a mean over `samples`. `signs` are dealt samples' witnesses, by position."""
        with self._lock:
            if self._sum is None:
                self._sum = torch.zeros(sum(self._sizes), dtype=torch.float32, device=self._parameters[0].device)
            for parameter, part in zip(self._parameters, self._sum.split(self._sizes), strict=True):
                if parameter.grad is not None:
                    part.view(parameter.shape).add_(parameter.grad.to(part.device), alpha=samples)
            old = self.pending or Pending(0, base, buffers)
            self.pending = Pending(old.samples + samples, old.base, buffers)
            self._witnesses |= {position: (base.step.step, each) for position, each in signs.items()}
            self._pending_spans = union(self._pending_spans, ((each, each + 1) for each in signs))

    def take(self) -> Update | None:
        """Encode the pending work as an update, keeping the remainder. If this raises, nothing is lost: try again."""
        with self._lock:
            pending = self.pending
            if pending is None or self._sum is None:
                return None
            gradients = self._encode(self._sum)
            witnesses = [
                Witness(max(0, min(step - pending.base.step.step, _OLDEST_WITNESS)), signs)
                for _, (step, signs) in sorted(self._witnesses.items())
            ]
            self.last_taken = pending.samples
            self.in_flight = self._pending_spans
            self._forget()
            return Update(pending.base.digest, pending.samples, gradients, pending.buffers, self.in_flight, witnesses)

    def clear(self) -> int:
        """Discard everything, as when it is stale or has failed checks. Returns the number of samples dropped."""
        with self._lock:
            samples = self.pending_samples
            self._forget()
            if self._sum is not None:
                self._sum.zero_()
            return samples

    def _encode(self, vector: torch.Tensor) -> bytes:
        """Encode the blocks that are not encoded yet. After the device has once run out of memory, use the CPU."""
        try:
            for block in self._codec.split(vector)[len(self._encoded) :]:
                copy = block.cpu() if self._ran_out else block
                encoded = self._codec.take(copy)
                if copy is not block:
                    block.copy_(copy)
                self._encoded.append(encoded)
        except (RuntimeError, MemoryError):
            self._ran_out = True
            raise
        return b"".join(self._encoded)

    def _forget(self) -> None:
        self.pending = None
        self._witnesses = {}
        self._pending_spans = ()
        self._encoded = []
