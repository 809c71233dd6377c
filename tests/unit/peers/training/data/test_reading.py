"""Files as people have them."""

import bz2
import gzip
import io
import json
import lzma
import math
import random
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from datasets import Dataset, DatasetDict, Image

from support import lines_with
from swarmpulse import ConfigError
from swarmpulse.peers.training.data import formats
from swarmpulse.peers.training.data.chats import Chat
from swarmpulse.peers.training.data.documents import read_documents
from swarmpulse.peers.training.data.files import find_splits
from swarmpulse.peers.training.data.findings import Findings
from swarmpulse.peers.training.data.hub_dataset import HubDataset
from swarmpulse.schemas.task import DataChoice

TEXTS = ['Zo\u00eb said "now", twice;\nthen left.', "007", "NA"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'id{0}text\n0{0}"Zo\u00eb said ""now"", twice;\nthen left."\n1{0}007\n2{0}NA\n'
FILES = {
    "lines.JSONL": LINES.replace("\n{", "\n\n{"),
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"data": ROWS}, indent=2),
    "versioned.json": '{"version": 1, "data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}",
    "wrapped strings.json": json.dumps({"data": TEXTS}),
    "spread.json": "".join(json.dumps(row, indent=2) for row in ROWS),
    "table [1].csv": TABLE.format(","),
    "excel.csv": TABLE.format(";").replace("text", "Text"),
    "twice.csv": TABLE.format(",").replace("text", "text,text,Text"),
    "typed.csv": TABLE.format(", "),
    "titled.csv": "Our texts, all of them\nBy:;the club\n;\n" + TABLE.format(";"),
    "headed.csv": "Chat,\n" + TABLE.format(","),
    "table.tsv": TABLE.format("\t"),
}
EXCHANGE = [{"role": "user", "content": "Why?\n\nSee this."}, {"role": "assistant", "content": "Because."}]


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def read(*paths, field=None, findings=None):
    documents = read_documents(find_splits(paths).train, field, findings or Findings())
    return [each.messages if isinstance(each, Chat) else each.text for each in documents]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    for name, content in (FILES | {"plain.txt": TEXTS[0]}).items():
        (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
    assert {name: read(tmp_path / name) for name in FILES} == dict.fromkeys(FILES, TEXTS)
    assert read(tmp_path / "plain.txt") == TEXTS[:1]


@pytest.mark.parametrize("name", ["lines.JSONL", "array.json", "table.tsv"])
def test_compressed_files(tmp_path, name):
    for suffix, library in {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstandard}.items():
        parts = FILES[name][:20], FILES[name][20:]  # as parallel compressors write
        (tmp_path / f"[1]{name}.{suffix}").write_bytes(b"".join(library.compress(each.encode()) for each in parts))
    (tmp_path / f"{name}.zip").write_bytes(zipped({"-": FILES[name]}))
    (tmp_path / "Archive.zip").write_bytes(zipped({"in/": "", f"in/{name}": FILES[name], "__MACOSX/._a": "\0"}))
    assert read(tmp_path) == TEXTS * 6


def test_a_folder_that_datasets_has_saved_opens_with_its_splits_and_no_picture_is_decoded(tmp_path):
    pictured = Dataset.from_list([{"text": "a", "image": {"bytes": b"x", "path": None}}]).cast_column("image", Image())
    DatasetDict(train=Dataset.from_list(ROWS), test=pictured).save_to_disk(tmp_path / "saved")
    pictured.to_parquet(tmp_path / "pictured.parquet")
    assert read(tmp_path / "saved") == TEXTS
    assert read(tmp_path / "saved/test", tmp_path / "pictured.parquet", findings=(findings := Findings())) == []
    assert findings.skipped.counts == {"with a picture, sound or video": 2}


def test_parquet_holds_text_and_chats(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    pq.write_table(pa.Table.from_pylist([{"messages": EXCHANGE}]), tmp_path / "b.parquet")
    assert read(tmp_path / "*.parquet") == [*TEXTS, EXCHANGE]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": EXCHANGE},
        {"Messages": json.dumps(EXCHANGE)},
        EXCHANGE,
        {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in EXCHANGE]},
        {"conversations": [{"from": "human", "value": "Why?\n\nSee this."}, {"from": "gpt", "value": "Because."}]},
        {"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]},
        {"prompt": "Why?\n\nSee this.", "completion": "Because."},
        {"question": "Why?\n\nSee this.", "answer": "Because."},
        {"input": "Why?\n\nSee this.", "output": "Because."},
        {"instruction": "Why?", "input": "See this.", "output": "Because."},
        {"Messages": repr(EXCHANGE)},
        {"instruction": "Why?", "question": "See this.", "answer": "Because."},
        {"question": "Why?", "context": ["See this."], "answer": ["Because.", "That is why."], "chat": "an ID"},
        {"instruction": "Why?", "context": "See this.", "response": "Because."},
        {"instruction": "Why?", "prompt": "See this.", "response": "Because."},
        {"instruction": "Why?", "user": "See this.", "assistant": "Because."},
        {"instruction": "Why?", "input": "See this.", "prompt": "Q: Why? A: Because.", "output": "Because.", "user": 7},
        {"messages": EXCHANGE[:1], "response": "Because."},
        {"messages": [each | {"role": f" {each['role'].title()} "} for each in EXCHANGE]},
    ],
)
def test_the_spellings_of_a_chat(tmp_path, row):
    (tmp_path / "two.jsonl").write_text((json.dumps(row) + "\n") * 2)
    (tmp_path / "one.json").write_text(json.dumps(row, indent=2))
    assert read(tmp_path) == [EXCHANGE] * 3


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"question": "How many?", "answer": 0}, ["How many?", "0"]),
        ({"question": "Is it?", "input": math.nan, "answer": False}, ["Is it?", "false"]),
        ({"question": "Who?", "context": ["One.", "Two."], "answer": "Me"}, ["Who?\n\nOne.\n\nTwo.", "Me"]),
        ({"system_prompt": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"}, list("sabcd")),
        ({"system": "s", "messages": [{"role": "system", "content": "s"}, *EXCHANGE[1:]]}, ["s", "Because."]),
        (
            {"history": "h", "prompt": "p", "question": "q", "query": "a", "output": ["a", "b"]},
            ["h\n\np\n\nq", '["a", "b"]'],
        ),
        ({"prompt": "Q: Why? A:", "question": "Why?", "answer": "So."}, ["Q: Why? A:", "So."]),
        ({"instruction": "Define the word", "question": "word", "answer": "a"}, ["Define the word\n\nword", "a"]),
        ({"history": ["a", "b"], "prompt": "c", "output": "d"}, list("abcd")),
        ({"history": [{"user": "a", "assistant": "b"}], "prompt": "c", "output": "d"}, list("abcd")),
    ],
)
def test_no_part_of_an_exchange_is_lost(tmp_path, row, said):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert [[each["content"] for each in chat] for chat in read(tmp_path)] == [said]


