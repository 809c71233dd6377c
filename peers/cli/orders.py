"""The organiser's commands. Each takes the flags that were given, and returns the exit code."""

import sys
import time
from contextlib import closing
from functools import partial
from typing import Any

from loguru import logger
from pydantic import Field
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from swarmpulse.peers.cli.flags import as_flag
from swarmpulse.peers.coordinator.options import InviteOptions
from swarmpulse.peers.coordinator.orders import flags as order_flags
from swarmpulse.peers.coordinator.orders.delivery import decide_and_track, delivering, see_rollback_through
from swarmpulse.peers.coordinator.orders.remote import decision_in_words, revision_in_words
from swarmpulse.peers.coordinator.store.run_store import RunStore, RunStoreOptions, default_runs
from swarmpulse.peers.observer.options import OperatorOptions
from swarmpulse.peers.peer.pause_switch import flip, running_peers
from swarmpulse.schemas.base import MAX_SENTENCE
from swarmpulse.schemas.durations import format_duration
from swarmpulse.schemas.steering import Command
from swarmpulse.swarm.protocol.addresses import join_line
from swarmpulse.swarm.runtime.errors import ConfigError

_SPARE_ADDRESSES = 3


class StopOptions(order_flags.Stop, OperatorOptions):
    pass


class PauseOptions(order_flags.Pause, OperatorOptions):
    mine: bool = Field(False, description="only this machine's own peers, or the one in --state_dir")


class ResumeOptions(order_flags.Resume, OperatorOptions):
    mine: bool = Field(False, description="only this machine's own peers, or the one in --state_dir")


class CheckpointOptions(order_flags.Checkpoint, OperatorOptions):
    pass


class ExtensionOptions(order_flags.Extend, OperatorOptions):
    pass


class TuningOptions(order_flags.Tune, OperatorOptions):
    pass


class RollbackOptions(order_flags.RollBack, OperatorOptions):
    pass


class BanOptions(order_flags.Ban, OperatorOptions):
    pass


class RevokeOptions(order_flags.Revoke, OperatorOptions):
    pass


class StandbyOptions(order_flags.Standby, RunStoreOptions):
    pass


class AuthoriseOptions(order_flags.Operator, RunStoreOptions):
    pass


class InvitationOptions(InviteOptions, RunStoreOptions):
    observer: bool = Field(False, description="it lets its holder watch the run, but not take part")


def _steer(command: Command, flags: dict[str, Any]) -> int:
    """Here or, with --initial_peers, through the owner's coordinator."""
    own_flags = {name: value for name, value in flags.items() if name not in OperatorOptions.model_fields}
    order = order_flags.FOR_OPERATORS[command].parse(own_flags, as_flag)
    place = OperatorOptions.parse({name: flags[name] for name in flags.keys() - own_flags.keys()}, as_flag)
    if place.initial_peers:
        from swarmpulse.peers.observer.operator import steer

        for name, value in own_flags.items():
            if len(str(value)) > MAX_SENTENCE:
                raise ConfigError(f"{name} has {len(value):,} characters. Shorten it to {MAX_SENTENCE}.")
        outcome = steer(place, command, own_flags)
        if outcome.exit_code:
            print(f"swarmpulse: {outcome.text}", file=sys.stderr)
        else:
            print(outcome.text)
        return outcome.exit_code
    if stray := sorted(flags.keys() & {"coordinator", "identity_path", "invitation", "join_timeout", "use_ipfs"}):
        raise ConfigError(f"--{stray[0]} is for a run on another machine, so it needs --initial_peers.")
    with closing(RunStore(place.state_dir, place.run_id)) as store:
        if isinstance(order, order_flags.DecisionFlags):
            _decide(store, order)
        elif isinstance(order, order_flags.RollBack):
            _roll_back(store, order)
        else:
            _revise(store, order)
    return 0


