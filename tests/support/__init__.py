"""Builders and helpers for the tests."""

import os
import threading
import time
from pathlib import Path

import pytest

from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.report import LocalMetrics, Report
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.orders import Halt, Orders
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.progress import aggregate
from swarmpulse.swarm.network.publisher import sign_report
from swarmpulse.swarm.protocol.identity import Identity, peer_id_of
from swarmpulse.swarm.protocol.run_key import split_keys

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or datasets tells a server of each load
os.environ["PYTHONHASHSEED"] = "0"  # in pytest's workers, so that a simulation replays exactly

ROOT = Path(__file__).parents[2]
LOOPBACK = "/ip4/127.0.0.1/tcp/0"
INSTANCE = "0123456789abcdef"
FAST = {"report_period": 0.2, "refresh_period": 0.1}
FAST_FLAGS = ["--report_period", "0.5", "--refresh_period", "0.2", "--host_maddrs", LOOPBACK, "--dashboard", "off"]
PATIENCE = 120
METHODS = ["allreduce", "sparse"]
HOSTILE_NAMES = ["<script>alert(1)</script>", "=1+1", "[red]x", "@everyone <!channel>", 'a"b\nc\x1b[2J`;=2', "{0}{}%s"]
FOREIGN_NAMES = ["Zo\u00eb", "\u674e\u96f7", "\u0645\u0631\u064a\u0645", "\U0001f469\u200d\U0001f52c"]


def wait_until(condition, timeout=PATIENCE):
    give_up = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)
    return result


def example_config(folder, method):
    """examples/run.toml, or the same run by all-reduce."""
    text = (ROOT / "examples/run.toml").read_text()
    if method == "allreduce":
        text = text.replace('sync = { method = "sparse" }', 'sync = { method = "allreduce" }\ncompression = "float16"')
        text += "[task.timing]\nmatchmaking_time = 1\naveraging_timeout = 5\n"
    (folder / "example.toml").write_text(text)
    return folder / "example.toml"


def plain(role):
    """Its addresses as a stranger knows them, without the run's key."""
    return split_keys(role.addresses)[0]


def flip_a_bit(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)


def lines_with(log, *texts):
    """The log is the whole process's, and other threads write to it at any time."""
    return [line for line in log if any(text in line for text in texts)]


def need(available, what):
    """CI installs everything, so there a missing tool is a failure."""
    assert available or not os.environ.get("CI"), f"{what} must be installed"
    if not available:
        pytest.skip(f"needs {what}")


def publish_reports(node, *reports):
    """Each from a new peer."""
    for report in reports:
        assert node.publish(sign_report(Identity(), "run", report))


def peer_id(number):
    return peer_id_of(number.to_bytes(32))


def make_report(step=1, loss=2.0, samples=10, *, total=None, rate=10.0, at=0.0, launch=1, sequence=1, **fields):
    metrics = LocalMetrics(step=step, samples_per_second=rate, samples_accumulated=samples, loss=2 * loss, mini_steps=2)
    fields = {"state": "training", "period": 10.0, "metrics": metrics} | fields
    total = samples if total is None else total
    return Report(launch=f"{launch:016x}", sequence=sequence, sent_at=at, samples_total=total, **fields)


def lasting_report(*figures, **fields):
    """Sent now, by a peer that will not count as lost before the test is over."""
    return make_report(*figures, at=time.time(), period=300.0, **fields)


def make_spec(**fields):
    return RunSpec(**{"run_id": "run", "instance": INSTANCE, "revision": 1, "started_at": 0.0} | fields)


def make_decision(**fields):
    defaults = {"instance": INSTANCE, "revision": 1, "number": 1, "action": "stop", "cause": "organiser"}
    defaults["signer"] = peer_id(1000)
    return Decision(**defaults | {"reason": "enough", "issued_at": 0.0} | fields)


def make_orders(*decisions, **spec):
    return Orders(make_spec(**spec)).with_decisions(filter(None, decisions))


def make_status(at=0.0, **fields):
    return RunStatus(run_id="run", updated_at=at, **fields)


def status_of(*reports, now=0.0, orders=None):
    """The figures of a run in which peer number n has sent the nth report."""
    ledger = Ledger()
    for number, report in enumerate(reports):
        ledger.record(peer_id(number), report, now, watching=False)
    return aggregate(ledger, make_status(), orders or make_orders(), now)


class Loop:
    """Trains a peer of this process in a thread, until the peer is told to stop or the loop is closed."""

    def __init__(self, peer):
        self.peer, self.step, self.checkpoints = peer, 0, 0
        self._thread = threading.Thread(target=self._train, daemon=True)
        self._thread.start()

    @property
    def samples(self):
        return 10 * self.step

    def _train(self):
        while not self.peer.should_stop():
            self.checkpoints += self.peer.should_checkpoint()
            time.sleep(0.02)
            self.step += 1
            self.peer.report(step=self.step, loss=2.0, samples=10)

    def wait(self):
        """Returns why it ended."""
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()
        self.peer.close()
        return self.peer.reason

    def close(self):
        self.peer.controller.causes.add(Halt("finished", "the test is over"))
        self.wait()
