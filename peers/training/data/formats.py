"""The rows of one file, a few at a time.

datasets reads Parquet and Arrow. Its other loaders hold a whole line or array in memory, lose a file over one odd row,
turn "007" into 7, and let a stray quote mark swallow the rows after it, so the other formats are read as streams here.
"""

import csv
import glob
import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson

from swarmpulse.peers.training.data.compression import open_plain
from swarmpulse.peers.training.data.files import format_of
from swarmpulse.peers.training.data.tables import read_table
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError, gist

LONGEST_ROW = 2**26
_HEAD = 2**16
_BLOCK = 2**20
_ROWS_AT_ONCE = 256
_JSON_LINES = (".jsonl", ".ndjson")


class Text(NamedTuple):
    """A block of plain text. Consecutive blocks, up to one that `is_last`, form one document."""

    text: str
    is_last: bool


class Unreadable(NamedTuple):
    """Stands for a row that could not be parsed."""

    reason: str


def read_rows(path: Path, text_field: str | None) -> Iterator[object]:
    """A file's rows, each a `Text`, an `Unreadable` or a JSON value. Raises `ConfigError`."""
    try:
        if (suffix := format_of(path)) in (".parquet", ".arrow"):
            yield from _columnar(path, suffix)
            return
        with open_plain(path) as raw:
            head = raw.readline(LONGEST_ROW) if suffix in _JSON_LINES else b""
            head += raw.read(_HEAD)
        encoding = json.detect_encoding(head)  # it names a byte order only if it had to guess one
        start = head.decode(encoding, errors="ignore")
        if "\0" in start or encoding.endswith(("-le", "-be")):
            raise ConfigError(
                f"{path} holds NUL bytes, so it is binary or UTF-16 without a mark. Save it as UTF-8 text."
            )
        with io.TextIOWrapper(open_plain(path), encoding) as file:
            if suffix in (".csv", ".tsv"):
                csv.field_size_limit(LONGEST_ROW)
                yield from read_table(_bounded_lines(file), suffix, text_field)
            else:
                yield from _rows_of_stream(file, start, suffix)
    except ConfigError:
        raise
    except UnicodeError as error:
        near = getattr(error, "object", b"")[max(0, getattr(error, "start", 0) - 20) :][:30]
        raise ConfigError(f"{path} is not UTF-8 text, near {near!r}. Save the file as UTF-8.") from None
    except Exception as error:  # each format and each compression raises its own
        raise ConfigError(printable(f"Cannot read {path}: {gist(error)} Check the file, or leave it out.")) from None


def _columnar(path: Path, suffix: str) -> Iterator[object]:
    """The rows of a Parquet or Arrow file. It avoids `load_dataset`, which reports each use to a server."""
    from datasets import Dataset, IterableDataset  # slow to import

    with tempfile.TemporaryDirectory() as unused_cache:
        if suffix == ".arrow":
            table = Dataset.from_file(str(path)).to_iterable_dataset()
        else:
            table = IterableDataset.from_parquet(
                glob.escape(str(path)), cache_dir=unused_cache, batch_size=_ROWS_AT_ONCE
            )
        for batch in without_decoding(table).iter(_ROWS_AT_ONCE):
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def without_decoding(dataset: Any) -> Any:
    """Stops datasets from decoding images and audio, which we skip anyway and whose libraries may be missing."""
    return dataset.decode(False) if dataset.features else dataset


def _rows_of_stream(file: IO[str], start: str, suffix: str) -> Iterator[object]:
    start = start.lstrip()
    first_line, _, rest = start.partition("\n")
    first = _parsed(first_line)
    begins_array = start.startswith("[") and (suffix == ".json" or start[1:].lstrip().startswith("{"))
    if isinstance(first, dict) or (isinstance(first, list) and rest.lstrip().startswith("[{")):
        return _lines(file, start)
    if suffix == ".json" and _is_wrapped(start):
        return _values(file, "data.item")
    begins_object = first_line.strip() == "{" or isinstance(_parsed(start), dict)
    if begins_array or (suffix in (".json", *_JSON_LINES) and begins_object):
        return _values(file, "item" if begins_array else "")
    return _lines(file, start) if suffix in (".json", *_JSON_LINES) else _text(file)


def _is_wrapped(start: str) -> bool:
    """Whether the file's first characters, `start`, end inside the array of {"data": [...]}."""
    places = [""]
    with suppress(ijson.JSONError):
        places.extend(place for place, _, _ in ijson.parse(start.encode()))
    return places[-1].startswith("data.item")


def _values(file: IO[str], place: str) -> Iterator[object]:
    source = _Utf8(file)
    try:
        for value in ijson.items(source, place, multiple_values=True, use_float=True):
            source.since_last_row = 0
            yield value
    except ijson.JSONError as error:
        if "NaN" in str(error):  # Python writes it for an empty cell
            raise ValueError("it holds NaN, which is not JSON. Write null instead, or use JSON Lines.") from None
        raise


class _Utf8:
    """A text file as UTF-8 bytes, for ijson. Reads grow within a row, since ijson rescans a string after each one."""

    def __init__(self, file: IO[str]) -> None:
        self.since_last_row = 0
        self._file = file

    def read(self, size: int) -> bytes:
        if self.since_last_row > LONGEST_ROW + _BLOCK:
            raise ValueError(f"a row is longer than the limit of {LONGEST_ROW // 2**20} MiB.")
        text = self._file.read(size and max(size, self.since_last_row // 8))
        self.since_last_row += len(text)
        return text.encode()


def _lines(file: IO[str], start: str) -> Iterator[object]:
    """The rows of JSON Lines. Raises if most first lines are not JSON, as in a broken array of which a few parse."""
    first_lines = [line.strip() for line in start.split("\n")[:-1] if line.strip()]
    odd = [line for line in first_lines if isinstance(_parsed(line), Unreadable)]
    if len(odd) > max(1, len(first_lines) / 2):
        raise ValueError(
            f"most of its lines are not JSON, beginning with {odd[0]!r:.80}. It needs one row on each line, with no "
            "comma after it, or one array of rows, with nothing before it."
        )
    return (_parsed(line) for line in _bounded_lines(file) if line.strip())


def _bounded_lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(LONGEST_ROW):
        if len(line) == LONGEST_ROW:
            raise ValueError(f"a line is longer than the limit of {LONGEST_ROW // 2**20} MiB.")
        yield line


def _parsed(line: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(line)
    return Unreadable("not JSON")


def _text(file: IO[str]) -> Iterator[Text]:
    block = file.read(_BLOCK)
    while block:
        block += file.readline(_BLOCK)
        following = file.read(_BLOCK)
        yield Text(block, is_last=not following)
        block = following