def _pause_or_resume(command: Command, flags: dict[str, Any]) -> int:
    """A volunteer need not say --mine where the command cannot mean a run."""
    mine = flags.pop("mine", False)
    state_dir = RunStoreOptions.parse({"state_dir": flags.get("state_dir")}, as_flag).state_dir
    peers = running_peers(state_dir)
    may_mean_a_run = flags.keys() & {"initial_peers", "run_id", "coordinator"} or (not state_dir and default_runs())
    if not mine and (may_mean_a_run or not peers):
        return _steer(command, flags)
    if not peers:
        raise ConfigError("No peer of yours is running here. If it has a --state_dir, give the same one.")
    paused = command == "pause"
    news = "pauses after its present batch, until `swarmpulse resume --mine`" if paused else "goes on"
    no_news = "is paused already" if paused else "was not paused by you"
    for folder in peers:
        print(f"The peer in {folder} {news if flip(folder, paused=paused) else no_news}.")
    return 0


def _decide(store: RunStore, order: order_flags.DecisionFlags) -> None:
    with decide_and_track(store, partial(order.give, store.commands), order.ack_timeout) as acks:
        print(decision_in_words(acks), flush=True)
    if isinstance(order, order_flags.Extend) and not store.folder.in_use():
        logger.info(
            "No coordinator is up. Start it again with: swarmpulse coordinator --state_dir {}", store.folder.path
        )


def _roll_back(store: RunStore, flags: order_flags.RollBack) -> None:
    order = flags.give(store.commands)
    see_rollback_through(store, order)
    has_ended = store.database.orders().stop is not None
    advice = "The run has ended, and `swarmpulse extend` reopens it." if has_ended else "Peers follow."
    print(f"Revision {order.revision}: rolled back to step {order.to_step:,}. {advice}", flush=True)


def _revise(store: RunStore, order: order_flags.RevisionFlags) -> None:
    with store.database.writing():  # before any stand-in starts: it needs no news, and may be a typo
        before = store.database.spec()
        order.give(store.commands)
        after = store.database.spec()
    with delivering(store, lambda: None, ack_timeout=0):
        print(revision_in_words(before, after), flush=True)


def _name_key(kind: type[StandbyOptions | AuthoriseOptions], flags: dict[str, Any]) -> int:
    options = kind.parse(flags, as_flag)
    with options.open() as store:
        _revise(store, options)
    return 0


def invite(flags: dict[str, Any]) -> int:
    options = InvitationOptions.parse(flags, as_flag)
    with options.open() as store:
        memory = store.folder.memory
        if memory.join_line is None:
            raise ConfigError("The coordinator has no address yet. Start it once, then invite.")
        addresses = memory.join_line.split()[3:4]
        extras = memory.join_line.split()[4:]
        if not store.folder.in_use():  # the line should work now too
            addresses += list(dict.fromkeys([*memory.initial_peers, *memory.neighbours]))[:_SPARE_ADDRESSES]
        secret = store.commands.invite(options.name, expires=options.expires, observer=options.observer)
    line = join_line(list(dict.fromkeys(addresses)), *extras, "--invitation", secret)
    print(line.replace("swarmpulse peer", "swarmpulse status", 1) if options.observer else line)
    return 0


def invitations(flags: dict[str, Any]) -> int:
    with RunStoreOptions.parse(flags, as_flag).open() as store:
        spec = store.database.spec()
        grants = store.database.invitations()
        ledger = store.database.ledger()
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


stop = partial(_steer, "stop")
pause = partial(_pause_or_resume, "pause")
resume = partial(_pause_or_resume, "resume")
checkpoint = partial(_steer, "checkpoint")
extend = partial(_steer, "extend")
tune = partial(_steer, "tune")
rollback = partial(_steer, "rollback")
ban = partial(_steer, "ban")
revoke = partial(_steer, "revoke")
standby = partial(_name_key, StandbyOptions)
operator = partial(_name_key, AuthoriseOptions)
