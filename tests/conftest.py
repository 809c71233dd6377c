import gc
import json
import shutil
import signal
from contextlib import ExitStack, closing

import pytest
from loguru import logger

import swarmpulse
from support import FAST, LOOPBACK, ROOT, Loop
from support.processes import Machine, make_temporary
from swarmpulse.swarm.protocol.run_key import key_for_run, split_keys

gc.set_threshold(100_000)  # as in site/sitecustomize.py


def pytest_collection_finish():
    gc.freeze()  # a search through all that is imported would hold up every thread, and peers would count as lost


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    for name in "SWARMPULSE_INITIAL_PEERS", "SWARMPULSE_INVITATION", "SLURM_JOB_END_TIME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(autouse=True)
def default_signals():
    """A shell's background job ignores Ctrl-C, as does a process that has had a stock averager. Children inherit it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def machine(tmp_path):
    temporary = make_temporary()
    with closing(Machine(tmp_path, temporary)) as machine:
        yield machine
    shutil.rmtree(temporary, ignore_errors=True)


@pytest.fixture
def log():
    lines = []
    sink = logger.add(lambda line: lines.append(line.record["message"]), level="INFO")
    yield lines
    logger.remove(sink)


@pytest.fixture
def coordinate(stack, tmp_path):
    def coordinate(run_id="run", **options):
        options = (
            FAST
            | {"state_dir": tmp_path / (run_id or "standby"), "host_maddrs": LOOPBACK, "dashboard": "off"}
            | options
        )
        return stack.enter_context(swarmpulse.coordinate(run_id, **options))

    return coordinate


@pytest.fixture
def join(stack):
    def join(through, **options):
        addresses = getattr(through, "addresses", through)
        return stack.enter_context(swarmpulse.join(addresses, host_maddrs=LOOPBACK, **options))

    return join


@pytest.fixture
def train(stack, join):
    """Joins, and trains in the background."""
    return lambda through, **options: stack.enter_context(closing(Loop(join(through, **options))))


@pytest.fixture
def start_node(stack):
    """One of our nodes, with no role."""
    from swarmpulse.swarm.dht.node import Node
    from swarmpulse.swarm.dht.process import Network
    from swarmpulse.swarm.network.connect import enter

    def start_node(seeds=(), client_mode=False, invitation=None):
        network = Network(host_maddrs=[] if client_mode else [LOOPBACK])
        node = stack.enter_context(closing(Node(network, invitation=invitation)))
        seeds, keys = split_keys(seeds)
        node.use_key(key_for_run(None, keys))
        if seeds:
            enter(node, seeds, timeout=30)
        return node

    return start_node


@pytest.fixture
def start_plain_node(stack):
    """A node of hivemind's own, which validates nothing."""
    from swarmpulse.swarm.dht import hivemind

    def start_plain_node(seeds=(), **options):
        dht = hivemind.DHT(split_keys(seeds)[0], host_maddrs=[LOOPBACK], nat_port_map=False, start=True, **options)
        stack.callback(dht.shutdown)
        dht.addresses = [str(address) for address in dht.get_visible_maddrs()]
        return dht

    return start_plain_node


@pytest.fixture
def averaging(machine):
    """Starts a small averaging peer in a process of its own."""

    def averaging(coordinator, **options):
        options["initial_peers"] = coordinator.addresses
        return machine.python(ROOT / "tests/support/averaging_loop.py", json.dumps(options))

    return averaging


@pytest.fixture
def sparse_run(coordinate):
    """A coordinator of `support.sparse.Net`."""
    from support.sparse import TASK, Net

    return lambda *run_id, **options: coordinate(*run_id, **{"task": TASK, "model": Net()} | options)


@pytest.fixture
def trainee(stack, join):
    """Joins as a client, and trains a `support.sparse.Net` in the background."""
    from support.sparse import Trainee

    def trainee(through, model=None, batch_size=8, batch_time=0.01, **options):
        peer = join(through, **{"client_mode": True} | options)
        return stack.enter_context(closing(Trainee(peer, model, batch_size, batch_time)))

    return trainee


@pytest.fixture
def volunteer(stack, join):
    """Joins as a client, and trains the run's task in the background."""
    from support.tasks import Volunteer

    def volunteer(through, batch_size=None, **options):
        peer = join(through, client_mode=True, **options)
        return stack.enter_context(closing(Volunteer(peer, batch_size=batch_size)))

    return volunteer


@pytest.fixture
def stand_by(coordinate):
    return lambda *addresses: coordinate(
        None, standby=True, initial_peers=addresses or None, report_period=None, refresh_period=None
    )


@pytest.fixture
def owner_process(machine):
    """Starts `sparse_run`'s coordinator in a process of its own."""
    return lambda: machine.python(ROOT / "tests/support/sparse_owner.py")
