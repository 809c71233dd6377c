"""A peer that is too old for its run."""

import pytest

from support import wait_until
from swarmpulse import JoinError
from swarmpulse.schemas.spec import PublishedSpec
from swarmpulse.swarm.dht import rpc_handlers

ADVICE = "run run needs telepathy, which this release lacks. Upgrade swarmpulse"


def need_telepathy(monkeypatch):
    monkeypatch.setattr(PublishedSpec, "of", lambda spec: PublishedSpec(features=["sft", "telepathy"], spec=spec))


def test_a_peer_that_lacks_a_feature_is_told_which_and_joins_nothing(coordinate, join, machine, monkeypatch):
    need_telepathy(monkeypatch)
    coordinator = coordinate()
    with pytest.raises(JoinError, match=ADVICE):
        join(coordinator)
    command = machine.swarmpulse("peer", "--initial_peers", *coordinator.addresses)
    assert command.wait(10) == 3 and ADVICE in command.err
    assert coordinator.status().peers == []


def test_a_peer_leaves_a_run_that_comes_to_need_one(coordinate, train, monkeypatch):
    coordinator = coordinate(max_steps=10**6)
    loop = train(coordinator)
    wait_until(lambda: loop.step)
    need_telepathy(monkeypatch)
    coordinator.extend(max_steps=10**7)
    assert (loop.wait(), loop.peer.exit_code) == (ADVICE, 3)


def test_a_peer_hears_that_the_swarms_protocol_is_newer(coordinate, join, monkeypatch):
    monkeypatch.setattr(rpc_handlers, "PROTOCOL", 99)
    with pytest.raises(JoinError, match=r"newer swarmpulse\. Upgrade yours"):
        join(coordinate())