def test_messages_and_chats_may_stand_under_data(tmp_path):
    (tmp_path / "messages.json").write_text(json.dumps({"data": EXCHANGE}))
    (tmp_path / "chats.json").write_text(json.dumps({"data": [EXCHANGE] * 2}, indent=2))
    assert read(tmp_path) == [EXCHANGE] * 3


def test_the_text_field_decides_in_any_case(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(each | {"data": [{}]}) + "\n" for each in EXCHANGE))
    assert read(tmp_path, field="Content") == [each["content"] for each in EXCHANGE]


def test_a_sheet_of_messages_with_blank_rows_and_old_line_ends(tmp_path):
    lines = ["chat_id;session_id;role;content", ";1;user;a, b, c, d, e, f", ";1;bot;g", ";;;", ";2;bot;" + "h," * 30]
    (tmp_path / "a.csv").write_text("\r".join(lines))
    assert list(map(len, read(tmp_path))) == [2, 1]


def test_no_row_is_lost_uncounted(tmp_path):
    def read_lines(rows):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read(tmp_path, findings=(findings := Findings())), findings.skipped.counts

    messages = [each | {"chat_id": number} for number in range(6000) for each in EXCHANGE]
    assert read_lines([*messages[:1], 5, *messages[1:]]) == ([EXCHANGE] * 6000, {"not a message": 1})
    unanswered = [{"prompt": "?", "output": math.nan}] * 10_001
    assert read_lines([*unanswered, EXCHANGE]) == ([EXCHANGE], {"without an answer": 10_001})
    found = read_lines([EXCHANGE * 1000, EXCHANGE, EXCHANGE * 5001])
    assert found == ([EXCHANGE * 1000, EXCHANGE], {"with over 10,000 messages": 1})


def test_folders_and_globs_find_each_data_file_once(tmp_path, log):
    folder = tmp_path / "club [2026]"
    for name in "a.txt", "deep/b.md", "README.md", ".hidden/c.txt", "photo.jpg":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    assert read(folder, folder / "**/*.txt", folder / "**/*.md") == ["a.txt", "deep/b.md"]
    assert read(folder / "README.md") == ["README.md"]
    assert lines_with(log, "left out for their suffix, such as photo.jpg")
    with pytest.raises(ConfigError, match=r"\*\.csv is not a file, and matches none"):
        read(folder / "*.csv")


