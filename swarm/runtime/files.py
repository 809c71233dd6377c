"""Reading the files that people bring, and writing ours so that a crash leaves the old content or the new."""

import errno
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from swarmpulse.schemas.stored import Stored
from swarmpulse.swarm.runtime.errors import ConfigError

StoredT = TypeVar("StoredT", bound=Stored)
_LARGEST_STORED = 2**26  # a checkpoint names every contributor


class NewerFormat(ConfigError):
    """A stored file is not damaged, but in a format that only a later swarmpulse can read."""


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
    encoding = json.detect_encoding(raw)  # it names a byte order only if it had to guess one
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text or encoding.endswith(("-le", "-be")):
        raise ConfigError(f"{path} holds NUL bytes, so it is binary or UTF-16 without a mark. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file's content atomically and durably. Only its owner can read the new file."""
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


@contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    """For a role's start, where any of many small writes may be the first to find no room."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = error.filename or "the state folder"
        raise ConfigError(f"Cannot write to {place}: {error.strerror}. Free some space, and start again.") from None


def set_aside(path: Path, folder: Path) -> None:
    """Move a damaged file or folder out of the way, and delete nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    names = (folder / (path.name + f".{number}" * bool(number)) for number in itertools.count())
    path.rename(next(each for each in names if not os.path.lexists(each)))


def point_link(link: Path, target: Path) -> None:
    """Atomically point `link` at its sibling `target`. If a copy has turned the link into a folder, that is deleted."""
    draft = link.with_name(f".{link.name}")
    copied = link.with_name(f".{link.name}-copied")
    for leftover in draft, copied:
        shutil.rmtree(leftover, ignore_errors=True)
    draft.unlink(missing_ok=True)
    draft.symlink_to(target.name)
    if link.is_dir() and not link.is_symlink():
        link.rename(copied)
    draft.replace(link)
    shutil.rmtree(copied, ignore_errors=True)
    flush_to_disk(link.parent)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def load_stored(path: Path, model: type[StoredT]) -> StoredT:
    text = read_text(path, _LARGEST_STORED)
    try:
        refuse_newer(path, json.loads(text)["format"], model.model_fields["format"].default)
        return model.model_validate_json(text)
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ConfigError(f"{path} is damaged and was left as it is. Restore it, or move it away.") from None


def refuse_newer(path: Path, found: int, supported: int) -> None:
    if found > supported:
        raise NewerFormat(
            f"{path} has format {found}, and this swarmpulse reads up to format {supported}. Upgrade swarmpulse."
        )
