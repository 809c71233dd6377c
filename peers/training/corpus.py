"""Where a peer's text comes from. Each source is an endless stream of documents, in an order of this peer's own."""

import json
import os
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from loguru import logger

from swarmpulse.schemas.task import DataChoice, Task
from swarmpulse.swarm.errors import ConfigError, gist
from swarmpulse.swarm.files import read_text

MAX_FILE_BYTES = 2**30
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_SHUFFLE_BUFFER = 1000
_KEEP_ONE_IN = 8
_RETRY_PERIOD, _LONGEST_OUTAGE = 30.0, 900.0


def documents(task: Task, files: Sequence[Path], rng: random.Random) -> Iterator[tuple[str, bool]]:
    """Pairs of a text and whether a document ends with it."""
    choice = task.data
    if choice.source == "files" and not files:
        raise ConfigError("This run trains on each volunteer's own text. Name text or JSON Lines files with --data.")
    if choice.source != "files" and files:
        raise ConfigError(f"This run trains on {choice.name or 'the built-in text'}, so leave out --data.")
    if choice.source == "dataset":
        return _stream(_open_dataset(choice), choice, rng)
    texts = [text for path in files for text in read_documents(path, choice.text_field)] if files else _built_in()
    size = max(4096, 32 * task.sequence_length)
    places = [(text, start) for text in texts for start in range(0, len(text), size)]
    return _shuffled(places, size, rng)


def read_documents(path: Path, field: str) -> list[str]:
    """A text file is one document, and a JSON Lines file has one in `field` of each line."""
    text = read_text(path, MAX_FILE_BYTES)
    if path.suffix.lower() in _JSON_LINES:
        lines = enumerate(text.split("\n"), 1)
        found = [_text_in(line, field, f"{path}, line {number}") for number, line in lines if line.strip()]
    else:
        found = [text]
    found = [each for each in found if each.strip()]
    if not found:
        raise ConfigError(f"{path} holds no text. Give --data a file that does.")
    return found


def _text_in(line: str, field: str, where: str) -> str:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        raise ConfigError(f"{where} is not JSON. A JSON Lines file has one whole object on each line.") from None
    if not isinstance(row, dict) or not isinstance(row.get(field, 0), str | None):
        has = f" It has: {list(row)!r:.200}." if isinstance(row, dict) else ""
        raise ConfigError(f'{where} has no text under "{field}", where this run looks for it.{has}')
    return str(row[field] or "").encode(errors="replace").decode()  # JSON can hold halves of surrogate pairs


def _built_in() -> list[str]:
    """The Python language reference, which every Python carries for `help()`: about 450 kB of English."""
    from pydoc_data.topics import topics

    return list(topics.values())


def _shuffled(places: list[tuple[str, int]], size: int, rng: random.Random) -> Iterator[tuple[str, bool]]:
    while True:
        rng.shuffle(places)
        for text, start in places:
            yield text[start : start + size], start + size >= len(text)


def _open_dataset(choice: DataChoice) -> Any:
    try:
        import datasets
    except ImportError:
        raise ConfigError(
            'This run streams a Hugging Face dataset. In swarmpulse\'s folder, run: pip install ".[datasets]"'
        ) from None
    assert choice.name is not None
    if os.path.lexists(choice.name):
        raise ConfigError(f"The local path {choice.name} would be read in place of the run's dataset. Run elsewhere.")
    try:
        builder = datasets.load_dataset_builder(choice.name, choice.subset)
        # A dataset's card lists its files, and may list those of this machine or of any server.
        files = [file for split in (builder.config.data_files or {}).values() for file in split]
        if not files or not all(file.startswith("hf://datasets/") and "::" not in file for file in files):
            raise ValueError("it names files outside the hub")
        if builder.name not in ("text", "json", "csv", "parquet", "arrow"):
            raise ValueError(f"its format, {builder.name}, is not text, JSON, CSV, Parquet or Arrow")
        dataset = builder.as_streaming_dataset(split=choice.split)
        first = next(iter(dataset))
    except Exception as error:  # datasets raises its own errors, the hub's and those of each format
        raise ConfigError(f"Cannot stream the dataset {choice.name}: {gist(error)}") from None
    if choice.text_field not in first:
        raise ConfigError(f"{choice.name} has no column {choice.text_field}. It has: {list(first)!r:.200}.")
    return dataset


def _stream(dataset: Any, choice: DataChoice, rng: random.Random) -> Iterator[tuple[str, bool]]:
    """A stream cannot be entered in the middle, so peers that begin with the same file each keep other rows of it."""
    recent: deque[str] = deque(maxlen=_SHUFFLE_BUFFER)
    worked_at = time.monotonic()
    while True:
        try:
            for row in dataset.shuffle(seed=rng.getrandbits(32), buffer_size=_SHUFFLE_BUFFER):
                if isinstance(text := row[choice.text_field], str) and text.strip():
                    recent.append(text)
                    worked_at = time.monotonic()
                    if rng.randrange(_KEEP_ONE_IN) == 0:
                        yield text, True
        except Exception as error:  # as above; datasets has already retried a dropped connection
            if not recent or time.monotonic() - worked_at > _LONGEST_OUTAGE:
                raise ConfigError(f"Cannot stream the dataset {choice.name}: {gist(error)}") from None
            logger.warning("The dataset's stream broke, so recent rows are used again for now: {}", gist(error))
            retry_at = time.monotonic() + _RETRY_PERIOD
            while time.monotonic() < retry_at:
                yield rng.choice(recent), True
        if not recent:
            raise ConfigError(f"The column {choice.text_field} of {choice.name} holds no text.")
