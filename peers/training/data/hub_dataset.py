"""Data sets on the Hugging Face hub. Their names are untrusted, so they must not lead to local files."""

import os
import random
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from huggingface_hub import HfFileSystem
from huggingface_hub.errors import HfHubHTTPError
from loguru import logger

from swarmpulse.peers.training.data.documents import documents_in
from swarmpulse.peers.training.data.findings import Findings, Skip
from swarmpulse.peers.training.data.formats import without_decoding
from swarmpulse.peers.training.data.rows import Document, read_row
from swarmpulse.schemas.task import DataChoice
from swarmpulse.swarm.runtime.errors import ConfigError, HubUnreachable, gist
from swarmpulse.swarm.runtime.proxies import proxy_hint

LARGEST_DEALT = 2**30
_SHUFFLE_BUFFER = 1000
_KEEP_ONE_IN = 8
_RETRY_PERIOD = 30.0
_LONGEST_OUTAGE = 900.0


class HubDataset:
    """Streams the rows of a hub data set. Its constructor and its methods raise `ConfigError`."""

    def __init__(self, choice: DataChoice) -> None:
        import datasets  # slow to import

        assert choice.name is not None
        self._choice = choice
        if os.path.lexists(choice.name):
            raise ConfigError(
                f"The local path {choice.name} would be read in place of the run's dataset. Run elsewhere."
            )
        try:
            builder = datasets.load_dataset_builder(choice.name, choice.subset)
            # A dataset's card lists its files, and may list those of this machine or of any server.
            files = [file for split in (builder.config.data_files or {}).values() for file in split]
            if not files or not all(file.startswith("hf://datasets/") and "::" not in file for file in files):
                raise ValueError("it names files outside the hub")
            if builder.name not in ("text", "json", "csv", "parquet", "arrow"):
                raise ValueError(f"its format, {builder.name}, is not text, JSON, CSV, Parquet or Arrow")
            self._dataset = without_decoding(builder.as_streaming_dataset(split=choice.split))
            self.has_validation = choice.split == "train" and "validation" in builder.config.data_files
            self._validation = builder.as_streaming_dataset(split="validation") if self.has_validation else None
            self._files = builder.config.data_files[choice.split]
        except Exception as error:  # datasets raises its own errors, the hub's and those of each format
            raise self._failure(error) from None
        next(documents_in(self.rows(), choice.name, choice.text_field, Findings()), None)

    def is_small(self) -> bool:
        """Whether the data set is small enough for a coordinator to read in full and deal out."""
        size = 0
        try:
            return all((size := size + HfFileSystem().size(file)) <= LARGEST_DEALT for file in self._files)
        except Exception as error:  # as above
            raise self._failure(error) from None

    def rows(self, *, validation: bool = False) -> Iterator[object]:
        try:
            yield from without_decoding(self._validation) if validation else self._dataset
        except Exception as error:  # as above
            raise self._failure(error) from None

    def sample_for_ever(self, rng: random.Random) -> Iterator[Document]:
        """Endless shuffled documents. A stream cannot seek, so each peer keeps a random share to differ from others."""
        recent: deque[Document] = deque(maxlen=_SHUFFLE_BUFFER)
        worked_at = time.monotonic()
        while True:
            try:
                for row in self._dataset.shuffle(seed=rng.getrandbits(32), buffer_size=_SHUFFLE_BUFFER):
                    with suppress(Skip):
                        recent.append(read_row(row, self._choice.text_field).document)
                        worked_at = time.monotonic()
                        if rng.randrange(_KEEP_ONE_IN) == 0:
                            yield recent[-1]
            except Exception as error:  # as above; datasets has already retried a dropped connection
                if not recent or time.monotonic() - worked_at > _LONGEST_OUTAGE:
                    raise self._failure(error) from None
                logger.warning("The dataset's stream broke, so recent rows are used again for now: {}", gist(error))
                retry_at = time.monotonic() + _RETRY_PERIOD
                while time.monotonic() < retry_at:
                    yield rng.choice(recent)
            if not recent:
                raise ConfigError(f"No row of {self._choice.name} can be used. Check task.data.text_field.")

    def _failure(self, error: Exception) -> ConfigError:
        kind = HubUnreachable if _is_outage(error) else ConfigError
        return kind(f"Cannot stream the dataset {self._choice.name}: {gist(error)}{proxy_hint()}")


def _is_outage(error: BaseException | None) -> bool:
    """datasets wraps the hub's errors, and those wrap the network's."""
    while error is not None:
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code not in (401, 403, 404)
        if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
            return True
        error = error.__cause__ or error.__context__
    return False
