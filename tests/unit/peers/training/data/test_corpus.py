"""From documents to the sequences that are dealt, held out, or drawn by a peer itself."""

import itertools
import random
import re
import tracemalloc

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from support import lines_with
from support.data import END, TOKENIZER, chat, learnt, prepared, reading_of, template_of, text_of
from swarmpulse import ConfigError
from swarmpulse.peers.training.data import corpus as preparing
from swarmpulse.peers.training.data import survey as surveying
from swarmpulse.peers.training.data.files import Splits
from swarmpulse.peers.training.data.findings import Findings
from swarmpulse.peers.training.data.formats import Text
from swarmpulse.peers.training.data.own_data import OwnData
from swarmpulse.peers.training.data.rows import read_row
from swarmpulse.peers.training.models.tokenizer import load_tokenizer
from swarmpulse.peers.training.objectives import read_task_data
from swarmpulse.peers.training.objectives.token_rows import PADDING, RowEncoder
from swarmpulse.schemas.task import Task


def own_data(folder, files, seed=0, **fields):
    task = Task.model_validate({"data": {"source": "files" if files else "builtin"}} | fields)
    return OwnData(
        read_task_data(task, Splits(files, [], []), load_tokenizer(task.model), 257), folder, random.Random(seed)
    )


def test_a_chat_is_learnt_on_its_answers_and_their_ends(tmp_path):
    (row,), _ = prepared(tmp_path, [chat("Assistant", "Assistant", "And?", " Zo\u00eb ")])
    assert text_of(row) == f"User:\nAssistant\nAssistant:\nAssistant{END}\nUser:\nAnd?\nAssistant:\n Zo\u00eb {END}\n"
    assert learnt(row) == f"Assistant{END} Zo\u00eb {END}"


def test_the_models_own_template_is_used_and_may_refuse_a_chat(tmp_path, log):
    template = (
        "{% if messages | length > 2 %}{{ raise_exception('too long') }}{% endif %}"
        "{% for each in messages %}[{{ each.role }}]{{ each.content | trim }}{{ eos_token }}{% endfor %}"
    )
    (row,), _ = prepared(tmp_path, [chat("Hi", " Hello "), chat("a", "b", "c", "d")], template=template)
    assert (text_of(row), learnt(row)) == (f"[user]Hi{END}[assistant]Hello{END}", f"Hello{END}")
    assert lines_with(log, "Skipped 1 rows: 1 refused by the model's chat template")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "plain{0}<think>\nhmm\n</think>\n\nso{0}"),
        ("qwen3", "plain{0}<think>\nhmm\n</think>\n\nso{0}"),
        ("deepseek_r1_distill", "plain{0}\n\nso{0}"),
    ],
)
def test_what_a_template_keeps_of_an_answer_with_reasoning_is_learnt(tmp_path, template, expected):
    if template:
        template = template_of(template)
        template = re.sub(r"<\|im_end\|>|<.end.of.sentence.>", END, template).replace("<|im_start|>", "#")
    row = chat("one", "plain", "two", "<think>\nhmm\n</think>\n\nso")
    (tokens,), _ = prepared(tmp_path, [row], template=template, sequence_length=256)
    assert learnt(tokens) == expected.format(END)
    assert template is None or text_of(tokens) == TOKENIZER.apply_chat_template(
        row["messages"], chat_template=template, tokenize=False
    )


def test_a_chat_is_skipped_if_the_template_hides_where_an_answer_ends(tmp_path, log):
    template = "{% for each in messages %}{{ each.content.split('|')[0] }}{{ eos_token }}{% endfor %}"
    (row,), _ = prepared(tmp_path, [chat("a", "b"), chat("z", "b", "c", "d|e")], template=template)
    assert learnt(row) == f"b{END}" and lines_with(log, "1 refused by the model's chat template")


def test_an_answer_of_no_weight_is_not_learnt_and_an_end_after_blank_lines_is(tmp_path):
    row = chat("one", "wrong", "two", "right\n\n\n\n")
    row["messages"][1]["weight"] = 0
    (tokens,), _ = prepared(tmp_path, [row])
    assert "wrong" in text_of(tokens) and learnt(tokens) == f"right\n\n\n\n{END}"


def test_chats_without_room_are_counted_once_in_a_survey_and_as_a_share_by_a_peer(tmp_path, log):
    reading, task = reading_of(tmp_path, [chat("?" * 200, "a"), *[chat("?", "a")] * 3])
    assert surveying.survey(reading, is_endless=False).skipped == {"without room for an answer": 1}
    own_data(tmp_path, [tmp_path / "rows.jsonl"], sequence_length=task.sequence_length)
    assert lines_with(log, "leaves about 25% of the chats with none")


