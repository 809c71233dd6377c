"""The organiser's commands. Each takes the flags that were given, and returns the exit code."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from loguru import logger
from pydantic import Field
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from swarmpulse.peers.cli.flags import as_flag
from swarmpulse.peers.coordinator.books import Books, BooksOptions
from swarmpulse.peers.coordinator.options import ExtendOptions, InviteOptions, StepOption
from swarmpulse.peers.coordinator.steering import delivering, steer
from swarmpulse.swarm.addresses import join_line
from swarmpulse.swarm.core.durations import format_duration
from swarmpulse.swarm.errors import ConfigError
from swarmpulse.swarm.options import Seconds

_SPARE_ADDRESSES = 3


class DecisionOptions(BooksOptions):
    reason: str | None = Field(None, description="what peers are told, and what is kept on record")
    ack_timeout: Seconds = Field(30.0, description="how long to wait for peers to acknowledge (default: 30s)")

    def wording(self) -> dict[str, Any]:
        return {"reason": self.reason} if self.reason else {}


class StopOptions(StepOption, DecisionOptions):
    now: bool = Field(False, description="do not wait for peers that average weights to reach an agreed step")


class ExtensionOptions(ExtendOptions, DecisionOptions):
    pass


class ListOptions(BooksOptions):
    subject: str
    undo: bool = Field(False, description="take it back")
    reason: str | None = Field(None, description="what is kept on record")


class InvitationOptions(InviteOptions, BooksOptions):
    observer: bool = Field(False, description="it lets its holder watch the run, but not take part")


def stop(flags: dict[str, Any]) -> int:
    options = StopOptions.parse(flags, as_flag)
    return _decide(options, partial(Books.stop, now=options.now, at_step=options.at_step))


def extend(flags: dict[str, Any]) -> int:
    options = ExtensionOptions.parse(flags, as_flag)
    targets = options.model_dump(include=set(ExtendOptions.model_fields), exclude_none=True)
    targets |= {name: f"{targets[name]}s" for name in ("more_time", "time_limit") if name in targets}
    _decide(options, partial(Books.extend, **targets))
    with options.open() as books:
        if not books.folder.in_use():
            logger.info(
                "No coordinator is up. Start it again with: swarmpulse coordinator --state_dir {}", books.folder.path
            )
    return 0


def _plain_decision(order: Callable[..., None], flags: dict[str, Any]) -> int:
    return _decide(DecisionOptions.parse(flags, as_flag), order)


def _decide(options: DecisionOptions, order: Callable[..., None]) -> int:
    with options.open() as books, steer(books, partial(order, books, **options.wording()), options.ack_timeout) as call:
        decision = call.decision
        print(f"Decision {decision.number}: {decision.deed} ({decision.reason}). {call}.", flush=True)
    return 0


def _change_list(order: Callable[..., object], flags: dict[str, Any]) -> int:
    options = ListOptions.parse(flags, as_flag)
    with options.open() as books:
        before = books.database.orders().spec
        order(books, options.subject, options.reason, undo=options.undo)  # first: it needs no news, and may be a typo
        spec = books.database.orders().spec
        assert before is not None and spec is not None
        with delivering(books, lambda: None, ack_timeout=0):
            print("That is so already." if spec == before else f"Revision {spec.revision}: {spec.change}.", flush=True)
    return 0


def invite(flags: dict[str, Any]) -> int:
    options = InvitationOptions.parse(flags, as_flag)
    with options.open() as books:
        memory = books.folder.memory
        if memory.join_line is None:
            raise ConfigError("The coordinator has no address yet. Start it once, then invite.")
        addresses, extras = memory.join_line.split()[3:4], memory.join_line.split()[4:]
        if not books.folder.in_use():  # the line should work now too
            addresses += list(dict.fromkeys([*memory.initial_peers, *memory.neighbours]))[:_SPARE_ADDRESSES]
        secret = books.invite(options.name, expires=options.expires, observer=options.observer)
    line = join_line(list(dict.fromkeys(addresses)), *extras, "--invitation", secret)
    print(line.replace("swarmpulse peer", "swarmpulse status", 1) if options.observer else line)
    return 0


def invitations(flags: dict[str, Any]) -> int:
    with BooksOptions.parse(flags, as_flag).open() as books:
        spec, grants = books.database.orders().spec, books.database.invitations()
        ledger = books.database.ledger()
    assert spec is not None
    used = [each.grant.id for account in ledger if (each := account.latest.report.admission)]
    table = Table("name", "id", "role", "state", "peers", box=box.SIMPLE_HEAD, pad_edge=False)
    for grant in grants:
        left = None if grant.expires_at is None else grant.expires_at - time.time()
        state = "valid" if left is None else "expired" if left <= 0 else f"expires in {format_duration(left)}"
        role = "observer" if grant.observer else "member"
        table.add_row(
            Text(grant.name),
            grant.id,
            role,
            "revoked" if grant.id in spec.revoked else state,
            str(used.count(grant.id)),
        )
    Console().print(table if grants else "No invitation has been made.")
    return 0


pause, resume, checkpoint = (partial(_plain_decision, each) for each in (Books.pause, Books.resume, Books.checkpoint))
ban, revoke, standby = (partial(_change_list, each) for each in (Books.ban, Books.revoke, Books.add_standby))
