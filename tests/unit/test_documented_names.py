"""Every name that the docs and the examples show exists, so a program that follows them keeps working."""

import dataclasses
import inspect
import re

import pytest

import swarmpulse
from support import ROOT
from swarmpulse.peers.cli.main import _COMMANDS, build_parser
from swarmpulse.peers.dashboard.app import _app

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples").rglob("*.*")]
TEXT = "\n".join(page.read_text() for page in PAGES if page.is_file() and page.suffix != ".pyc")
OBJECTS = {"swarmpulse": swarmpulse, "peer": swarmpulse.Peer, "coordinator": swarmpulse.Coordinator}
FILE_ENDINGS = {"ckpt", "json", "log", "service", "running", "paused", "py", "git"}


def flags_of(command):
    return set(build_parser(command)._subparsers._group_actions[0].choices[command]._option_string_actions)


def has(thing, name):
    return hasattr(thing, name) or name in getattr(thing, "__annotations__", ())


def shown(pattern):
    found = set(re.findall(pattern, TEXT))
    assert found
    return sorted(found)


def test_attributes():
    named = shown(r"(?<![\w./-])(swarmpulse|peer|coordinator)\.([A-Za-z_]\w*)")
    assert [each for each in named if each[1] not in FILE_ENDINGS and not has(OBJECTS[each[0]], each[1])] == []


@pytest.mark.parametrize("function", [swarmpulse.join, swarmpulse.coordinate])
def test_keywords(function):
    keywords = set()
    for call in shown(rf"(?<![\w\"])(?:swarmpulse\.)?({function.__name__}\((?:[^()]|\([^()]*\))*\))"):
        keywords.update(re.findall(r"[(,]\s*(\w+)=", re.sub(r"(?<=.)\([^()]*\)(?=.)", "", call)))
    assert keywords and keywords <= inspect.signature(function).parameters.keys()


def test_commands_and_their_flags():
    for command, rest in shown(r"(?m)(?:^|`|/|\$ )swarmpulse ([a-z]+)\b([^`\n|#]*)"):
        if command in _COMMANDS or "--" in rest:
            assert set(re.findall(r"(?<!\S)--\w+", rest)) <= flags_of(command), command
    ours = {"--version"}.union(*map(flags_of, _COMMANDS))
    assert set(shown(r"`(--\w+)[ `]")) - ours <= {"--method", "--set"}  # those of the fault campaigns


def test_status_keys():
    section = (ROOT / "docs/reference.md").read_text().split("## Status")[1].split("\n## ")[0]
    of_run, of_peer = (
        {name for row in re.findall(r"(?m)^\| (`[^|]*)", table) for name in re.findall(r"`(\w+)`", row)}
        for table in section.split("| Of each peer")
    )
    assert of_run and of_run <= swarmpulse.RunStatus.model_fields.keys()
    assert of_peer and of_peer <= {each.name for each in dataclasses.fields(swarmpulse.PeerStatus)}


def test_routes():
    assert set(shown(r"`(?:GET )?(/(?:api/\w+|metrics|healthz))")) <= {route.path for route in _app([], None).routes}


def test_the_docs_show_every_public_name():
    assert [name for name in swarmpulse.__all__ if not re.search(rf"\b{name}\b", TEXT)] == []
