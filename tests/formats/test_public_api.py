"""Every line of public_api.txt is a promise. Add lines to it, and never take one away.

To list the current API: python tests/formats/test_public_api.py
"""

import dataclasses
import inspect
from pathlib import Path

import swarmpulse
from swarmpulse.peers.cli.main import _COMMANDS, build_parser
from swarmpulse.peers.dashboard.app import _app
from swarmpulse.peers.dashboard.queries import EventQuery, HistoryQuery, OnePeerQuery, PeerQuery
from swarmpulse.schemas.history import Point
from swarmpulse.swarm.control.orders import EXIT_CODES
from swarmpulse.swarm.metrics.meter import Meter


def signature(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            position = f" at {place}" * (each.kind == each.POSITIONAL_OR_KEYWORD)
            default = "" if each.default is each.empty else "=..." if callable(each.default) else f"={each.default!r}"
            yield f"{name}({each.name}{default}){position}"


def members(name, kind):
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    fields += getattr(kind, "model_fields", [])
    yield from (f"{name}.{field}" for field in fields)
    if not (fields or name in ("Peer", "Coordinator") or issubclass(kind, Exception)):
        yield from signature(name, kind.__init__)
    for owner in (each for each in kind.__mro__ if each.__module__.startswith("swarmpulse") and each is not Meter):
        yield from (f"{name}.{each}" for each in vars(owner).get("__annotations__", ()) if not each.startswith("_"))
        for member, value in vars(owner).items():
            if not hasattr(Meter, member) and not member.startswith(
                ("_", "on_", "teardown", "model_")
            ):  # the frameworks own their hooks
                yield from signature(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]


def current_api():
    for name in swarmpulse.__all__:
        thing = getattr(swarmpulse, name)
        yield from [name, *members(name, thing)] if inspect.isclass(thing) else signature(name, thing)
    for command in _COMMANDS:
        parser = build_parser(command)._subparsers._group_actions[0].choices[command]
        yield from (f"swarmpulse {command} {flag}" for flag in parser._option_string_actions if flag != "-h")
    yield from (f"GET {route.path or '/'}" for route in _app([], None).routes)
    for route, query in (
        ("status", PeerQuery),
        ("history", HistoryQuery),
        ("events", EventQuery),
        ("peer", OnePeerQuery),
    ):
        yield from (f"GET /api/{route}?{name}" for name in query.model_fields)
    yield from (f"history column {name}" for name in Point._fields)
    yield from (f"exit {code} when {ending}" for ending, code in EXIT_CODES.items())


def test_the_public_api_is_what_was_promised():
    promised, current = set(Path(__file__).with_name("public_api.txt").read_text().splitlines()), set(current_api())
    assert not promised - current, "a promise is broken"
    assert not current - promised, "add these to public_api.txt"


if __name__ == "__main__":
    print(*sorted(set(current_api())), sep="\n")
