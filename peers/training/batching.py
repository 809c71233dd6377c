"""From documents to micro-batches of token ids."""

import random
from collections.abc import Iterator

import torch
from transformers import PreTrainedTokenizerFast

from swarmpulse.swarm.errors import ConfigError

_POOL_TOKENS = 2**17  # sequences are drawn from a pool, so that a batch mixes documents
_MAX_EMPTY_DOCUMENTS = 10_000


class Batches:
    def __init__(
        self, documents: Iterator[tuple[str, bool]], tokenizer: PreTrainedTokenizerFast, length: int, rng: random.Random
    ) -> None:
        self._sequences, self._rng = _sequences(documents, tokenizer, length, skip=rng.randrange(length)), rng
        self._pool = [next(self._sequences) for _ in range(max(1, _POOL_TOKENS // length))]

    def take(self, size: int) -> torch.Tensor:
        batch = []
        for _ in range(size):
            place = self._rng.randrange(len(self._pool))
            batch.append(self._pool[place])
            self._pool[place] = next(self._sequences)
        return torch.tensor(batch)


def _sequences(
    documents: Iterator[tuple[str, bool]], tokenizer: PreTrainedTokenizerFast, length: int, skip: int
) -> Iterator[list[int]]:
    """`skip` shifts the cuts, so that peers with the same short text still see different sequences."""
    end_of_text, tokens, empty = tokenizer.eos_token_id, [], 0
    for text, ends in documents:
        ids = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
        empty = 0 if ids else empty + 1
        if empty > _MAX_EMPTY_DOCUMENTS:
            raise ConfigError("The task's tokenizer finds no tokens in this text. Use text that suits it.")
        tokens += ids + ([end_of_text] if ends and end_of_text is not None else [])
        while len(tokens) - skip >= length:
            yield tokens[skip : skip + length]
            skip += length
        tokens, skip = tokens[skip:], max(0, skip - len(tokens))
