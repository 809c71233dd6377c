"""Catches a coordinator's chain up with another coordinator's."""

from pathlib import Path

from swarmpulse.schemas.rounds import Head
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher
from swarmpulse.swarm.rounds.chain.catch_up import fetch_info, find_route
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.chain.files import blobs_of_model, blobs_of_step, shards_of


def follow(chain: Chain | None, folder: Path, fetcher: BlobFetcher, origin: str, head: Head) -> Chain:
    """Extend `chain` to `head`. If it is None, too far behind or on another branch, start a new one from a snapshot."""
    info = fetch_info(fetcher, origin, head)
    route = find_route(fetcher, origin, head, info.size, lambda link: chain is not None and link == chain.link)
    fetcher.fetch([blob for link in route.steps for blob in blobs_of_step(link)], origin)
    if route.snapshot is not None:
        model = blobs_of_model(route.start.step.model, info)
        snapshot = [*route.snapshot.weights.parts, *route.snapshot.credit.parts]
        fetcher.fetch([*model, *snapshot, *blobs_of_step(route.start)], origin)
        fetcher.fetch(shards_of(fetcher.store, info), origin)
        chain = Chain.from_snapshot(folder, route.snapshot)
        chain.save_as_new()
    assert chain is not None
    for link in route.steps:
        chain.append(link)
    return chain
