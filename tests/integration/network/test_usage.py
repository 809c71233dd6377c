"""What real peers say about their time, their machines and their failures, and what the run makes of it."""

import time

import pytest

import swarmpulse
from support import LOOPBACK, wait_until
from support.reporting import says
from support.sparse import row_of
from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.loop import sensors, vitals


def test_a_plain_loop_reports_its_device_memory_version_connection_and_rests(coordinate, train, machine):
    coordinator = coordinate()
    says(coordinator, "Step 1 waits for a peer to join.")
    busy, resting = train(coordinator), train(coordinator, client_mode=True, duty_cycle=0.2)
    wait_until(lambda: (row := row_of(coordinator, resting)) and (row.resting_share or 0) > 0.7)
    says(coordinator, "compute limits the run")
    rows = {row["id"]: row for row in machine.status("--initial_peers", *coordinator.addresses)["peers"]}
    first, second = rows[busy.peer.id], rows[resting.peer.id]
    assert (first["device"], first["version"], first["computing_share"]) == ("cpu", swarmpulse.__version__, 1)
    assert (first["connection"], second["connection"]) == ("direct", "client")
    assert first["bytes_sent"] > 0 and first["bytes_received"] > 0
    assert first["memory_bytes"] > 10**8 and first["gpu_memory_bytes"] is first["gpu_temperature"] is None
    assert "compute limits the run" in " ".join(machine.run("status", "--state_dir", "run").split())


def test_a_gpu_in_use_is_named_with_its_memory_and_temperature(coordinate, train, monkeypatch):
    monkeypatch.setattr(sensors, "gpus_in_use", lambda: [1])
    monkeypatch.setattr(sensors, "hottest_gpu", lambda devices: 71.0)
    monkeypatch.setattr(vitals, "describe", lambda device: f"GPU number {device.index}")
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda index: 5 * 10**9)
    coordinator = coordinate()
    loop = train(coordinator)
    row = wait_until(lambda: (row := row_of(coordinator, loop)) and row.device and row.gpu_temperature and row)
    assert (row.device, row.gpu_memory_bytes, row.gpu_temperature) == ("GPU number 1", 5 * 10**9, 71)


@pytest.mark.slow
def test_all_reduce_counts_its_bytes_holds_its_caps_and_names_the_peer_that_others_wait_for(coordinate, machine):
    coordinator = coordinate(task={"target_batch_size": 64, "timing": {"matchmaking_time": 1, "averaging_timeout": 30}})
    began = time.monotonic()
    for name, seconds in ("quick", 0.1), ("slow", 5):
        machine.python("-c", ALL_REDUCE, coordinator.addresses[0], name, seconds)
    wait_until(lambda: sum((peer.bytes_received or 0) > 400_000 for peer in coordinator.status().peers) == 2)
    assert all(
        0 < peer.bytes_sent < 125_000 * (time.monotonic() - began) + 10**5 for peer in coordinator.status().peers
    )
    assert any(peer.transferring_share for peer in coordinator.status().peers)
    says(coordinator, "slow limits the run: the others wait")


ALL_REDUCE = f"""
import sys, time, torch, swarmpulse
torch.manual_seed(0)
model, has_met = torch.nn.Linear(150, 150), False
with swarmpulse.join(sys.argv[1], name=sys.argv[2], host_maddrs="{LOOPBACK}", max_upload=1, max_download=2) as peer:
    optimizer = peer.optimizer(model, batch_size_per_step=8)
    while not peer.should_stop():
        model(torch.randn(8, 150)).square().mean().backward()
        has_met |= optimizer.group_size == 2
        time.sleep(float(sys.argv[3]) if has_met else 0.3)
        optimizer.step()
        optimizer.zero_grad()
        peer.report(step=optimizer.local_epoch, samples=8)
"""


def test_a_peer_that_fails_says_why_with_or_without_a_with_block(coordinate, join, machine):
    coordinator = coordinate()
    script = f"import swarmpulse; swarmpulse.join({coordinator.addresses}, name='bo', host_maddrs='{LOOPBACK}'); 1 / 0"
    bare = machine.python("-c", script)
    with pytest.raises(RuntimeError), join(coordinator, name="ada"):
        raise RuntimeError("CUDA out of memory")
    with join(coordinator, name="cy") as diverging:
        diverging.report(step=3, loss=float("nan"))
    assert bare.wait() == 1

    def failures():
        return {each.text for each in HistoryStore(coordinator._context.database).events() if each.kind == "failed"}

    wait_until(lambda: len(failures()) == 3)
    assert failures() == {
        "ada left (failed): training raised RuntimeError: CUDA out of memory",
        "bo left (failed): training raised ZeroDivisionError: division by zero",
        "cy left (diverged): the loss or the weights were not finite at step 3",
    }
