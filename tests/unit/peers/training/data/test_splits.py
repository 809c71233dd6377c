"""What is trained on, what is held out, and that nothing is both."""

import random
import re
from collections import Counter

import pytest

from support import lines_with
from support.data import END, chat, learnt, prepared, reading_of, template_of, text_of
from swarmpulse import ConfigError
from swarmpulse.peers.training.data.files import find_splits
from swarmpulse.peers.training.data.survey import survey


def splits_in(folder, names, *patterns, validation=()):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    found = find_splits([folder / each for each in patterns or [""]], [folder / each for each in validation])
    return tuple(" ".join(str(file.relative_to(folder)) for file in files) for files in found)


@pytest.mark.parametrize(
    "expected",
    [
        ("train.jsonl", "valid.jsonl", "test.jsonl"),
        (
            "data/train-00000-of-00001.parquet",
            "data/validation-00000-of-00001.parquet",
            "data/test-00000-of-00001.parquet",
        ),
        ("Train/test.csv", "dev/a.csv", "eval_2/train.csv"),
        ("contest.jsonl latest.jsonl", "chats_val.jsonl.gz", "chats.test.json"),
        ("training_data/train.jsonl", "training_data/val.jsonl", "training_data/test.jsonl"),
        ("train/a.txt train/blood-test.txt", "", "test/a.txt"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("blood-test.txt dev-notes.md tides.txt", "", ""),
        ("test-1.jsonl test-2.jsonl", "", ""),
    ],
)
def test_a_folder_is_split_by_its_names(tmp_path, expected):
    assert splits_in(tmp_path / "test [1]", " ".join(expected)) == expected


def test_globs_are_split_too_and_what_is_named_outright_is_not(tmp_path):
    names = "train.csv valid.csv test.csv"
    assert splits_in(tmp_path, names, "*.csv") == ("train.csv", "valid.csv", "test.csv")
    assert splits_in(tmp_path, names, "", "valid.csv") == ("train.csv valid.csv", "", "test.csv")
    assert splits_in(tmp_path, names, validation=["test.csv"]) == ("train.csv", "test.csv", "valid.csv")
    with pytest.raises(ConfigError, match="Leave some to train on"):
        splits_in(tmp_path, names, validation=["*.csv"])
    with pytest.raises(ConfigError, match="none to train on"):
        splits_in(tmp_path, names, "[vt][ae]*")


def test_the_organisers_validation_rows_are_all_that_is_held_out_and_their_copies_are_not_trained_on(tmp_path, log):
    rows = [chat(f"q{number}", "a") for number in range(40)]
    held = [chat("other", "b"), rows[0], chat("q1", "a", "and?", "c")]
    dealt, held_out = prepared(tmp_path, rows, validation=held, evaluation={})
    assert (len(dealt), len(held_out)) == (38, 3) and lines_with(log, "2 that are in the validation data too")
    found = survey(reading_of(tmp_path, rows, validation=held, evaluation={"samples": 2})[0], is_endless=False)
    assert (found.documents, found.held_out_documents, found.held_out_sequences) == (41, 3, 2)
    assert "q2" in found.example[0].text
    with pytest.raises(ConfigError, match=r"validation data holds no text.*1 empty"):
        prepared(tmp_path, rows, validation=[{"text": ""}], evaluation={})


def test_a_greeting_in_common_with_the_validation_data_is_no_copy_and_going_on_from_it_is(tmp_path):
    rows = [chat("hi", "hello", "q", "a"), chat("hi", "hello", "other", "b", "then", "c")]
    (dealt,), _ = prepared(tmp_path, rows, validation=[chat("hi", "hello", "other", "b")], evaluation={})
    assert learnt(dealt) == f"hello{END}a{END}"


def answers_in(rows):
    return Counter(answer for row in rows for answer in learnt(row).split(END) if answer)


@pytest.mark.parametrize("spelling", ["messages", "last answer"])
@pytest.mark.parametrize("seed", range(4))
def test_chats_that_grow_and_branch_stay_on_one_side_and_each_answer_is_learnt_once(tmp_path, seed, spelling):
    rng = random.Random(seed)
    greeting = ["hi", "hello"] * (seed % 2)
    rows = []
    for number in range(40):
        paths = [greeting]
        for turn in range(rng.randint(1, 5)):
            paths.append([*rng.choice(paths[1:] or paths), f"q{number}", f"a{number}.{turn}"])
        rows += [chat(*path) for path in paths if path]
    expected = {row["messages"][-1]["content"] for row in rows} - {"hello"}
    if spelling == "last answer":
        rows = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
    sides = []
    for _ in range(2):
        rng.shuffle(rows)
        dealt, held_out = prepared(tmp_path, rows, evaluation={}, sequence_length=256)
        counts = answers_in([*dealt, *held_out])
        assert counts.pop("hello", 0) >= 40 * bool(greeting) or spelling == "last answer"
        assert counts == dict.fromkeys(expected, 1)
        trained, held = (
            {each for row in side for each in re.findall(r"q\d+", text_of(row))} for side in (dealt, held_out)
        )
        assert 3 <= len(held) <= 4 and not trained & held
        sides.append(held)
    assert sides[0] == sides[1]


def test_a_growing_chat_keeps_the_reasoning_that_a_template_takes_only_in_the_last_answer(tmp_path):
    short, long = chat("q", "a"), chat("q", "a", "r", "b")
    short["messages"][1]["reasoning_content"], long["messages"][3]["reasoning_content"] = "one", "two"
    template = template_of("qwen3").replace("<|im_end|>", END)
    dealt, _ = prepared(tmp_path, [long, short], template=template)
    assert answers_in(dealt) == {"<think>\none\n</think>\n\na": 1, "<think>\ntwo\n</think>\n\nb": 1}


def test_an_answer_is_not_left_to_a_longer_chat_that_the_template_refuses(tmp_path):
    longer = chat("q", "a", "r", "", "s", "b")
    longer["messages"][3]["tool_calls"] = [{"name": "tide"}]
    assert answers_in(prepared(tmp_path, [chat("q", "a"), longer])[0]) == {"a": 1}


def test_a_survey_counts_what_the_coordinator_holds_out_and_shows_a_row_that_it_deals(tmp_path):
    rows = [chat("?" * 200, "no room"), *(chat(f"q{number}", "a") for number in range(50))]
    for start in range(0, 50, 5):
        some = [rows[0], *rows[1 + start :]]
        dealt, held_out = prepared(tmp_path, some, evaluation={})
        found = survey(reading_of(tmp_path, some, evaluation={})[0], is_endless=False)
        assert (found.documents, found.held_out_documents) == (len(dealt) + len(held_out), len(held_out))
        assert "".join(each.text for each in found.example) in map(text_of, dealt)
