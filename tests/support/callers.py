"""Calls that a test makes to a coordinator, as another node or machine would."""

import re

from support import wait_until
from swarmpulse.schemas.rounds import RoundPoll
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.rounds.calls import poll_round
from swarmpulse.swarm.rounds.chain.catch_up import fetch_info
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.chain.files import shards_of


def look(node, coordinator, folder):
    state = wait_until(lambda: poll_round(node, coordinator.id, RoundPoll()))
    fetcher = BlobFetcher(node, BlobStore(folder), lambda: False)
    return state, fetcher, fetch_info(fetcher, coordinator.id, state.head)


def what_it_gets(node, coordinator, folder, source=None):
    chain = Chain.load(coordinator.state_dir / "steps")
    blobs = [chain.head.snapshot, *shards_of(chain.store, chain.info)[:1]]
    outcomes = node.fetch_blobs(source or coordinator.id, coordinator.id, blobs, folder, 10)
    return [isinstance(each, int) for each in outcomes]


def remote(machine, coordinator, *words):
    return machine.swarmpulse(*words, "--initial_peers", *coordinator.addresses)


def authorise(machine, coordinator, *flags):
    refused = remote(machine, coordinator, "pause", *flags)
    assert refused.wait() == 3 and coordinator.status().state == "running"
    return re.search(r"swarmpulse operator (\w+)", refused.err)[1]
