"""Reading the files that people bring, and writing ours so that a crash leaves the old content or the new."""

import codecs
import json
import os
import tempfile
from pathlib import Path
from typing import TypeVar

from swarmpulse.schemas.stored import Stored
from swarmpulse.swarm.errors import ConfigError

StoredT = TypeVar("StoredT", bound=Stored)

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark begins the same way
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a UTF-8 file, or of one with a byte order mark, with any line ending turned into a newline."""
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            raw = b"" if too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if too_large or len(raw) > max_bytes:
        raise ConfigError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB. Use a smaller file.")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is binary or UTF-16 without a mark. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, content: bytes) -> None:
    """Only its owner can read the file."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    flush_to_disk(path.parent)


def point_link(link: Path, target: Path) -> None:
    """Move a link to a folder beside it, in one step."""
    draft = link.with_name(f".{link.name}")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target.name)
    draft.replace(link)
    flush_to_disk(link.parent)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def load_stored(path: Path, model: type[StoredT]) -> StoredT:
    text = read_text(path, 2**20)
    try:
        refuse_newer(path, json.loads(text)["format"], model.model_fields["format"].default)
        return model.model_validate_json(text)
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ConfigError(f"{path} is damaged and was left as it is. Restore it, or move it away.") from None


def refuse_newer(path: Path, found: int, supported: int) -> None:
    if found > supported:
        raise ConfigError(
            f"{path} has format {found}, and this swarmpulse reads up to format {supported}. Upgrade swarmpulse."
        )
