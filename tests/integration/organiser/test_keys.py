"""A stranger who knows a run's host, port and peer IDs gets its figures, and nothing else."""

import pytest
import torch
from safetensors.torch import load_file

from support import plain, wait_until
from support.callers import what_it_gets
from support.tasks import chat_task
from swarmpulse.schemas.rounds import DealRequest, RoundPoll, UploadPart
from swarmpulse.swarm.dht import hivemind
from swarmpulse.swarm.dht.download_calls import download_weights
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.run_key import RunKey
from swarmpulse.swarm.rounds.calls import ask_for_deal, poll_round, upload_part
from swarmpulse.swarm.runtime.errors import SwarmpulseError

AVERAGING = {"target_batch_size": 32, "timing": {"matchmaking_time": 1, "averaging_timeout": 5}}


@pytest.mark.parametrize("public", [None, True])
def test_weights_data_and_steps_are_for_those_with_the_line(coordinate, start_node, tmp_path, public):
    coordinator = coordinate(task=chat_task(tmp_path), public=public)
    member, stranger, guesser = (
        start_node(each, client_mode=True) for each in (coordinator.addresses, *[plain(coordinator)] * 2)
    )
    guesser.use_key(RunKey("0" * 32))
    wait_until(lambda: poll_round(member, coordinator.id, RoundPoll()))
    for node, gets in (member, True), (stranger, bool(public)), (guesser, bool(public)):
        answers = [
            poll_round(node, coordinator.id, RoundPoll()),
            ask_for_deal(node, coordinator.id, DealRequest(holding=(), wanted=1)),
            upload_part(node, coordinator.id, UploadPart(upload="0" * 16, size=9, offset=0), b"x", 10),
        ]
        assert [*what_it_gets(node, coordinator, tmp_path / "got"), *map(bool, answers)] == [gets] * 5
    assert (coordinator.addresses == plain(coordinator)) == bool(public)


@pytest.mark.parametrize("kind", ["key", "invitation"])
def test_an_averager_gives_its_weights_only_to_members(coordinate, join, start_node, tmp_path, kind):
    coordinator = coordinate(task=AVERAGING, invite_only=kind == "invitation" or None)
    invitations = [coordinator.invite(name) if kind == "invitation" else None for name in ("peer", "other")]
    model = torch.nn.Linear(4, 1)
    peer = join(coordinator, invitation=invitations[0])
    peer.optimizer(model)
    member = start_node(
        peer.addresses, client_mode=True, invitation=invitations[1] and Invitation.parse(invitations[1])
    )
    layout = member.ask_layout(peer.id)
    download_weights(member, peer.id, layout, tmp_path / "weights", 60)
    assert torch.equal(load_file(tmp_path / "weights")["weight"], model.weight)

    outsiders = [start_node(client_mode=True)]
    outsiders[0].dial_once(plain(peer))
    if kind == "invitation":
        coordinator.revoke("other")
        wait_until(lambda: member.ask_layout(peer.id) is None)
        outsiders.append(member)
    for node in outsiders:
        with pytest.raises(SwarmpulseError, match=r"did not send|reset|IncompleteRead"):
            download_weights(node, peer.id, layout, tmp_path / "stolen", 60)
    assert not (tmp_path / "stolen").exists()


@pytest.mark.slow
@pytest.mark.parametrize("public", [None, True])
def test_a_stock_trainer_shares_weights_and_gradients_only_in_a_public_run(
    coordinate, join, start_plain_node, stack, public
):
    coordinator = coordinate(task=AVERAGING, public=public)
    theirs, ours = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    stranger = hivemind.Optimizer(
        dht=(dht := start_plain_node(coordinator.addresses)),
        run_id="run",
        params=theirs.parameters(),
        optimizer=lambda params: torch.optim.AdamW(params),
        offload_optimizer=True,
        target_batch_size=32,
        averager_opts={"request_timeout": 0.5},
        **AVERAGING["timing"],
    )
    stack.callback(stranger.shutdown)
    wait_until(lambda: dht.get("run_state_averager.all_averagers", latest=True))
    optimizer = join(coordinator).optimizer(ours)
    assert torch.allclose(ours.weight, theirs.weight, atol=1e-4) == bool(public)
    rounds = [each.grad_averager.step(wait=False, timeout=30 if public else 8) for each in (stranger, optimizer)]
    assert [each.exception(60) is None for each in rounds] == [bool(public)] * 2
