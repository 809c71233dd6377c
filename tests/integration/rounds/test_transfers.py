"""What travels in a sparse run, who may have it, and what is refused."""

import secrets

import torch

from support import LOOPBACK, wait_until
from support.callers import look
from support.sparse import Net, same_bits
from support.vectors import as_update
from swarmpulse.schemas.rounds import UploadPart
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher
from swarmpulse.swarm.network.blob_sources import Mirrors
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.rounds.calls import upload_part
from swarmpulse.swarm.rounds.chain.catch_up import find_route
from swarmpulse.swarm.rounds.updates import Update, pack_update


def test_bad_updates_are_refused_and_counted_and_the_run_goes_on(sparse_run, start_node, trainee, tmp_path):
    coordinator = sparse_run()
    node = start_node(coordinator.addresses, client_mode=True)
    state, _, info = look(node, coordinator, tmp_path / "blobs")
    buffers = torch.ones(sum(each.size for each in info.buffers))
    good = Update(state.head.digest, 1, as_update(torch.randn(info.size)), buffers)

    def send(raw):
        name, answer = secrets.token_hex(8), None
        while answer is None or answer.verdict is None:
            offset = answer.received if answer else 0
            part = UploadPart(upload=name, size=len(raw), offset=offset)
            answer = upload_part(node, coordinator.id, part, raw[offset : offset + 300], 30)
        return answer.verdict

    def packed(session=state.session, **changes):
        return pack_update(good._replace(**changes), Identity(), session)

    once = packed()
    assert send(once) == "accepted"
    bad = {
        "replayed": [once, packed(session="0" * 16)],
        "other_weights": [packed(base="0" * 64)],
        "malformed": [b"junk", packed(gradients=good.gradients[:-1])],
        "oversized": [once + bytes(5000)],
        "bad_signature": [once[:-1] + bytes([once[-1] ^ 1])],
        "non_finite": [
            packed(buffers=buffers / 0),
            packed(gradients=good.gradients[:4] + b"\x80\x7f" + good.gradients[6:]),
        ],
    }
    assert {reason: [send(raw) for raw in each] for reason, each in bad.items()} == {
        reason: [reason] * len(each) for reason, each in bad.items()
    }
    wait_until(lambda: coordinator.status().rejected == {f"update_{reason}": len(each) for reason, each in bad.items()})
    peer = trainee(coordinator)
    wait_until(lambda: peer.step >= 2)


def test_a_bootstrap_node_passes_the_snapshot_on(sparse_run, machine, join, start_node, tmp_path):
    seed = machine.swarmpulse("bootstrap", "--host_maddrs", LOOPBACK, "--state_dir", "seed")
    coordinator = sparse_run(initial_peers=seed.address, public=True)
    model = Net(seed=1)
    with join([seed.address], client_mode=True) as peer:
        peer.optimizer(model)
    assert same_bits(model, Net().state_dict())
    assert not list(peer.state_dir.glob("downloads*"))

    node = start_node([seed.address], client_mode=True)
    state, fetcher, info = look(node, coordinator, tmp_path / "blobs")
    parts = find_route(fetcher, coordinator.id, state.head, info.size, lambda link: False).snapshot.weights.parts
    coordinator.close()
    (mirrors := Mirrors(node.id, [])).update(state.mirrors, [])
    mirrored = BlobFetcher(node, fetcher.store, lambda: False, mirrors)
    mirrored.fetch(parts, coordinator.id)
    assert mirrored.bytes_received == 4 * info.size
