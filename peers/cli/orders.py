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

from swarmpulse.peers.cli.flags import Parser
from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.delivery import await_rollback, decide_and_track, delivering
from swarmpulse.peers.coordinator.orders.extend import Extend
from swarmpulse.peers.coordinator.orders.invite import Invite
from swarmpulse.peers.coordinator.orders.order import DecisionOrder, Order, order_type
from swarmpulse.peers.coordinator.orders.remote import decision_in_words, revision_in_words
from swarmpulse.peers.coordinator.orders.rollback import RollBack
from swarmpulse.peers.coordinator.store.run_store import RunStore, RunStoreOptions, default_runs
from swarmpulse.peers.observer.options import OperatorOptions
from swarmpulse.peers.peer.pause_switch import flip, running_peers
from swarmpulse.schemas.base import MAX_SENTENCE
from swarmpulse.schemas.durations import format_duration
from swarmpulse.swarm.protocol.addresses import join_line
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import Options

_SPARE_ADDRESSES = 3
_FOR_OWN_PEERS_TOO = ("pause", "resume")


class OwnPeersOption(Options):
    mine: bool = Field(False, description="only this machine's own peers, or the one in --state_dir")


class InvitationOptions(Invite, RunStoreOptions):
    pass


def add_order_flags(parser: Parser, command: str) -> None:
    kind = order_type(command)
    if kind.argument is not None:
        parser.add_argument("subject", metavar=kind.argument[0], help=kind.argument[1])
    if command in _FOR_OWN_PEERS_TOO:
        parser.add_options(OwnPeersOption)
    parser.add_options(kind)
    parser.add_options(OperatorOptions if kind.for_operators else RunStoreOptions)


def give_order(flags: dict[str, Any]) -> int:
    command = flags.pop("command")
    return (_pause_or_resume if command in _FOR_OWN_PEERS_TOO else _steer)(command, flags)


def _steer(command: str, flags: dict[str, Any]) -> int:
    """Give an order in a local state folder or, with --initial_peers, through the owner's coordinator."""
    own_flags = {name: value for name, value in flags.items() if name not in OperatorOptions.model_fields}
    order = order_type(command).from_flags(own_flags)
    place = OperatorOptions.from_flags({name: flags[name] for name in flags.keys() - own_flags.keys()})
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
        if isinstance(order, DecisionOrder):
            _decide(store, order)
        elif isinstance(order, RollBack):
            _roll_back(store, order)
        else:
            _revise(store, order)
    return 0


def _pause_or_resume(command: str, flags: dict[str, Any]) -> int:
    """Pause or resume the run, or this machine's peers. --mine is implied where no run can be meant."""
    mine = flags.pop("mine", False)
    state_dir = RunStoreOptions.from_flags({"state_dir": flags.get("state_dir")}).state_dir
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


def _controls(store: RunStore) -> RunControls:
    return RunControls(store.folder, store.database, store.status)


def _decide(store: RunStore, order: DecisionOrder) -> None:
    with decide_and_track(store, partial(order.give, _controls(store)), order.ack_timeout) as acks:
        print(decision_in_words(acks), flush=True)
    if isinstance(order, Extend) and not store.folder.in_use():
        logger.info(
            "No coordinator is up. Start it again with: swarmpulse coordinator --state_dir {}", store.folder.path
        )


def _roll_back(store: RunStore, flags: RollBack) -> None:
    order = flags.give(_controls(store))
    await_rollback(store, order)
    has_ended = store.database.orders().stop is not None
    advice = "The run has ended, and `swarmpulse extend` reopens it." if has_ended else "Peers follow."
    print(f"Revision {order.revision}: rolled back to step {order.to_step:,}. {advice}", flush=True)


def _revise(store: RunStore, order: Order) -> None:
    with store.database.writing():  # first, so that a typo starts no stand-in; this needs no fresh status
        before = store.database.spec()
        order.give(_controls(store))
        after = store.database.spec()
    with delivering(store, lambda: None, ack_timeout=0):
        print(revision_in_words(before, after), flush=True)


def invite(flags: dict[str, Any]) -> int:
    options = InvitationOptions.from_flags(flags)
    with options.open() as store:
        memory = store.folder.memory
        if memory.join_line is None:
            raise ConfigError("The coordinator has no address yet. Start it once, then invite.")
        addresses = memory.join_line.split()[3:4]
        extras = memory.join_line.split()[4:]
        if not store.folder.in_use():  # add other nodes, so that the line works while the coordinator is down
            addresses += list(dict.fromkeys([*memory.initial_peers, *memory.neighbours]))[:_SPARE_ADDRESSES]
        secret = options.issue(_controls(store))
    line = join_line(list(dict.fromkeys(addresses)), *extras, "--invitation", secret)
    print(line.replace("swarmpulse peer", "swarmpulse status", 1) if options.observer else line)
    return 0


def invitations(flags: dict[str, Any]) -> int:
    with RunStoreOptions.from_flags(flags).open() as store:
        spec = store.database.spec()
        grants = store.database.invitations()
        ledger = store.database.ledger()
    used = [each.grant.id for account in ledger if (each := account.latest.report.admission)]
    table = Table("name", "id", "role", "state", "peers", box=box.SIMPLE_HEAD, pad_edge=False)
    for grant in grants:
        left = None if grant.expires_at is None else grant.expires_at - time.time()
        state = "valid" if left is None else "expired" if left <= 0 else f"expires in {format_duration(left)}"
        if grant.id in spec.revoked:
            state = "revoked"
        role = "observer" if grant.observer else "member"
        table.add_row(Text(grant.name), grant.id, role, state, str(used.count(grant.id)))
    Console().print(table if grants else "No invitation has been made.")
    return 0
