"""What travels in a sparse run, who may have it, and what is refused."""

import secrets

import pytest
import torch

from support import LOOPBACK, wait_until
from support.sparse import Net, same_bits
from support.vectors import as_update
from swarmpulse.schemas.rounds import RoundPoll, UploadPart
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher, FetchFailed
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.rounds.calls import poll_round, upload_part
from swarmpulse.swarm.rounds.chain.catch_up import fetch_info, find_route
from swarmpulse.swarm.rounds.updates import Update, pack_update


def look(node, coordinator, folder):
    state = wait_until(lambda: poll_round(node, coordinator.id, RoundPoll()))
    fetcher = BlobFetcher(node, BlobStore(folder), lambda: False)
    return state, fetcher, fetch_info(fetcher, coordinator.id, state.head)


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


def test_in_an_invite_only_run_only_members_get_weights(sparse_run, start_node, trainee, tmp_path):
    coordinator = sparse_run(invite_only=True)
    member = trainee(coordinator, Net(seed=1), invitation=coordinator.invite("ada"))
    wait_until(lambda: member.step >= 2)
    digest = member.peer._link.participant._sync._replica.link.digest
    observer = start_node(coordinator.addresses, True, Invitation.parse(coordinator.invite("eve", observer=True)))
    stranger = start_node(client_mode=True)
    stranger.call_on(coordinator.addresses)
    for node in observer, stranger:
        assert node.hello(coordinator.id) is not None
        assert poll_round(node, coordinator.id, RoundPoll()) is None
        with pytest.raises(FetchFailed):
            BlobFetcher(node, BlobStore(tmp_path / "blobs"), lambda: False).fetch([digest], coordinator.id)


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
    mirrored = BlobFetcher(node, fetcher.store, lambda: False, lambda: state.mirrors)
    mirrored.fetch(parts, coordinator.id)
    assert mirrored.bytes_received == 4 * info.size


def test_a_download_resumes_and_a_damaged_part_is_fetched_again(sparse_run, start_node, join, tmp_path):
    coordinator = sparse_run(model=Net(width=1024))
    folder = tmp_path / "peer/downloads"
    state, fetcher, info = look(start_node(coordinator.addresses, client_mode=True), coordinator, folder)
    parts = find_route(fetcher, coordinator.id, state.head, info.size, lambda link: False).snapshot.weights.parts
    fetcher.fetch(parts[:12], coordinator.id)
    (folder / parts[3]).write_bytes(b"as a power cut leaves it")
    model = Net(seed=1, width=1024)
    with join(coordinator, state_dir=folder.parent) as peer:
        peer.optimizer(model)
    assert same_bits(model, Net(width=1024).state_dict())
    (row,) = wait_until(lambda: [each for each in coordinator.status().peers if each.state == "left"])
    assert row.bytes_received < 4 * info.size / 2
