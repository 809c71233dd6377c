"""The trainer's data, schedule and checkpoints."""

import random

import pytest
import torch

from support import make_spec
from swarmpulse import ConfigError
from swarmpulse.peers.training.architecture import load_config, load_tokenizer
from swarmpulse.peers.training.batching import Batches
from swarmpulse.peers.training.checkpoint import Checkpoints
from swarmpulse.peers.training.corpus import _stream, documents, read_documents
from swarmpulse.peers.training.device import choose_device
from swarmpulse.peers.training.model import initial_model
from swarmpulse.peers.training.trainer import learning_rate_factor
from swarmpulse.schemas.task import DataChoice, OptimizerChoice, Task
from swarmpulse.swarm.weights import fingerprint

TASK = Task(sequence_length=16)
TOKENIZER = load_tokenizer(TASK.model)


def new_model():
    return initial_model(TASK, load_config(TASK, TOKENIZER))


def test_peers_start_from_the_same_weights_and_see_different_text():
    assert fingerprint(new_model().parameters()) == fingerprint(new_model().parameters())
    seen = []
    for rng in random.Random(1), random.Random(2):
        batch = Batches(documents(TASK, [], rng), TOKENIZER, 16, rng).take(64)
        assert batch.shape == (64, 16)
        seen.append(set(TOKENIZER.batch_decode(batch)))
    assert len(seen[0] & seen[1]) < 8


def test_the_byte_tokenizer_gives_one_token_a_byte_in_any_script():
    tokens = TOKENIZER("Zoë 学").input_ids
    assert (len(tokens), TOKENIZER.decode(tokens)) == (8, "Zoë 学")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text("café\nau lait", encoding=encoding, newline=newline)
    (tmp_path / "a.JSONL").write_text('{"text": "é\u2028"}\n\n{"text": "b"}\n', encoding=encoding, newline=newline)
    assert read_documents(tmp_path / "a.txt", "text") == ["café\nau lait"]
    assert read_documents(tmp_path / "a.JSONL", "text") == ["é\u2028", "b"]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.txt", b"fine\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "text".encode("utf-16-le"), "NUL bytes"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', r"no text under \"text\".*\['body'\]"),
    ],
)
def test_an_unusable_file_is_explained(tmp_path, name, content, problem):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=problem):
        read_documents(tmp_path / name, "text")


@pytest.mark.parametrize(
    ("schedule", "factors"), [("constant", [1, 1, 1]), ("linear", [0.75, 0, 0]), ("cosine", [0.854, 0, 0])]
)
def test_schedules(schedule, factors):
    choice = OptimizerChoice(schedule=schedule, warmup_steps=2, total_steps=10)
    found = [learning_rate_factor(choice, step) for step in (0, 1, 4, 10, 99)]
    assert found == pytest.approx([0.5, 1, *factors], abs=0.001)


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")])
def test_the_best_device_is_chosen(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.mps, "is_available", lambda: mps)
    assert choose_device(None).type == chosen


def test_a_failed_save_keeps_the_last_checkpoint_and_a_damaged_one_is_named(tmp_path):
    checkpoints, model = Checkpoints(tmp_path, make_spec()), new_model()
    assert checkpoints.load() is None
    checkpoints.save(model, TOKENIZER, {"state": {"local_epoch": 1}}, step=1)
    with pytest.raises(Exception, match="pickle"):
        checkpoints.save(model, TOKENIZER, {"state": lambda: None}, step=2)
    loaded, state = checkpoints.load()
    assert (fingerprint(loaded.parameters()), state) == (fingerprint(model.parameters()), {"state": {"local_epoch": 1}})
    assert len(list(checkpoints.folder.iterdir())) == 2
    (checkpoints.latest / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="latest is damaged and was left as it is"):
        checkpoints.load()


def test_a_stream_that_breaks_carries_on_with_recent_rows():
    class Dataset:
        def shuffle(self, seed, buffer_size):
            yield {"text": "before the outage"}
            raise ConnectionError("the network is down")

    stream = _stream(Dataset(), DataChoice(source="dataset", name="org/rows"), random.Random(0))
    assert {next(stream) for _ in range(50)} == {("before the outage", True)}
