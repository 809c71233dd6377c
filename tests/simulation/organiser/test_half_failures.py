"""The network process fails once, in the middle of something. The next turn makes up for it."""

import pytest

from support import lines_with, wait_until
from swarmpulse.swarm.dht.node import Node
from swarmpulse.swarm.network.stock_reader import StockReader
from swarmpulse.swarm.network.subscriber import Subscriber
from swarmpulse.swarm.runtime.errors import NodeDown


@pytest.fixture
def fail_once(monkeypatch):
    def fail_once(owner, name, when):
        real, failures = getattr(owner, name), []

        def failing(self, *arguments, **options):
            if not failures and when(self):
                failures.append(name)
                raise NodeDown("the network process has died")
            return real(self, *arguments, **options)

        monkeypatch.setattr(owner, name, failing)
        return failures

    return fail_once


def test_reports_that_were_read_before_a_failure_are_saved(coordinate, join, fail_once):
    coordinator = coordinate()
    ledger = coordinator._refresh._ledger
    failures = fail_once(StockReader, "read", lambda _: any(each.row.state == "left" for each in ledger))
    with join(coordinator) as peer:
        peer.report(step=1, loss=2.0, samples=777)
    wait_until(lambda: [each.state for each in coordinator.status().peers] == ["left"])
    coordinator.close()
    assert failures and [(each.state, each.samples_total) for each in coordinate().status().peers] == [("left", 777)]


def test_replication_starts_although_its_first_try_failed(coordinate, stand_by, fail_once, log):
    owner = coordinate()
    standby = stand_by(*owner.addresses)
    failures = fail_once(Subscriber, "start", lambda subscriber: subscriber._node is owner._context.node)
    owner.add_standby(standby.id)
    wait_until(lambda: lines_with(log, "Standing by"))
    standby.pause()
    wait_until(lambda: owner.status().state == "paused")
    assert failures


def test_a_revival_that_fails_halfway_is_finished(coordinate, train, fail_once):
    coordinator = coordinate()
    node = coordinator._context.node
    failures = fail_once(Node, "replay_calls", lambda each: each is node)
    node._process.process.kill()
    wait_until(lambda: failures)
    loop = train(coordinator)  # which needs the offer and the spec, and so all that a revival repeats
    wait_until(lambda: coordinator.status().step)
    coordinator.stop()
    assert loop.wait() == "stopped by the organiser"


def test_an_invited_node_that_fails_as_it_starts_leaves_nothing(coordinate, start_node, fail_once):
    invitation = coordinate(invite_only=True)._context.invitation
    new_nodes = []
    fail_once(Node, "_call_and_remember", lambda node: not node._remembered_calls and not new_nodes.append(node))
    with pytest.raises(NodeDown):
        start_node(invitation=invitation)
    assert [(node.alive, node.socket_folder.exists()) for node in new_nodes] == [(False, False)]