def test_skipped_rows_are_counted_by_their_reason(tmp_path):
    rows = [
        '{"text": "a"}',
        '{"text": ',
        '{"text": " "}',
        '{"text": null}',
        '{"text": 5}',
        '{"prompt": "?", "output": ""}',
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    assert read(tmp_path, findings=(findings := Findings())) == ["a"]
    assert findings.skipped.counts == {"not JSON": 1, "empty": 2, "of no known kind": 1, "without an answer": 1}
    assert f"1 not JSON (first in {tmp_path}/a.jsonl, row 2)" in str(findings.skipped)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.txt", b"fine\ncaf\xe9 au lait", r"not UTF-8 text, near b'fine.ncaf"),
        ("a.csv", b"text\ncaf\xe9 au lait", "not UTF-8 text"),
        ("a.txt", "text".encode("utf-16-le"), "NUL bytes"),
        ("a.jsonl", b'{"body": "a"}', r"It has: \['body'\].*text_field"),
        ("a.jsonl", b"prose", "they are not JSON"),
        ("a.json", b'[{"text": "a"}, {"te', "Cannot read .*a.json"),
        ("a.jsonl", b'{"text": "a"},\n{"text": "b"},\n{"text": "c"}\n', "with no comma after it"),
        ("a.jsonl", b'{"text": "a"},\n' * 9_000 + b'{"text": "b"}', "with no comma after it"),
        ("a.json", b'// ours\n[\n{"text": "a"},\n{"text": "b"}\n]', "beginning with '// ours'"),
        ("a.json", b'{"v": 1,, "data": [\n{"text": "a"},\n{"text": "b"}\n]}', "most of its lines are not JSON"),
        ("a.csv", b"id,body\n1,a", r"It has: \['id', 'body'\]"),
        ("a.csv", b"id,body\n1,a\n2,text\n3,b", r"It has: \['id', 'body'\]"),
        ("a.csv", b"body\na\ntext\nb", r"It has: \['body'\]"),
        ("a.csv", b'id,body\n1,"a\n\ntext\nb"\n2,c', r"It has: \['id', 'body'\]"),
        ("a.csv", b"id,text\n1,one, two", "more cells than 'id,text'"),
        ("a.csv", b"id,text\n1,one\n2,one, two", "line 3 has more cells"),
        ("a.csv", b"id,text\n" + b"1,one\n" * 300 + b"2,one, two", "line 302 has more cells"),
        ("a.tsv", b'id\ttext\n1\t"Ahoy, we say\n2\ttwo\n3\ta "b"', "line 2 begins with a quote mark"),
        ("a.csv", b'id,text\n1,"one\nmore"\n2,"Port" is left', "line 4 begins with a quote mark"),
        ("a.csv", b'id,messages\n1,"[{broken"', "of no known kind"),
        ("a.csv", b"chat_id,role,content\n1,user,a\n2,user,b\n1,assistant,c", "rows of chat 1 are apart"),
        ("a.csv", b"role,content\n" + b"user,a\n" * 10_001, "Tell chats apart with a column chat_id"),
        ("a.csv", b"prompt,output\n[{'role': 'user'} {'role': 'user'}],a", "messages that are not JSON"),
        ("a.jsonl", b'{"history": ["a"], "prompt": "b", "output": "c"}', "with a history of no known kind"),
        ("a.json", b'[{"text": "a", "id": NaN}]', "NaN, which is not JSON. Write null"),
        ("a.jsonl", b'{"data": ["a", "b"]}\n' * 2, r"It has: \['data'\]"),
        ("a.jsonl.zst", zstandard.compress(LINES.encode())[:-9], "Cannot read .*a.jsonl.zst"),
        ("a.zip", zipped({"a.txt": "a", "b.txt": "b"}), "holds 2 files"),
        ("a.csv", b"Exported today\nby the club\nid,body\n1,a", "'Exported today', which must be the header"),
        ("a.parquet", b"PAR1", "Cannot read .*a.parquet"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:40], "Cannot read .*a.jsonl.gz"),
        ("a.json", b'[{"text": "' + b"x" * 2**21 + b'"}]', "a row is longer than the limit"),
        ("a.jsonl", b'{"text": "a"}\n' + b"x" * 999, "longer than the limit"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_unusable_file_is_explained(tmp_path, monkeypatch, name, content, problem):
    monkeypatch.setattr(formats, "LONGEST_ROW", 512)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=problem):
        read(tmp_path / name)


def test_a_stream_that_breaks_carries_on_with_recent_rows():
    class Dataset:
        def shuffle(self, seed, buffer_size):
            yield {"text": "before the outage"}
            raise ConnectionError("the network is down")

    dataset = object.__new__(HubDataset)
    dataset._dataset, dataset._choice = Dataset(), DataChoice(source="dataset", name="org/rows")
    stream = dataset.sample_for_ever(random.Random(0))
    assert {next(stream).text for _ in range(50)} == {"before the outage"}
