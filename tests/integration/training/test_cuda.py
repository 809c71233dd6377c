"""On a real NVIDIA GPU. Elsewhere, other tests cover the same paths with simulated hardware."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from support import LOOPBACK, METHODS, wait_until
from swarmpulse.peers.loop import sensors
from swarmpulse.peers.training.memory import footprint
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.peers.training.objectives.sft import NextToken
from swarmpulse.schemas.task import Task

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


@pytest.mark.parametrize("method", METHODS)
def test_peers_of_every_precision_and_device_end_with_equal_weights(coordinate, machine, method):
    coordinator = coordinate(task=TASK | {"sync": {"method": method}}, checkpoint_every=10**6)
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


def test_adapters_train_on_a_frozen_base_in_half_precision_within_the_estimate(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
    config = {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True, **sizes}
    blueprint = Blueprint(Task.model_validate({"model": {"config": config, "lora": {}}, "sequence_length": 512}))
    with torch.device("cuda"):
        base = AutoModelForCausalLM.from_config(blueprint.config, dtype=torch.bfloat16)
    model = blueprint.with_adapters(base).train()
    blueprint.task = blueprint.task.model_copy(
        update={"model": blueprint.task.model.model_copy(update={"name": "a/b"})}
    )
    for checkpointing in False, True:
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", torch.bfloat16):
            loss = NextToken(Task()).loss(model, np.ones((1, 512), np.int32), torch.device("cuda"))
        loss.backward()
        peak = torch.cuda.max_memory_allocated()
        print(checkpointing, peak, footprint(blueprint, torch.bfloat16).total(1, checkpointing=checkpointing))
        assert peak == pytest.approx(
            footprint(blueprint, torch.bfloat16).total(1, checkpointing=checkpointing), rel=0.25
        )
        base.gradient_checkpointing_enable({"use_reentrant": False})
    assert peak < 5e9


@pytest.mark.parametrize("eval_device", ["cpu", "cuda"])
def test_checks_pass_for_every_precision_and_device(coordinate, machine, eval_device):
    coordinator = coordinate(task=TASK | {"sync": {"method": "sparse"}}, eval_device=eval_device, check_share=1)
    kinds = {"auto": [], "half": ["--precision", "float16"], "cpu": ["--device", "cpu"]}
    common = ["peer", "--initial_peers", *coordinator.addresses, "--host_maddrs", LOOPBACK, "--train_on_battery"]
    for name, flags in kinds.items():
        machine.swarmpulse(*common, "--state_dir", name, *flags)
    trust = coordinator._refresh._keeper._checker.trust
    wait_until(lambda: sum(len(each.alignments) >= 30 for each in list(trust.histories.values())) == 3)
    assert len(trust.proven) == 3 and all(all(each.witnesses) for each in list(trust.histories.values()))
