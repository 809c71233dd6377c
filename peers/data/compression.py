"""The file inside a compressed one."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile


def _open_zstandard(path: Path) -> IO[bytes]:
    """Arrow notices a file that is cut short, and the zstandard package does not."""
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def plain_name(path: Path) -> Path:
    """A zip knows the name of its file."""
    if path.suffix.lower() == ".zip":
        with suppress(OSError, ValueError, BadZipFile), ZipFile(path) as archive:
            if (name := Path(_only_file(archive))).suffix:
                return name
    return path.with_suffix("") if path.suffix.lower() in (*_OPENERS, ".zip") else path


def open_plain(path: Path) -> IO[bytes]:
    if path.suffix.lower() == ".zip":
        with ZipFile(path) as archive:
            return archive.open(_only_file(archive))
    opener = _OPENERS.get(path.suffix.lower())
    return opener(path) if opener else path.open("rb")


def _only_file(archive: ZipFile) -> str:
    """macOS adds hidden ones."""
    names = [each.filename for each in archive.infolist() if not each.is_dir()]
    names = [name for name in names if not Path(name).name.startswith(".")]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names):,} files, and a zip may hold one. Unpack it, and name the folder.")
    return names[0]
