"""Opens compressed files through fsspec, as the datasets library does."""

import io
from contextlib import suppress
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

import fsspec
from fsspec.utils import infer_compression


def plain_name(path: Path) -> Path:
    """The path without its compression suffix. For a zip, the name of the file inside."""
    if path.suffix.lower() == ".zip":
        with suppress(OSError, ValueError, BadZipFile), ZipFile(path) as archive:
            if (name := Path(_only_file(archive))).suffix:
                return name
    return path.with_suffix("") if infer_compression(path.name) else path


def open_plain(path: Path) -> IO[bytes]:
    if path.suffix.lower() == ".zip":
        with ZipFile(path) as archive:
            return archive.open(_only_file(archive))
    if path.suffix.lower() == ".zst":  # Arrow notices a file that is cut short, and fsspec's zstandard does not
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))
    file: IO[bytes] = fsspec.filesystem("file").open(path, compression="infer")
    return file


def _only_file(archive: ZipFile) -> str:
    """The name of the archive's one file, not counting the hidden files that macOS adds."""
    names = [each.filename for each in archive.infolist() if not each.is_dir()]
    names = [name for name in names if not Path(name).name.startswith(".")]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names):,} files, and a zip may hold one. Unpack it, and name the folder.")
    return names[0]
