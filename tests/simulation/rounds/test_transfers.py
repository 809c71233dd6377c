"""What travels in a sparse run, who may have it, and what is refused."""

import pytest

from support import wait_until
from support.callers import look
from support.sparse import Net, same_bits
from swarmpulse.schemas.rounds import RoundPoll
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher, FetchFailed
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.rounds.calls import poll_round
from swarmpulse.swarm.rounds.chain.catch_up import find_route


def test_in_an_invite_only_run_only_members_get_weights(sparse_run, start_node, trainee, tmp_path):
    coordinator = sparse_run(invite_only=True)
    member = trainee(coordinator, Net(seed=1), invitation=coordinator.invite("ada"))
    wait_until(lambda: member.step >= 2)
    digest = member.peer._link.participant._sync._replica.link.digest
    observer = start_node(coordinator.addresses, True, Invitation.parse(coordinator.invite("eve", observer=True)))
    stranger = start_node(client_mode=True)
    stranger.dial_once(coordinator.addresses)
    for node in observer, stranger:
        assert node.hello(coordinator.id) is not None
        assert poll_round(node, coordinator.id, RoundPoll()) is None
        with pytest.raises(FetchFailed):
            BlobFetcher(node, BlobStore(tmp_path / "blobs"), lambda: False).fetch([digest], coordinator.id)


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
