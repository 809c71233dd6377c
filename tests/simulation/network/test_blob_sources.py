"""What every `BlobSource` must do. Each maker gets our ID, and the nodes that may have the blobs."""

import time

import pytest

from swarmpulse.swarm.network.blob_fetcher import BlobFetcher
from swarmpulse.swarm.network.blob_sources import Mirrors
from swarmpulse.swarm.protocol.blobs import BlobStore


def mirrors(own_id, nodes):
    (source := Mirrors(own_id, [])).update(nodes, [])
    return source


@pytest.fixture(params=[mirrors])
def make(request):
    return request.param


def test_it_spreads_peers_over_the_holders_and_avoids_a_failed_one_for_a_while(make):
    assert {make(f"peer {number}", ["a", "b"]).holder_of(["blob"]) for number in range(20)} == {"a", "b"}
    source = make("peer", ["a"])
    source.note_failure("a")
    assert source.holder_of(["blob"]) is None
    time.sleep(3600)
    assert source.holder_of(["blob"]) == "a"


@pytest.mark.parametrize("has_it", [True, False])
def test_a_blob_comes_from_the_holder_or_else_from_its_origin(make, coordinate, start_node, tmp_path, has_it):
    origin, holder = (coordinate(name, public=True)._context.node for name in ("one", "other"))
    stores = {origin: BlobStore(tmp_path / "origin"), holder: BlobStore(tmp_path / "holder")}
    digest = stores[holder if has_it else origin].put(b"content")
    for node, store in stores.items():
        node.serve_blobs(store)
    node = start_node([*origin.addresses(), *holder.addresses()], client_mode=True)
    source = make(node.id, [holder.id])
    BlobFetcher(node, store := BlobStore(tmp_path / "ours"), lambda: False, source).fetch([digest], origin.id)
    assert store.get(digest) == b"content" and (source.holder_of([digest]) == holder.id) == has_it
