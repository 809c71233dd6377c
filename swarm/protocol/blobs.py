"""Files that are named by their SHA-256, so that whoever passes one on cannot alter it."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from pydantic import ValidationError

from swarmpulse.schemas.base import Message
from swarmpulse.schemas.chain import PART_SIZE, Payload
from swarmpulse.swarm.protocol.records import MessageT, encode
from swarmpulse.swarm.runtime.errors import SwarmpulseError
from swarmpulse.swarm.runtime.files import flush_to_disk, set_aside

Bytes = bytes | memoryview


class MissingBlob(SwarmpulseError):
    """A blob is missing from this store, or from the source that was asked for it."""


def digest_of(pieces: Iterable[Bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


class BlobStore:
    """A folder of blobs. Several threads and processes may use it, since each file appears whole.

    A damaged file is moved into `aside`. With no `aside`, the store is only a cache, and the file is deleted.
    """

    def __init__(self, folder: Path, aside: Path | None = None) -> None:
        self.folder = folder
        self.aside = aside

    def __contains__(self, digest: str) -> bool:
        return (self.folder / digest).exists()

    def put(self, content: Bytes) -> str:
        digest = digest_of([content])
        if digest not in self:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft = self.folder / f".{secrets.token_hex(8)}"
            try:
                draft.write_bytes(content)
                draft.replace(self.folder / digest)
            finally:
                draft.unlink(missing_ok=True)
        return digest

    def get(self, digest: str) -> bytes:
        """The blob's verified bytes. A damaged file, as from a power cut, is moved or deleted to allow a new fetch."""
        with contextlib.suppress(FileNotFoundError):
            content = (self.folder / digest).read_bytes()
            if digest_of([content]) == digest:
                return content
            if self.aside is None:
                self.remove(digest)
            else:
                set_aside(self.folder / digest, self.aside)
        raise MissingBlob(f"{self.folder / digest} is missing or damaged.")

    def put_message(self, message: Message) -> str:
        return self.put(encode(message))

    def get_message(self, digest: str, model: type[MessageT]) -> MessageT:
        try:
            return model.model_validate_json(self.get(digest))
        except ValidationError:
            raise SwarmpulseError(f"{self.folder / digest} is no {model.__name__}. Upgrade swarmpulse.") from None

    def put_payload(self, content: Bytes) -> Payload:
        view = memoryview(content).cast("B")
        parts = [self.put(view[start : start + PART_SIZE]) for start in range(0, len(view), PART_SIZE)]
        return Payload(size=len(view), parts=parts)

    def parts_of(self, payload: Payload) -> Iterator[bytes]:
        return map(self.get, payload.parts)

    def get_payload(self, payload: Payload) -> bytes:
        return b"".join(self.parts_of(payload))

    def bytes_lacking(self, payload: Payload) -> int:
        lacking = sum(part not in self for part in payload.parts)
        return payload.size * lacking // max(1, len(payload.parts))

    def flush(self, digests: Iterable[str]) -> None:
        """Sync these blobs to disk, so that they survive a power cut."""
        for digest in filter(self.__contains__, digests):
            flush_to_disk(self.folder / digest)
        flush_to_disk(self.folder)

    def remove(self, digest: str) -> None:
        (self.folder / digest).unlink(missing_ok=True)

    def names(self) -> set[str]:
        with contextlib.suppress(FileNotFoundError):
            return set(os.listdir(self.folder))
        return set()

    def keep_only(self, digests: Set[str]) -> None:
        for name in self.names() - digests:
            self.remove(name)
