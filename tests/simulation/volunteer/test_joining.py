"""Each way in which a join goes wrong has its own message, or mends itself."""

import json

import pytest

import swarmpulse
from support import peer_id, plain, wait_until

A, B = (f"/ip4/127.0.0.1/tcp/3133{number}/p2p/{peer_id(number)}" for number in (1, 2))


def test_a_dead_seed_is_named_and_a_late_one_is_waited_for(coordinate, join, machine, log):
    dead, late = coordinate("dead"), coordinate()
    dead.close()
    assert join(dead.addresses + late.addresses).run_id == "run"
    assert any(line.startswith(f"Joined without {plain(dead)[0]}: its port is closed") for line in log)
    late.close()
    peer = machine.loop(late.addresses, join_timeout="2m")
    peer.wait_for("Trying again for up to 120 s")
    late = coordinate(max_steps=3)
    assert (peer.wait(), peer.result["reason"]) == (0, "reached step 3")


def test_a_live_identity_is_refused_but_a_restart_after_a_kill_keeps_its_totals(coordinate, join, machine, tmp_path):
    coordinator = coordinate()
    first = machine.loop(coordinator.addresses, state_dir=str(tmp_path / "first"))
    wait_until(lambda: coordinator.status().samples_total)
    for key in tmp_path / "first/identity.key", coordinator.state_dir / "identity.key":
        with pytest.raises(swarmpulse.JoinError, match="A live peer already uses the identity"):
            join(coordinator, identity_path=key, state_dir=tmp_path / "copy")
    first.popen.kill()
    first.wait()
    again = join(coordinator, state_dir=tmp_path / "first")
    wait_until(lambda: [peer.state for peer in coordinator.status().peers] == ["syncing"])
    before = coordinator.status().samples_total
    again.report(step=1, samples=5)
    wait_until(lambda: coordinator.status().samples_total == before + 5)
    assert before > 0 and [peer.id for peer in coordinator.status().peers] == [again.id]


def test_a_peer_whose_seed_is_gone_comes_back_through_a_neighbour(coordinate, join, tmp_path):
    coordinator = coordinate()
    seed = join(coordinator)
    with join(seed, state_dir=tmp_path / "peer") as peer:
        wait_until(
            lambda: plain(coordinator)[0] in json.loads((peer.state_dir / "node.json").read_text())["neighbours"]
        )
    seed.close()
    assert join(seed, state_dir=tmp_path / "peer").id == peer.id
