"""On a real NVIDIA GPU. Elsewhere, other tests cover the same paths with simulated hardware."""

import json

import pytest
import torch

from support import LOOPBACK, wait_until
from swarmpulse.peers.guards import sensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

TASK = {"sequence_length": 32, "target_batch_size": 256, "timing": {"matchmaking_time": 1, "averaging_timeout": 10}}
SMALL_GPU = """
import sys, torch
from swarmpulse.peers.cli.main import main
torch.cuda.set_per_process_memory_fraction(4e8 / torch.cuda.get_device_properties(0).total_memory)
sys.exit(main(sys.argv[1:]))
"""


def test_reporting_does_not_wait_for_the_gpu_and_still_sees_a_nan(coordinate, join):
    good, bad, samples = (torch.tensor(value, device="cuda") for value in (2.5, float("nan"), 8))
    coordinator = coordinate()
    peer = join(coordinator)  # its processes are forked after CUDA has started
    for step in range(1, 21):  # the first copies allocate pinned memory, and that waits
        peer.report(step=step, loss=good, samples=samples)
    torch.cuda.synchronize()
    torch.cuda._sleep(10**10)
    peer.report(step=21, loss=good, samples=samples)
    assert not peer.should_stop() and not torch.cuda.current_stream().query()
    wait_until(lambda: (coordinator.status().loss, coordinator.status().samples_total) == (2.5, 168))
    peer.report(step=22, loss=bad, samples=samples)
    wait_until(peer.should_stop)
    assert (peer.exit_code, peer.should_save) == (4, False)


def test_both_sensors_agree_and_heat_pauses_a_peer(coordinate, train):
    held = torch.zeros(1, device="cuda")
    name, celsius = sensors._driver_name(held.device.index), sensors.hottest_gpu(None)
    assert 10 < celsius < 110
    assert abs(sensors._from_nvml(name) - sensors._from_nvidia_smi()[name]) <= 5
    coordinator = coordinate()
    loop = train(coordinator, max_gpu_temp=celsius - 8)
    wait_until(lambda: [peer.state for peer in coordinator.status().peers] == ["paused"])
    coordinator.stop("enough")
    assert (loop.wait(), loop.step) == ("enough", 0)


def test_peers_of_every_precision_and_device_end_with_equal_weights(coordinate, machine):
    coordinator = coordinate(task=TASK, checkpoint_every=10**6)
    kinds = {"auto": [], "half": ["--precision", "float16", "--duty_cycle", 0.5], "cpu": ["--device", "cpu"]}
    common = ["peer", "--initial_peers", *coordinator.addresses, "--host_maddrs", LOOPBACK, "--train_on_battery"]
    peers = [machine.swarmpulse(*common, "--state_dir", name, *flags) for name, flags in kinds.items()]
    wait_until(lambda: sum(bool(peer.samples_per_second) for peer in coordinator.status().peers) == 3)
    first = coordinator.status().step
    wait_until(lambda: coordinator.status().step >= first + 15)
    assert coordinator.status().loss < 5
    assert sorted(peer.device for peer in coordinator.status().peers) == [torch.cuda.get_device_name()] * 2 + ["cpu"]
    coordinator.stop()
    assert [peer.wait() for peer in peers] == [0] * 3 and coordinator.wait(60)
    saved = [
        *machine.folder.glob("*/checkpoints/*/latest/*pulse.json"),
        machine.folder / "run/checkpoints/final/swarmpulse.json",
    ]
    assert len(saved) == 4 and len({json.loads(path.read_text())["fingerprint"] for path in saved}) == 1
    assert (machine.survivors(), machine.litter()) == ([], [])


def test_a_batch_that_does_not_fit_is_halved(coordinate, machine):
    coordinator = coordinate(task={"sequence_length": 512, "target_batch_size": 512}, max_steps=2)
    flags = ["--initial_peers", *coordinator.addresses, "--host_maddrs", LOOPBACK, "--batch_size", 512]
    peer = machine.python("-c", SMALL_GPU, "peer", *flags, "--train_on_battery")
    assert peer.wait() == 0
    assert "Out of memory, so the micro-batch is now 256" in peer.err and "Saved step 2" in peer.err
