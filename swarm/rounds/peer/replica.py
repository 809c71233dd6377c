"""A peer's copy of the run's model, and where in the chain it stands."""

import safetensors.torch
import torch
from loguru import logger

from swarmpulse.schemas.chain import ModelInfo
from swarmpulse.swarm.protocol.blobs import BlobStore, MissingBlob
from swarmpulse.swarm.rounds.chain.catch_up import Link
from swarmpulse.swarm.rounds.chain.tensors import (
    Named,
    Weights,
    are_sound,
    digest_of_values,
    from_bytes,
    join_values,
    split_model,
)
from swarmpulse.swarm.rounds.codecs import step_codec
from swarmpulse.swarm.rounds.peer.downloader import FetchedRoute, ModelDigests

_CHECK_EVERY = 16  # steps. Hashing the weights costs about as much as adding a step


class Replica:
    """Applies steps to the model, in the training thread. `link` is its step, or None if that is not known."""

    def __init__(self, model: torch.nn.Module, trained: list[torch.Tensor]) -> None:
        self.link: Link | None = None
        self.parts = split_model(model, trained)
        self._places = {
            buffer: (module, name) for module in model.modules() for name, buffer in module.named_buffers(recurse=False)
        }
        self._weights = Weights([each.tensor for each in self.parts.trained])
        self._codec = step_codec([each.describe() for each in self.parts.trained])
        self._published_buffers = torch.zeros(0)
        self.digests = self._hash_model()

    @property
    def changed_by_others(self) -> bool:
        return self._weights.changed_by_others

    def check_untouched(self, *, thoroughly: bool = False) -> None:
        """Forget the step if other code has changed the weights. A change through `.data` is only seen `thoroughly`."""
        if thoroughly or self._weights.changed_by_others:
            link = self.link
            before = self.digests
            if self._weights.digest() != before.weights:
                self._forget_step()
                if link is not None:
                    logger.info("The model's weights were changed here, so the run's are loaded again.")

    def check_all(self) -> None:
        """Forget the step if any weights have changed, including the frozen tensors."""
        if self._hash_model() != self.digests:
            self._forget_step()

    def buffers(self) -> torch.Tensor:
        """The buffers as a vector. Non-finite ones are reset, since a skipped batch can ruin batch norm for good."""
        values = join_values(self._present(self.parts.buffers)).cpu()
        if are_sound(values, self._published_buffers):
            return values
        self.restore_buffers()
        return self._published_buffers

    def apply(self, fetched: FetchedRoute, store: BlobStore) -> None:
        route = fetched.route
        try:
            if fetched.info.frozen_digest != self.digests.frozen:
                self._load_frozen(fetched.info, store)
            if route.snapshot is not None:
                self._weights.load(store.parts_of(route.snapshot.weights))
            for link in route.steps:
                assert link.step.change is not None
                self._weights.apply(self._codec.decode(store.get_payload(link.step.change)))
            self._published_buffers = from_bytes(store.get_payload(route.end.step.buffers))
        except MissingBlob:  # a blob was damaged on our disk, and will be fetched again
            self._forget_step()
            return
        self.restore_buffers()
        self.link = route.end
        self.digests = ModelDigests(route.end.step.weights, fetched.info.frozen_digest)
        is_due = any(link.step.step % _CHECK_EVERY == 0 for link in route.steps)
        self.check_untouched(thoroughly=is_due or route.snapshot is not None)

    @torch.no_grad()
    def restore_buffers(self) -> None:
        """Reset the model's buffers to the published ones, from which each batch moves them."""
        tensors = self._present(self.parts.buffers)
        for tensor, values in zip(
            tensors, self._published_buffers.split([each.numel() for each in tensors]), strict=False
        ):
            tensor.copy_(values.view(tensor.shape))

    def _present(self, tensors: list[Named]) -> list[torch.Tensor]:
        """The model's current tensors for these entries. Buffers are looked up, as moving a model replaces them."""
        places = [self._places.get(each.tensor) for each in tensors]
        return [
            place[0].get_buffer(place[1]) if place else each.tensor for each, place in zip(tensors, places, strict=True)
        ]

    def _forget_step(self) -> None:
        self.link = None
        self.digests = self._hash_model()

    def _hash_model(self) -> ModelDigests:
        return ModelDigests(self._weights.digest(), digest_of_values(self._present(self.parts.frozen)))

    @torch.no_grad()
    def _load_frozen(self, info: ModelInfo, store: BlobStore) -> None:
        constants = safetensors.torch.load(store.get_payload(info.constants))
        for ours, theirs in zip(self._present(self.parts.frozen), info.frozen, strict=True):
            ours.copy_(constants[theirs.names[0]])