def test_chats_that_are_too_long_are_cut_or_skipped_and_counted(tmp_path, log):
    rows, _ = prepared(tmp_path, [chat("?", "a" * 200), chat("?" * 200, "a")])
    assert len(rows) == 1 and lines_with(log, "answers of 1 chats short, and leaves 1 chats with none")
    with pytest.raises(ConfigError, match=r"Raise task\.sequence_length"):
        prepared(tmp_path, [chat("?" * 200, "a")])
    with pytest.raises(ConfigError, match=r"holds no text.*1 empty"):
        prepared(tmp_path, [{"text": " "}])


def test_every_token_of_text_is_in_one_sequence(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "_POOL_TOKENS", 50_000)
    texts = [f"document {number} " * number for number in range(1, 500, 2)]
    rows, _ = prepared(tmp_path, [{"text": text} for text in texts])
    expected = np.concatenate([TOKENIZER(text + END).input_ids for text in texts])
    assert np.array_equal(np.sort(rows[rows != PADDING]), np.sort(expected))


@pytest.mark.parametrize(("samples", "expected"), [(8, 8), (256, 20)])
def test_held_out_documents_are_the_same_in_any_order_and_never_dealt(tmp_path, samples, expected):
    chats = [chat(f"question {number}", "answer") for number in range(200)] * 2
    found = []
    for seed in 1, 2:
        random.Random(seed).shuffle(chats)
        dealt, held_out = prepared(tmp_path, chats, evaluation={"samples": samples})
        found.append(set(map(text_of, held_out)))
        assert len(dealt) == 400 - 2 * expected and not found[-1] & set(map(text_of, dealt))
    assert found[0] == found[1] and len(found[0]) == expected


def test_a_survey_of_much_data_counts_all_documents_and_estimates_the_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(surveying, "_SAMPLE", 20_000)
    reading, _ = reading_of(tmp_path, [{"text": f"row {number:05}"} for number in range(20_000)])
    found = surveying.survey(reading, is_endless=False)
    assert (found.documents, found.is_exact) == (20_000, False) and found.example[0].text.startswith(f"row 00000{END}")
    assert found.tokens == pytest.approx(200_000, rel=0.05) and reading.encoder.tokens < 100_000


def test_peers_with_their_own_data_see_different_text(tmp_path):
    seen = [set(map(text_of, own_data(tmp_path, [], seed, sequence_length=16).take(64))) for seed in (1, 2)]
    assert len(seen[0]) > 50 and len(seen[0] & seen[1]) < 8 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "opening", "row", "closing"),
    [
        ("one-line.txt", "", "{} ", ""),
        ("array.json", "[", '{{"text": "{}"}},', "{}]"),
        ("wrapped.json", '{"version": 1, "data": [', '{{"text": "{}"}},', "{}]}"),
        ("a.jsonl", "", '"{}"\n', ""),
        ("a.csv", "text\n", "{}\n", ""),
    ],
)
def test_memory_does_not_grow_with_a_file(tmp_path, name, opening, row, closing):
    (tmp_path / name).write_text(opening + row.format("word " * 2000) * 6000 + closing)
    tracemalloc.start()
    try:
        own_data(tmp_path, [tmp_path / name])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / name).stat().st_size / 4


@pytest.mark.parametrize("where", [0, 1, 3])
def test_a_huge_chat_is_cut_before_it_is_tokenized_and_learns_no_false_end(tmp_path, where, log):
    texts = ["a", "b", "c", "d"]
    texts[where] = "word " * 10**6
    reading, _ = reading_of(tmp_path, [chat(*texts)])
    (piece,) = pieces = list(reading.pieces())
    rows = [row for group in reading.encoder.samples(pieces) for row in group]
    assert len(piece.text) == 4096 and [learnt(row).count(END) for row in rows] == {0: [], 1: [0], 3: [1]}[where]
    assert (reading.encoder.chats_without_room, reading.encoder.cut_chats) == ((0, 1) if where else (1, 0))


@pytest.mark.parametrize("text", ["a", f"a{END}", f"{END}a", f"{END}a{END}\n"])
def test_text_that_a_template_has_written_gets_no_second_first_or_last_token(tmp_path, text):
    tokenizer = load_tokenizer(Task().model)
    tokenizer.bos_token = END
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{END} $A", special_tokens=[(END, 256)])
    encoder = RowEncoder(tokenizer, 16, 257, Findings())
    (row,) = itertools.chain(*encoder.samples(encoder.pieces([(Text(text, is_last=True), None)])))
    assert text_of(row).rstrip() == f"{END}a{END}"
    assert encoder.template.render(chat("a", "b")["messages"]).startswith(f"{END}User:")


def test_a_row_with_a_token_that_the_model_lacks_is_skipped():
    tokenizer = load_tokenizer(Task().model)
    tokenizer.add_tokens(["<picture>"])
    encoder = RowEncoder(tokenizer, 16, 257, findings := Findings())
    documents = [read_row(row, None).document for row in ("a <picture>", chat("<picture>", "a"), "fine")]
    assert [each.text for each in encoder.pieces((each, None) for each in documents)] == ["fine"]
    assert findings.skipped.counts == {"with the token <picture>, for which the model has no embedding": 2}
