"""`swarmpulse doctor`: each thing that a join needs, with a verdict and, if it is wanting, the fix."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import swarmpulse
from swarmpulse.peers.guards import sensors
from swarmpulse.peers.guards.hardware import describe
from swarmpulse.peers.peer.arrival import IDENTITY_IN_USE
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.addresses import peer_id_in
from swarmpulse.swarm.core.account import CLOCK_TOLERANCE
from swarmpulse.swarm.discovery import discover
from swarmpulse.swarm.entry import start_visitor_node
from swarmpulse.swarm.errors import SwarmpulseError
from swarmpulse.swarm.folder import StateFolder
from swarmpulse.swarm.follower import Follower
from swarmpulse.swarm.identity import Identity
from swarmpulse.swarm.ports import listening_addresses
from swarmpulse.swarm.scouting import check_reachability, identity_is_live

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node

_SEED_PATIENCE = 12.0


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL", "?"]
    topic: str
    text: str
    exit_code: int = 0

    @classmethod
    def failure(cls, topic: str, error: SwarmpulseError) -> "Finding":
        return cls("FAIL", topic, str(error), error.exit_code)


def examine(flags: Mapping[str, Any]) -> Iterator[Finding]:
    """It takes the flags of `swarmpulse peer`, joins nothing and stores nothing."""
    try:
        options = TrainerOptions.parse(flags, "--{}".format)
    except SwarmpulseError as error:
        yield Finding.failure("arguments", error)
        yield from _hardware(flags.get("device"))
        return
    yield Finding("ok", "arguments", "every address and flag is well formed")
    try:
        kept = StateFolder.would_use(options.state_dir, "peer").invitation(options.invitation, options.initial_peers)
        options = options.model_copy(update={"invitation": kept})
    except SwarmpulseError as error:
        yield Finding.failure("state folder", error)
    try:
        with closing(start_visitor_node(options.invitation, use_ipfs=options.use_ipfs)) as scout:
            yield from _network(scout, options)
    except SwarmpulseError as error:
        yield Finding.failure("daemon", error)
    yield from _hardware(options.device)


def _network(scout: "Node", options: TrainerOptions) -> Iterator[Finding]:
    scout.add_seeds(options.initial_peers)
    give_up = time.monotonic() + min(options.join_timeout, _SEED_PATIENCE)
    while time.monotonic() < give_up and not all(each.connected or each.problem for each in scout.seeds().values()):
        time.sleep(0.05)
    states = scout.seeds()
    seeds = [address for address, state in states.items() if state.connected]
    for address, state in states.items():
        problem = printable(state.problem or "it did not answer in time. Check its firewall")
        if state.connected:
            yield Finding("ok", "seed", f"{address} answers")
        else:
            yield Finding("warn" if seeds else "FAIL", "seed", f"{address}: {problem}", 0 if seeds else 3)
    yield _clock(scout, list(states))
    yield _reachability(scout, seeds, options)
    run, found = _run(scout, seeds, options)
    yield from found
    yield _identity(scout, run, options)


def _clock(scout: "Node", addresses: list[str]) -> Finding:
    for address in addresses:
        asked_at = time.time()
        if (hello := scout.hello(peer_id_in(address))) is not None and hello.time is not None:
            offset = (asked_at + time.time()) / 2 - hello.time
            if abs(offset) <= CLOCK_TOLERANCE:
                return Finding("ok", "clock", f"within {abs(offset):.1f} s of the initial peer's")
            return Finding("FAIL", "clock", f"{offset:+.0f} s from the initial peer's. Switch on network time (NTP)", 3)
    return Finding("?", "clock", "no swarmpulse node told its time. The seeds' verdicts say if hivemind objects")


def _reachability(scout: "Node", seeds: list[str], options: TrainerOptions) -> Finding:
    if options.client_mode:
        return Finding("ok", "reachability", "not needed in client mode")
    try:
        listening = listening_addresses(options.host_maddrs, [])
    except SwarmpulseError as error:
        return Finding.failure("reachability", error)
    reachable, seen_at = check_reachability(scout, seeds, listening, options.announce_maddrs)
    if reachable is None:
        return Finding("?", "reachability", "no initial peer could dial back. Behind NAT, add --client_mode")
    if reachable:
        return Finding("ok", "reachability", f"others can dial {seen_at}")
    outcome = "Check --announce_maddrs" if options.announce_maddrs else "The peer will join in client mode"
    return Finding("warn", "reachability", f"others cannot dial {seen_at}. {outcome}, or add --use_auto_relay")


def _run(scout: "Node", seeds: list[str], options: TrainerOptions) -> tuple[Offer | None, list[Finding]]:
    if not seeds:
        return None, [Finding("?", topic, "no initial peer answers") for topic in ("run", "version")]
    hellos = (scout.hello(peer_id_in(seed)) for seed in seeds)
    others = {hello.version for hello in hellos if hello and hello.version} - {swarmpulse.__version__}
    version = Finding("ok", "version", f"swarmpulse {swarmpulse.__version__}")
    if others:
        version = Finding(
            "warn", "version", f"{version.text} here, {', '.join(sorted(others))} there. Upgrade the older"
        )
    try:
        owners = StateFolder.would_use(options.state_dir, "peer").memory.owners
        run = discover(scout, seeds, options, remembered=owners)
    except SwarmpulseError as error:
        return None, [Finding.failure("run", error), version]
    with closing(Follower(scout, run)) as follower:
        follower.start()
        state, reason = follower.orders.run_state(time.time())
    if follower.orders.spec is None:
        return run, [
            Finding("FAIL", "run", f"{run.run_id} has no spec that we can read. Is its coordinator up?", 3),
            version,
        ]
    if state in ("stopped", "timed_out"):
        return run, [Finding("warn", "run", f"{run.run_id} has ended ({reason}). Ask for a new join line"), version]
    return run, [Finding("ok", "run", f"{run.run_id} is {state}, under coordinator {run.owner}"), version]


def _identity(scout: "Node", run: Offer | None, options: TrainerOptions) -> Finding:
    try:
        folder = StateFolder.would_use(options.state_dir, "peer")
        path = folder.signing_key_path(options.identity_path)
        if not path.exists():
            return Finding("ok", "identity", f"a new one will be made in {path}")
        identity = Identity.load(path)
    except SwarmpulseError as error:
        return Finding.failure("identity", error)
    if folder.in_use() or (run and (identity.id == run.owner or identity_is_live(scout, identity, run.run_id))):
        return Finding("FAIL", "identity", IDENTITY_IN_USE.format(identity.id), 3)
    return Finding("ok", "identity", f"{identity.id}, in {path}")


def _hardware(wanted: str | None) -> Iterator[Finding]:
    from swarmpulse.peers.training.device import choose_device, choose_precision

    try:
        device = choose_device(wanted)
    except SwarmpulseError as error:
        yield Finding.failure("device", error)
        return
    if device.type == "cpu" and wanted is None:
        yield Finding("warn", "device", "PyTorch sees no GPU. If you have one, check its driver and PyTorch's build")
    else:
        yield Finding("ok", "device", f"{describe(device)}, in {choose_precision(device, 'auto')}")
    power = {True: "on battery, so training will pause", False: "plugged in", None: "no battery"}[sensors.on_battery()]
    celsius = sensors.hottest_gpu([device.index or 0]) if device.type == "cuda" else None
    if celsius is None and device.type != "cpu":
        yield Finding("warn", "sensors", f"{power}; the GPU's temperature is unknown. Limit heat with --duty_cycle")
    else:
        yield Finding("ok", "sensors", power + ("; no GPU in use" if celsius is None else f"; GPU at {celsius:.0f} °C"))
