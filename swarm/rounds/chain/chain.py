"""A coordinator's chain of steps, and the weights at its head. A step is on disk before anybody hears of it."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from pydantic import TypeAdapter

from swarmpulse.schemas.base import MAX_COUNT, Count, PeerId
from swarmpulse.schemas.chain import ModelInfo, Payload, Snapshot, Spans, Step
from swarmpulse.schemas.rounds import Head
from swarmpulse.schemas.stored import ChainHead
from swarmpulse.swarm.protocol.blobs import BlobStore, MissingBlob
from swarmpulse.swarm.protocol.documents import sign_document
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.rounds.chain.catch_up import Link, read_link
from swarmpulse.swarm.rounds.chain.files import (
    HEAD_FILE,
    StepsDamaged,
    blobs_in,
    blobs_of_model,
    blobs_of_snapshot,
    blobs_of_step,
    links_back_to,
    noticing_damage,
    shards_of,
    write_head,
)
from swarmpulse.swarm.rounds.chain.group_settings import OwnSettings, describe_trained
from swarmpulse.swarm.rounds.chain.journal import Journal
from swarmpulse.swarm.rounds.chain.tensors import (
    ModelParts,
    Weights,
    as_bytes,
    digest_of_values,
    from_bytes,
    join_values,
)
from swarmpulse.swarm.rounds.codecs import step_codec
from swarmpulse.swarm.runtime.errors import ConfigError, SwarmpulseError
from swarmpulse.swarm.runtime.files import load_stored

SNAPSHOT_EVERY = 32  # this many steps take about as many bytes as one snapshot
KEPT_SNAPSHOTS = 3
_SPANS: TypeAdapter[Spans] = TypeAdapter(Spans)
_CREDIT = TypeAdapter(dict[PeerId, Count])


def describe_model(
    store: BlobStore,
    parts: ModelParts,
    files: Mapping[str, bytes],
    task: str,
    own: OwnSettings | None = None,
    rate: float = 1.0,
) -> ModelInfo:
    constants = {
        name: each.tensor.detach().to("cpu", copy=True).contiguous() for each in parts.frozen for name in each.names
    }
    return ModelInfo(
        parameters=[describe_trained(each, own or {}, rate) for each in parts.trained],
        buffers=[each.describe() for each in parts.buffers],
        frozen=[each.describe() for each in parts.frozen],
        frozen_digest=digest_of_values(each.tensor for each in parts.frozen),
        constants=store.put_payload(safetensors.torch.save(constants)),
        files={name: store.put_payload(content) for name, content in files.items()},
        task=task,
    )


def begin_chain(folder: Path, signer: Identity, instance: str, parts: ModelParts, info: ModelInfo, now: float) -> None:
    """Start a new chain in `folder`, with the model's weights as step 0."""
    store = blobs_in(folder)
    vector = join_values([each.tensor.cpu() for each in parts.trained])
    if not vector.isfinite().all():
        raise ConfigError("The model's weights are not finite. Start from others.")
    step = Step(
        instance=instance,
        step=0,
        closed_at=now,
        model=store.put_message(info),
        weights=digest_of_values([vector]),
        buffers=store.put_payload(as_bytes(join_values([each.tensor for each in parts.buffers]))),
    )
    Chain(folder, _put_step(store, signer, step), vector, Counter()).save_as_new()


class StepWeights(NamedTuple):
    """One step's weights, with everything else that is needed to write its checkpoint."""

    link: Link
    info: ModelInfo
    store: BlobStore
    vector: torch.Tensor
    buffers: torch.Tensor
    credit: Mapping[str, int]
    returned: Spans


class RootWeights(NamedTuple):
    """The weights and the accounts from which a new chain can start."""

    vector: torch.Tensor
    buffers: torch.Tensor
    credit: Mapping[str, int]
    returned: Spans


