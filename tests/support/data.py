"""Rows, and what the coordinator makes of them with the byte tokenizer."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from swarmpulse.peers.training.data.corpus import prepare_corpus
from swarmpulse.peers.training.data.files import find_splits
from swarmpulse.peers.training.models.tokenizer import load_tokenizer
from swarmpulse.peers.training.objectives import read_task_data
from swarmpulse.peers.training.objectives.token_rows import PADDING, unpack_rows
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.rounds.dealing.shards import shard_digests

TOKENIZER = load_tokenizer(Task().model)
END = TOKENIZER.eos_token
SPECIAL = re.compile(r"<\|\w+\|>|<\w+_of_turn>|<.end.of.sentence.>")


def chat(*texts):
    return {"messages": [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]}


def template_of(family):
    """As the family's makers publish it. TRL ships a copy of each."""
    return (Path(find_spec("trl").origin).parent / f"chat_templates/{family}.jinja").read_text()


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def reading_of(folder, rows, template=None, validation=None, **fields):
    files = [write_rows(folder / "rows.jsonl", rows)]
    held = [write_rows(folder / "held.jsonl", validation)] if validation else []
    task = Task.model_validate({"data": {"source": "organiser"}, "sequence_length": 96} | fields)
    tokenizer = load_tokenizer(task.model)
    tokenizer.chat_template = template
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(SPECIAL.findall(template or "")))})
    return read_task_data(task, find_splits(files, held), tokenizer, len(tokenizer)), task


def prepared(folder, rows, **options):
    """The rows that are dealt, and those that are held out."""
    reading, task = reading_of(folder, rows, **options)
    corpus = prepare_corpus(reading, task, store := BlobStore(folder / "blobs"))
    shards = [unpack_rows(store.get(each), task.sequence_length) for each in shard_digests(store, corpus)]
    assert {len(each) for each in shards[:-1]} <= {corpus.per_shard} and sum(map(len, shards)) == corpus.sequences
    held_out = unpack_rows(store.get_payload(corpus.held_out), task.sequence_length) if corpus.held_out else []
    return np.concatenate(shards), np.array(held_out)


def text_of(row):
    return TOKENIZER.decode([max(each, ~each) for each in row.tolist() if each != PADDING])


def learnt(row):
    return TOKENIZER.decode(row[row >= 0].tolist())
