"""`swarmpulse doctor`: checks each thing that a peer needs to join, and suggests a fix for each failure."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import swarmpulse
from swarmpulse.peers.loop import sensors
from swarmpulse.peers.loop.hardware import describe
from swarmpulse.peers.peer.connect import IDENTITY_IN_USE
from swarmpulse.peers.training.data.files import check_data_flag, find_splits
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.methods import method_of
from swarmpulse.swarm.metrics.account import CLOCK_TOLERANCE
from swarmpulse.swarm.network.connect import start_visitor_node
from swarmpulse.swarm.network.discovery import discover
from swarmpulse.swarm.network.ports import listening_addresses
from swarmpulse.swarm.network.preflight import check_reachability, identity_is_live
from swarmpulse.swarm.network.subscriber import Subscriber
from swarmpulse.swarm.protocol.addresses import peer_id_in
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.run_key import key_for_run, key_problem
from swarmpulse.swarm.runtime.errors import JoinError, SwarmpulseError
from swarmpulse.swarm.runtime.state_folder import StateFolder
from swarmpulse.swarm.runtime.traffic import Traffic
from swarmpulse.swarm.runtime.waiting import wait_until

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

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
    """Run every check against the flags of `swarmpulse peer`, without joining the run or storing anything."""
    try:
        options = TrainerOptions.from_flags(flags)
    except SwarmpulseError as error:
        yield Finding.failure("arguments", error)
        yield from _hardware(flags.get("device"))
        return
    yield Finding("ok", "arguments", "every address and flag is well formed")
    try:
        credentials = Credentials(StateFolder.would_use(options.state_dir, "peer"))
        kept = credentials.invitation(options.invitation, options.initial_peers)
        options = options.model_copy(update={"invitation": kept})
    except SwarmpulseError as error:
        yield Finding.failure("state folder", error)
    try:
        with closing(start_visitor_node(options.invitation, use_ipfs=options.use_ipfs)) as visitor:
            yield from _network(visitor, options)
    except SwarmpulseError as error:
        yield Finding.failure("daemon", error)
    yield from _hardware(options.device)


def _network(visitor: "Node", options: TrainerOptions) -> Iterator[Finding]:
    visitor.add_seeds(options.initial_peers)
    patience = min(options.join_timeout, _SEED_PATIENCE)
    wait_until(lambda: all(each.connected or each.problem for each in visitor.seeds().values()), patience)
    states = visitor.seeds()
    seeds = [address for address, state in states.items() if state.connected]
    for address, state in states.items():
        problem = printable(state.problem or "it did not answer in time. Check its firewall")
        if state.connected:
            yield Finding("ok", "seed", f"{address} answers")
        else:
            yield Finding("warn" if seeds else "FAIL", "seed", f"{address}: {problem}", 0 if seeds else 3)
    yield _clock(visitor, list(states))
    yield _reachability(visitor, seeds, options)
    run, found = _run(visitor, seeds, options)
    yield from found
    yield _identity(visitor, run, options)


def _clock(visitor: "Node", addresses: list[str]) -> Finding:
    for address in addresses:
        asked_at = time.time()
        if (hello := visitor.hello(peer_id_in(address))) is not None and hello.time is not None:
            offset = (asked_at + time.time()) / 2 - hello.time
            if abs(offset) <= CLOCK_TOLERANCE:
                return Finding("ok", "clock", f"within {abs(offset):.1f} s of the initial peer's")
            return Finding("FAIL", "clock", f"{offset:+.0f} s from the initial peer's. Switch on network time (NTP)", 3)
    return Finding("?", "clock", "no swarmpulse node told its time. The seeds' verdicts say if hivemind objects")


def _reachability(visitor: "Node", seeds: list[str], options: TrainerOptions) -> Finding:
    if options.client_mode:
        return Finding("ok", "reachability", "not needed in client mode")
    try:
        listening = listening_addresses(options.host_maddrs, [])
    except SwarmpulseError as error:
        return Finding.failure("reachability", error)
    reachable, seen_at = check_reachability(visitor, seeds, listening, options.announce_maddrs)
    if reachable is None:
        return Finding("?", "reachability", "no initial peer could dial back. Behind NAT, add --client_mode")
    if reachable:
        return Finding("ok", "reachability", f"others can dial {seen_at}")
    outcome = "Check --announce_maddrs" if options.announce_maddrs else "The peer will join in client mode"
    return Finding("warn", "reachability", f"others cannot dial {seen_at}. {outcome}, or add --use_auto_relay")


def _run(visitor: "Node", seeds: list[str], options: TrainerOptions) -> tuple[Offer | None, list[Finding]]:
    if not seeds:
        return None, [Finding("?", topic, "no initial peer answers") for topic in ("run", "version")]
    hellos = (visitor.hello(peer_id_in(seed)) for seed in seeds)
    others = {hello.version for hello in hellos if hello and hello.version} - {swarmpulse.__version__}
    version = Finding("ok", "version", f"swarmpulse {swarmpulse.__version__}")
    if others:
        version = Finding(
            "warn", "version", f"{version.text} here, {', '.join(sorted(others))} there. Upgrade the older"
        )
    try:
        owners = StateFolder.would_use(options.state_dir, "peer").memory.owners
        run = discover(visitor, seeds, options, remembered=owners)
    except SwarmpulseError as error:
        return None, [Finding.failure("run", error), version]
    with closing(Subscriber(visitor, run)) as subscriber:
        subscriber.start()
        state, reason = subscriber.orders.run_state(time.time())
    if (spec := subscriber.orders.spec) is None:
        unreadable = f"{run.run_id} has no spec that we can read. Is its coordinator up?"
        return run, [Finding("FAIL", "run", unreadable, 3), version]
    if problem := key_problem(spec, key_for_run(spec, options.run_keys)):
        return run, [Finding.failure("run", JoinError(problem)), version]
    if state in ("stopped", "timed_out"):
        return run, [Finding("warn", "run", f"{run.run_id} has ended ({reason}). Ask for a new join line"), version]
    found = Finding("ok", "run", f"{run.run_id} is {state}, under coordinator {run.owner}")
    return run, [found, version, *_task(spec, options)]


def _task(spec: RunSpec, options: TrainerOptions) -> Iterator[Finding]:
    """Check that this machine can train the task. Fetches the model's config and tokenizer, but no weights."""
    if spec.own_model:
        yield Finding("warn", "task", "the run trains the organiser's own model, so it takes their script")
        return
    import torch

    from swarmpulse.peers.training.device import choose_device, choose_precision
    from swarmpulse.peers.training.models.blueprint import Blueprint
    from swarmpulse.peers.training.needs import require_room, volunteer_needs

    task = spec.pinned_task
    try:
        device = choose_device(options.device)
    except SwarmpulseError:  # `_hardware` reports this error
        return
    try:
        check_data_flag(task.data, find_splits(options.data).train)
        dtype = getattr(torch, choose_precision(device, options.precision, frozen_base=bool(task.model.lora)))
        blueprint = Blueprint(task, spec.start)
        needs = volunteer_needs(blueprint, device, dtype)
        folder = StateFolder.would_use(options.state_dir, "peer").path
        warning = require_room(needs, device, folder, options.max_gpu_memory)
        caps = Traffic(options.max_upload, options.max_download)
        method_of(task).require_resources(task, blueprint.trained_tensor_sizes, caps)
    except SwarmpulseError as error:
        yield Finding.failure("task", error)
        return
    verdict = warning or "This machine has room for that"
    yield Finding("warn" if warning else "ok", "task", f"it takes about {needs.describe(device)}. {verdict}")


def _identity(visitor: "Node", run: Offer | None, options: TrainerOptions) -> Finding:
    try:
        folder = StateFolder.would_use(options.state_dir, "peer")
        path = Credentials(folder).signing_key_path(options.identity_path)
        if not path.exists():
            return Finding("ok", "identity", f"a new one will be made in {path}")
        identity = Identity.load(path)
    except SwarmpulseError as error:
        return Finding.failure("identity", error)
    if folder.in_use() or (run and (identity.id == run.owner or identity_is_live(visitor, identity, run.run_id))):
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
