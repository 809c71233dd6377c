"""The settings that `swarmpulse init` chooses for a model and its data. docs/fine-tuning.md gives the rules."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

LONGEST_CHOSEN = 4096
_SHORTEST_CHOSEN = 64
_CHEAP_LENGTH = 1024  # no chat is cut below this length. Above it, the longest 1% may be
_WANTED_STEPS = 200
_SMALLEST_BATCH, _LARGEST_BATCH = 8, 128
_MOST_EPOCHS = 10
_LEAST_SEQUENCES_OF_TEXT = 256
_EVALUATIONS = 10


class ModelShape(NamedTuple):
    """A pretrained model's hidden size and context length."""

    width: int = 2048
    positions: int = LONGEST_CHOSEN


class Settings(NamedTuple):
    sequence_length: int
    sequences: int
    """The approximate number of training sequences in one epoch."""
    epochs: int
    batch_size: int
    learning_rate: float

    @property
    def steps(self) -> int:
        return math.ceil(self.epochs * self.sequences / self.batch_size)

    @property
    def warmup_steps(self) -> int:
        return min(100, max(1, round(self.steps / 20)))

    @property
    def evaluate_every(self) -> int:
        return min(200, max(1, self.steps // _EVALUATIONS))


def choose_settings(chat_lengths: Counter[int], text_tokens: int, model: ModelShape | None) -> Settings:
    """Settings for training data with these lengths in tokens. Without a `model`, they suit the default tiny GPT."""
    length = _sequence_length(chat_lengths, text_tokens, model)
    sequences = max(1, chat_lengths.total() + math.ceil(text_tokens / length))
    usual = 3 if sequences < 10_000 else 2 if sequences < 30_000 else 1
    least_samples = 1_000 if model else 25_000  # with fewer, there are too few steps to learn anything
    epochs = min(_MOST_EPOCHS, max(usual, math.ceil(least_samples / sequences)))
    batch = 2 ** round(math.log2(epochs * sequences / _WANTED_STEPS))
    batch = int(min(_LARGEST_BATCH, max(_SMALLEST_BATCH, batch), sequences))
    rate = float(f"{min(0.002, 1 / model.width):.1g}") if model else 0.003
    return Settings(length, sequences, epochs, batch, rate)


def _sequence_length(chat_lengths: Counter[int], text_tokens: int, model: ModelShape | None) -> int:
    needed = min(_CHEAP_LENGTH, text_tokens // _LEAST_SEQUENCES_OF_TEXT) if model else 128 * bool(text_tokens)
    if chat_lengths:
        lengths, counts = np.array(list(chat_lengths.items())).T
        most = int(np.quantile(lengths, 0.99, weights=counts, method="inverted_cdf"))
        needed = max(needed, most, min(_CHEAP_LENGTH, max(chat_lengths)))
    length: int = 2 ** math.ceil(math.log2(max(_SHORTEST_CHOSEN, needed)))
    return min(length, LONGEST_CHOSEN, model.positions if model else length)