class Chain:
    """The run's steps and current weights, for one thread. If an error leaves it ahead of the disk, `load` it again."""

    def __init__(self, folder: Path, link: Link, vector: torch.Tensor, credit: Counter[str]) -> None:
        self.store = blobs_in(folder)
        self.info = self.store.get_message(link.step.model, ModelInfo)
        self.link = link
        self.vector = vector
        self.credit = credit
        """Each peer's samples in all steps."""
        self.buffers = torch.zeros(0)
        self.returned: Spans = ()
        """The dealt sequences that have gone into its steps."""
        self.is_ahead_of_disk = False
        self.journal = Journal(folder, self.store.aside)
        self._codec = step_codec(self.info.parameters)
        self._folder = folder
        self._snapshots: dict[str, int] = {}  # step numbers by snapshot digest, oldest first

    @classmethod
    def load(cls, folder: Path, at_step: int = MAX_COUNT) -> Self:
        """Load the newest intact snapshot and replay the steps since. A rollback passes `at_step` to stop early."""
        with noticing_damage():
            stored = load_stored(folder / HEAD_FILE, ChainHead)
        store = blobs_in(folder)
        problem = None
        for digest in reversed(stored.snapshots):
            try:
                snapshot = store.get_message(digest, Snapshot)
                if snapshot.step > at_step:
                    continue
                chain = cls.from_snapshot(folder, snapshot)
                for link in reversed(list(links_back_to(store, stored.head, snapshot.step + 1))):
                    if link.step.step <= at_step:
                        chain._advance(link)
                chain._check_weights()
                chain._read_buffers_and_spans()
                chain._snapshots = {
                    each: store.get_message(each, Snapshot).step for each in stored.snapshots if each in store
                }
            except MissingBlob as error:
                problem = error
                continue
            if problem is not None and at_step == MAX_COUNT:
                chain.save_as_new()
            return chain
        raise StepsDamaged(f"The run's steps cannot be read: {problem}")

    @classmethod
    def from_snapshot(cls, folder: Path, snapshot: Snapshot) -> Self:
        store = blobs_in(folder)
        vector = torch.empty(snapshot.weights.size // 4)
        Weights([vector]).load(store.parts_of(snapshot.weights))
        return cls(folder, read_link(store, snapshot.head), vector, _read_credit(store, snapshot.credit))

    @classmethod
    def rooted(cls, folder: Path, signer: Identity, like: Step, weights: RootWeights) -> Self:
        """Replace the folder's chain with one of a single step: a copy of `like`, with these weights and no parent."""
        store = blobs_in(folder)
        root = {
            "weights": digest_of_values([weights.vector]),
            "buffers": store.put_payload(as_bytes(weights.buffers)),
            "returned": _put_spans(store, weights.returned),
            **dict.fromkeys(["parent", "change", "credit"]),
        }
        step = like.model_copy(update=root)
        chain = cls(folder, _put_step(store, signer, step), weights.vector, Counter(weights.credit))
        chain.save_as_new()
        return chain

    @property
    def head(self) -> Head:
        step = self.link.step
        snapshot, snapshot_step = next(reversed(self._snapshots.items()))
        return Head(
            digest=self.link.digest,
            step=step.step,
            closed_at=step.closed_at,
            snapshot=snapshot,
            snapshot_step=snapshot_step,
            rollback=step.rollback,
        )

    @property
    def first_step(self) -> int:
        """The oldest step that is still kept."""
        return min(self._snapshots.values())

    def weights(self) -> StepWeights:
        """The head's weights. The vector and the credit are not copies, so the next step changes them."""
        return StepWeights(self.link, self.info, self.store, self.vector, self.buffers, self.credit, self.returned)

    def recent_steps(self, count: int) -> dict[str, int]:
        """The step numbers of the head and of up to `count` readable steps before it, by digest."""
        steps = {self.link.digest: self.link.step.step}
        with suppress(MissingBlob):
            for link in links_back_to(self.store, self.link.digest, max(self.link.step.step - count, self.first_step)):
                steps[link.digest] = link.step.step
        return steps

    def close_step(
        self,
        signer: Identity,
        change: bytes,
        buffers: torch.Tensor,
        credit: Mapping[str, int],
        now: float,
        returned: Spans = (),
    ) -> None:
        self.is_ahead_of_disk = True
        self._apply(change)
        self.credit.update(credit)
        last = self.link.step
        step = Step(
            instance=last.instance,
            step=last.step + 1,
            parent=self.link.digest,
            closed_at=now,
            model=last.model,
            weights=digest_of_values([self.vector]),
            change=self.store.put_payload(change),
            buffers=self.store.put_payload(as_bytes(buffers)),
            credit=self._put_credit(credit),
            returned=_put_spans(self.store, returned),
            rollback=last.rollback,
        )
        self.link = _put_step(self.store, signer, step)
        self._save()

    def branch(self, signer: Identity, step: Step) -> None:
        """Make `step`, which must describe the current weights, the head on disk. All later steps are dropped."""
        self.link = _put_step(self.store, signer, step)
        self._snapshots = {digest: at for digest, at in self._snapshots.items() if at < step.step}
        self._save()

    def append(self, link: Link) -> None:
        """Apply and save a step that another coordinator has closed. Its blobs must be in the store."""
        self.is_ahead_of_disk = True
        self._advance(link)
        self._check_weights()
        self._save()

    def save_as_new(self) -> None:
        """Make this the folder's chain, in the place of any other. Until `prune`, no blob is removed."""
        self._check_weights()
        self._snapshots = {}
        with suppress(MissingBlob):  # `BlobRepair` restores it later
            self.store.flush(self.lasting_blobs())
        self._save()

    def prune(self) -> None:
        """Remove all blobs but those of the kept snapshots, and of the steps since the oldest."""
        self.store.keep_only({*self.lasting_blobs(), *self._blobs_of_steps()})

    def lacks_steps(self) -> bool:
        """Whether a blob of a kept step or snapshot has gone."""
        try:
            return not self._blobs_of_steps() <= self.store.names()
        except MissingBlob:
            return True

    def renewed(self, signer: Identity, now: float) -> Self:
        """Start a new chain from the weights in memory, so that none of the earlier steps' files is needed."""
        like = self.link.step.model_copy(update={"closed_at": max(now, self.link.step.closed_at + 0.001)})
        return self.rooted(
            self._folder, signer, like, RootWeights(self.vector, self.buffers, self.credit, self.returned)
        )

    def lasting_blobs(self) -> list[str]:
        """The digests of the model's and the data's blobs. Raises `MissingBlob` if the list of shards is missing."""
        return [*blobs_of_model(self.link.step.model, self.info), *shards_of(self.store, self.info)]

    def _blobs_of_steps(self) -> set[str]:
        needed: set[str] = set()
        for digest in self._snapshots:
            needed.update(blobs_of_snapshot(digest, self.store.get_message(digest, Snapshot)))
        for link in links_back_to(self.store, self.link.digest, self.first_step):
            needed.update(blobs_of_step(link))
        return needed

    def _read_buffers_and_spans(self) -> None:
        step = self.link.step
        self.buffers = from_bytes(self.store.get_payload(step.buffers))
        self.returned = _SPANS.validate_json(self.store.get_payload(step.returned)) if step.returned else ()

    def _advance(self, link: Link) -> None:
        assert link.step.change is not None and link.step.credit is not None
        self._apply(self.store.get_payload(link.step.change))
        self.credit += _read_credit(self.store, link.step.credit)
        self.link = link

    def _apply(self, change: bytes) -> None:
        Weights([self.vector]).apply(self._codec.decode(change))

    def _check_weights(self) -> None:
        if digest_of_values([self.vector]) != self.link.step.weights:
            raise SwarmpulseError(f"The weights of step {self.link.step.step} are not those that were signed.")

    def _save(self) -> None:
        self._read_buffers_and_spans()
        step = self.link.step.step
        written = list(blobs_of_step(self.link))
        if step % SNAPSHOT_EVERY == 0 or not self._snapshots:
            weights = self.store.put_payload(as_bytes(self.vector))
            snapshot = Snapshot(step=step, head=self.link.digest, weights=weights, credit=self._put_credit(self.credit))
            digest = self.store.put_message(snapshot)
            written += blobs_of_snapshot(digest, snapshot)
            self._snapshots = dict([*self._snapshots.items(), (digest, step)][-KEPT_SNAPSHOTS:])
        self.store.flush(written)
        write_head(self._folder, self.link.digest, self._snapshots)
        self.is_ahead_of_disk = False

    def _put_credit(self, credit: Mapping[str, int]) -> Payload:
        return self.store.put_payload(_CREDIT.dump_json(dict(sorted(credit.items()))))


def _put_step(store: BlobStore, signer: Identity, step: Step) -> Link:
    return Link(store.put(sign_document(signer, step)), step)


def _put_spans(store: BlobStore, positions: Spans) -> Payload | None:
    return store.put_payload(_SPANS.dump_json(positions)) if positions else None


def _read_credit(store: BlobStore, payload: Payload) -> Counter[str]:
    return Counter(_CREDIT.validate_json(store.get_payload(payload)))
