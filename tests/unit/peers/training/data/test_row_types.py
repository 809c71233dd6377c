"""A column that changes a row's meaning is used, or the row is skipped with that cause."""

import random

import pytest

from support.data import chat, write_rows
from swarmpulse import ConfigError
from swarmpulse.peers.training.data.documents import read_documents
from swarmpulse.peers.training.data.file_report import describe_files
from swarmpulse.peers.training.data.files import Splits
from swarmpulse.peers.training.data.findings import Findings, Skip
from swarmpulse.peers.training.data.rows import read_row

ASKED = {"prompt": "Q"}
TURNS = chat("Q", "A")["messages"]
LONG = chat("P", "O", "Q", "A")["messages"]
WORSE = [{"role": "assistant", "content": "B"}]


def said(document):
    """The messages, with those that are learnt in brackets."""
    if not hasattr(document, "messages"):
        return document.text
    return " ".join(
        f"<{each['content']}>" if place in document.answers else each["content"]
        for place, each in enumerate(document.messages)
    )


@pytest.mark.parametrize(
    ("row", "row_type", "expected"),
    [
        (ASKED | {"output": [4, 15.5]}, "prompt-completion", "Q <[4, 15.5]>"),
        (ASKED | {"output": ["oar", "b\u00f8je"]}, "prompt-completion", 'Q <["oar", "b\u00f8je"]>'),
        (
            ASKED | {"output": [{"type": "boat", "text": "Tern"}]},
            "prompt-completion",
            'Q <[{"type": "boat", "text": "Tern"}]>',
        ),
        (ASKED | {"output": {"knots": None}}, "prompt-completion", 'Q <{"knots": null}>'),
        (ASKED | {"output": []}, "prompt-completion", "Q <[]>"),
        (ASKED | {"answer": True}, "prompt-completion", "Q <true>"),
        (ASKED | {"input": {"a": 1}, "output": "A"}, "prompt-completion", 'Q\n\n{"a": 1} <A>'),
        (ASKED | {"output": "A", "text": "### Q\n### A"}, "prompt-completion", "Q <A>"),
        (ASKED | {"output": "A", "text": "A passage"}, "prompt-completion", "Q\n\nA passage <A>"),
        (ASKED | {"answer": "B", "choices": ["x", "y"]}, "prompt-completion", "Q\n\nA. x\nB. y <B>"),
        (ASKED | {"output": "A", "label": "knots"}, "prompt-completion", "Q <A>"),
        ({"text": "Q", "response": "A"}, "prompt-completion", "Q <A>"),
        ({"prompt": LONG[:3], "completion": LONG[3:]}, "prompt-completion", "P O Q <A>"),
        ({"messages": TURNS, "text": "anything", "image": None}, "chat", "Q <A>"),
        ({"messages": [*LONG[:1], LONG[1] | {"train": False}, *LONG[2:], LONG[0]]}, "chat", "P O Q <A>"),
        (ASKED | {"completion": "A", "label": True}, "rated answer", "Q <A>"),
        ({"messages": TURNS, "kto_tag": "TRUE"}, "rated answer", "Q <A>"),
        (ASKED | {"chosen": "A", "rejected": "B"}, "preference pair", "Q <A>"),
        (ASKED | {"chosen": LONG, "rejected": LONG[:3] + WORSE}, "preference pair", "P O Q <A>"),
        ({"prompt": LONG[:3], "chosen": LONG[3:], "rejected": WORSE}, "preference pair", "P O Q <A>"),
        ({"conversations": TURNS[:1], "chosen": TURNS[1], "rejected": WORSE[0]}, "preference pair", "Q <A>"),
        (ASKED | {"chosen": "A", "rejected": "B", "label": 0}, "preference pair", "Q <A>"),
        (ASKED | {"text": "T", "image_url": "u"}, "text", "T"),
        ({"text": "[INST] Q [/INST] A </s>", "output": "A"}, "text", "[INST] Q [/INST] A </s>"),
        ({"text": "It is A", "output": "A"}, "prompt-completion", "It is A <A>"),
        ({"prompt": "Q\nnow", "text": "Do: Q now. So", "output": "A"}, "prompt-completion", "Q\nnow <A>"),
        ({"prompt": "P", "text": "Reworded.\nReply: A", "output": "A"}, "prompt-completion", "P <A>"),
        (ASKED | {"output": "no", "label": "no"}, "prompt-completion", "Q <no>"),
        (ASKED | {"output": "5", "options": "[]", "images": "[]", "tools": "null"}, "prompt-completion", "Q <5>"),
        (ASKED | {"context": "C", "answers": {"text": ["A"], "answer_start": [0]}}, "prompt-completion", "Q\n\nC <A>"),
        ({"messages": [*LONG[:1], LONG[1] | {"label": False}, *LONG[2:]]}, "chat", "P O Q <A>"),
    ],
)
def test_what_a_row_is_taken_for(row, row_type, expected):
    found = read_row(row, None)
    assert (found.type, said(found.document)) == (row_type, expected)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        *((ASKED | {"completion": "A", "Label": each}, 'bad by "label"') for each in (False, 0, "False", "0", " bad")),
        ({"messages": TURNS, "is_correct": False}, 'bad by "is_correct"'),
        (ASKED | {"completion": "A", "label": 0.4}, "neither true nor false"),
        ({"messages": TURNS, "images": ["a.png"]}, "picture"),
        ({"text": "a caption", "audio": "a.wav"}, "sound"),
        (chat([{"type": "image_url", "image_url": {"url": "a"}}, {"type": "text", "text": "Q"}], "A"), "picture"),
        ({"messages": [TURNS[0] | {"images": ["a"]}, TURNS[1]]}, "picture"),
        (chat("Q", [{"type": "tool_use", "name": "a"}]), "tool_use"),
        ({"messages": [TURNS[0], TURNS[1] | {"tool_calls": [{"name": "a", "arguments": "{"}]}]}, "object of arguments"),
        ({"messages": TURNS, "tools": "none"}, "tools that are not JSON"),
        ({"text": "T", "label": 0}, "classifier"),
        ({"text": "T", "target": "spam"}, "classifier"),
        ({"text": "T", "parent_id": 7}, "parent_id"),
        (ASKED | {"answer": 1, "options": ["1", "4"]}, "one of its choices"),
        (chat("Q", []), "without an answer"),
        (ASKED | {"output": "A", "image_path": "a.png"}, "picture"),
        (ASKED | {"output": "", "text": "Q"}, "without an answer"),
        ({"chosen": "Q A", "rejected": "Q B"}, "without a prompt"),
    ],
)
def test_why_a_row_is_skipped_unless_its_text_field_is_named(row, cause):
    with pytest.raises(Skip, match=cause):
        read_row(row, None)
    assert said(read_row(row | {"text": "T"}, "text").document) == "T"


