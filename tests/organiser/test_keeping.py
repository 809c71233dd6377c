"""The coordinator's own copies of the model, and what it sees of averaging."""

import json

import torch
from safetensors.torch import load_file

from support import wait_until
from swarmpulse.peers.coordinator.keeper import KEPT
from swarmpulse.swarm.weights import fingerprint

TASK = {"target_batch_size": 32, "timing": {"matchmaking_time": 1, "averaging_timeout": 5}}


def test_invited_peers_average_and_the_coordinator_keeps_their_final_weights(coordinate, averaging, log):
    coordinator = coordinate(task=TASK, checkpoint_every=2, invite_only=True)
    peers = [averaging(coordinator, invitation=coordinator.invite("peer"), client_mode=mode) for mode in (False, True)]
    for peer in peers:
        peer.wait_for("group of 2")
    wait_until(lambda: sum(line.startswith("Kept the model") for line in log) > KEPT)
    assert coordinator.status().flagged == {}
    coordinator.stop()
    assert [peer.wait() for peer in peers] == [0, 0] and coordinator.wait(60)

    folder = coordinator.state_dir / "checkpoints"
    weights, info = load_file(folder / "final/model.safetensors"), (folder / "final/swarmpulse.json").read_text()
    assert fingerprint([weights["weight"], weights["bias"]]) == peers[0].result["weights"] == peers[1].result["weights"]
    assert json.loads(info)["step"] == peers[0].result["step"]
    assert len(list(folder.glob("step-*"))) == KEPT


def test_a_failed_download_disturbs_nothing(coordinate, join, log):
    coordinator = coordinate(task=TASK, checkpoint_every=1)
    peer = join(coordinator)
    optimizer = peer.optimizer(torch.nn.Linear(1, 1))
    optimizer.state_averager.allow_state_sharing = False
    peer.report(step=1, loss=1.0, samples=5)
    wait_until(lambda: any(line.startswith("Could not download the model") for line in log))
    peer.report(step=1, loss=1.0, samples=5)
    wait_until(lambda: coordinator.status().samples_total == 10)
    assert list((coordinator.state_dir / "checkpoints").iterdir()) == []
