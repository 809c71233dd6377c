"""The updates that the open step has taken, kept on disk until it is closed, so that a restart loses none."""

from collections.abc import Iterator
from pathlib import Path

from swarmpulse.schemas.chain import Step
from swarmpulse.schemas.stored import TakenUpdate
from swarmpulse.swarm.protocol.blobs import BlobStore, MissingBlob
from swarmpulse.swarm.protocol.records import encode
from swarmpulse.swarm.runtime.files import refuse_newer


class Journal:
    """A log of accepted updates. Each is a blob (`TakenUpdate`, newline, update), so its hash reveals a torn write."""

    def __init__(self, folder: Path, aside: Path | None) -> None:
        self._store = BlobStore(folder / "open", aside)

    def add(self, taken: TakenUpdate, update: bytes) -> None:
        self._store.put(encode(taken) + b"\n" + update)

    def after(self, head: Step) -> Iterator[tuple[TakenUpdate, bytes]]:
        """Yield the updates that were accepted for the step after `head`, and delete all others."""
        for digest in sorted(name for name in self._store.names() if not name.startswith(".")):
            try:
                header, _, update = self._store.get(digest).partition(b"\n")
            except MissingBlob:
                continue
            taken = TakenUpdate.model_validate_json(header)
            refuse_newer(self._store.folder / digest, taken.format, TakenUpdate.model_fields["format"].default)
            if (taken.step, taken.weights) == (head.step, head.weights):
                yield taken, update
            else:
                self._store.remove(digest)

    def clear(self) -> None:
        self._store.keep_only(set())