@pytest.mark.parametrize(("reasoning", "answer"), [("on", "A"), (True, "A"), ("again", "<think>once</think>A")])
def test_a_switch_or_a_copy_is_no_reasoning(reasoning, answer):
    assert "reasoning" not in read_row(ASKED | {"output": answer, "reasoning": reasoning}, None).document.messages[1]


def test_a_job_is_no_role_and_an_empty_column_of_parents_makes_no_tree(tmp_path):
    jobs = write_rows(tmp_path / "a.jsonl", [{"role": "bosun", "text": "T"}])
    turns = write_rows(tmp_path / "b.jsonl", [each | {"parent_id": None} for each in TURNS])
    assert list(map(said, read_documents([jobs, turns], None, Findings()))) == ["T", "Q <A>"]


def test_a_classifiers_file_is_refused_with_both_ways_out(tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [{"text": "T", "label": 1}] * 2)
    with pytest.raises(ConfigError, match=r'classifier.*"prompt" and "completion".*text_field = "text"'):
        list(read_documents([file], None, Findings()))


def message(name, parent, role, rank=None, **more):
    return {"message_id": name, "parent_id": parent, "role": role, "text": name, "rank": rank} | more


def test_a_tree_becomes_one_chat_along_its_best_replies_in_whichever_order_they_stand(tmp_path):
    replies = [
        [message("worse", "root", "assistant", 1), message("on", "worse", "prompter")],
        [message("deleted", "root", "assistant", 0, deleted=True)],
        [message("unranked", "root", "assistant")],
        [
            message("best", "root", "assistant", 0),
            message("more", "best", "prompter"),
            message("end", "more", "assistant"),
        ],
    ]
    for seed in range(5):
        random.Random(seed).shuffle(replies)
        rows = [message("root", None, "prompter"), *(row for branch in replies for row in branch)]
        rows += [message("q", None, "prompter"), message("a", "q", "assistant")]
        found = read_documents([write_rows(tmp_path / "a.jsonl", rows)], None, findings := Findings())
        assert list(map(said, found)) == ["root <best> more <end>", "q <a>"]
        assert findings.skipped.counts.total() == 4 and "parent_id" in str(findings.skipped)
    with pytest.raises(ConfigError, match="row 1, parent_id is q, which is not"):
        list(read_documents([write_rows(tmp_path / "a.jsonl", rows[::-1])], None, Findings()))


def test_a_tree_in_a_spreadsheet(tmp_path):
    rows = ["Message ID,Parent ID,Role,Text,Rank", "1,,user,q,", "2,1.0,assistant,worse,NaN", "3,1.0,assistant,best,0"]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    assert list(map(said, read_documents([tmp_path / "a.csv"], None, Findings()))) == ["q <best>"]


def test_the_report_names_each_files_type_and_the_columns_that_it_does_not_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {
        "a": [{"messages": TURNS}] * 2,
        "b": [{"messages": TURNS}],
        "c": [ASKED | {"answer": ["A", "An"], "score": 2, "\x1b[2J": 1}],
        "valid": [{"text": "T"}],
    }
    files = [write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in contents.items()]
    list(read_documents(files, None, findings := Findings()))
    one, other, *rest = describe_files(findings, Splits(files[:3], files[3:], [tmp_path / "test.jsonl"]))
    assert one == "a.jsonl, b.jsonl: chat (3)"
    assert other.startswith("c.jsonl: prompt-completion (1). Not used: the columns") and other.endswith("score")
    assert rest == ["valid.jsonl: text (1), held out", "test.jsonl: left alone, by the name of the split"]
    assert "\x1b" not in other and "only the first is learnt" in str(findings.dropped)
