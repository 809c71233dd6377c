"""What keeps a large swarm going with small limits."""

import msgpack
import pytest

from support import lasting_report, publish_reports, wait_until
from swarmpulse.schemas.calls import CHANGES, ChangesRequest
from swarmpulse.swarm.control import load
from swarmpulse.swarm.dht.agent import Agent
from swarmpulse.swarm.metrics import ledger
from swarmpulse.swarm.network import subscriber as subscriber
from swarmpulse.swarm.network.publisher import sign_report
from swarmpulse.swarm.protocol import record_store as record_store
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import report_keys


def crowd(count):
    return [lasting_report(total=1) for _ in range(count)]


def test_laptops_hold_only_their_share_and_the_period_follows_the_size(coordinate, join, start_node, monkeypatch):
    monkeypatch.setattr(load, "SMALL_SWARM", 8)
    coordinator = coordinate()
    laptops, writer = [join(coordinator) for _ in range(5)], start_node(coordinator.addresses, client_mode=True)
    subscriber.adopt(writer, coordinator._context.run, coordinator._context.spec)
    publish_reports(writer, *crowd(80))
    wait_until(lambda: coordinator.status().samples_total == 80 and coordinator.status().complete)
    wait_until(lambda: laptops[0].spec.period == 128 / 256)
    for laptop in laptops:
        assert held_by(laptop, writer) <= 128 // 12
    assert "full" not in coordinator.status().rejected


def held_by(node, asker):
    since = ChangesRequest(marks=[(key, 0) for key in report_keys("run")])
    return sum(
        len(each["records"]) for each in msgpack.unpackb(asker.call(Agent.ask, node.id, CHANGES, since, 30))["shards"]
    )


@pytest.mark.parametrize("limit", ["ledger", "shelf"])
def test_past_a_limit_the_figures_say_that_they_are_incomplete(coordinate, start_node, monkeypatch, log, limit):
    monkeypatch.setattr(*((ledger, "MAX_PEERS", 10) if limit == "ledger" else (record_store, "KEY_CAPACITY", 2000)))
    coordinator = coordinate()
    writer = start_node(coordinator.addresses, client_mode=True)
    for report in crowd(100):
        writer.publish(sign_report(Identity(), "run", report))
    status = wait_until(lambda: (now := coordinator.status()).active_peers + now.rejected.get("full", 0) >= 100 and now)
    assert not status.complete and 0 < status.active_peers < 100
    assert sum("found no room" in line for line in log) == 1
