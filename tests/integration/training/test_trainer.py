"""`swarmpulse peer`, with real models."""

import json
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import LOOPBACK, METHODS, example_config, wait_until


def start_peer(machine, through, name, *flags):
    return machine.swarmpulse(*through.join_arguments(), "--host_maddrs", LOOPBACK, "--state_dir", name, *flags)


def checkpoint(machine, name):
    (latest,) = machine.folder.glob(f"{name}/checkpoints/*/latest")
    assert len(list(latest.parent.iterdir())) == 2  # the link, and the one folder that it leads to
    return latest, json.loads((latest / "swarmpulse.json").read_text())


def loss_on(folder, text):
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss.item()


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_example_run_resumes_and_a_second_peer_joins_through_the_first(machine, method):
    coordinator = machine.coordinator("--config", example_config(machine.folder, method))
    first = start_peer(machine, coordinator, "first")
    wait_until(lambda: (machine.store().step or 0) >= 8)
    first.popen.send_signal(signal.SIGTERM)
    assert first.wait() == 143
    folder, saved = checkpoint(machine, "first")
    sentence = "the value of the expression is an object"
    loss_before = loss_on(folder, sentence)
    assert loss_before < 5  # it starts at log(257), which is 5.55

    first = start_peer(machine, coordinator, "first", "--batch_size", "32")
    first.wait_for(f"which holds step {saved['step']}.")
    first.wait_for("Training")
    # A sparse run's coordinator may have closed a step with the work that the peer sent as it left.
    assert any(f"from step {saved['step'] + more}." in first.err for more in range(3 if method == "sparse" else 1))
    second = start_peer(machine, first, "second")
    second.wait_for("Training")
    assert "from step 0" not in second.err
    wait_until(lambda: all(peer.samples_per_second for peer in machine.store().peers))
    machine.run("stop", "--state_dir", "run")
    assert [each.wait() for each in (first, second, coordinator)] == [0, 0, 0]
    assert checkpoint(machine, "first")[1] == checkpoint(machine, "second")[1]
    assert loss_on(folder, sentence) < loss_before
    assert len(machine.store().peers) == 2
    assert (machine.survivors(), machine.litter()) == ([], [])


@pytest.mark.slow
def test_a_pretrained_hub_model_on_the_volunteers_own_files(machine):
    (machine.folder / "run.toml").write_text(
        'max_steps = 2\n[task]\nsequence_length = 16\ntarget_batch_size = 4\nmodel.name = "distilbert/distilgpt2"\n'
        'data.source = "files"\noptimizer.learning_rate = 1e-4\n'
    )
    sentence = "The swarm hums quietly through the night."
    (machine.folder / "own.jsonl").write_text(json.dumps({"text": sentence}) + "\n")
    coordinator = machine.coordinator("--config", "run.toml")
    without_data = start_peer(machine, coordinator, "peer")
    assert without_data.wait() == 2
    assert "Name text or JSON Lines files with --data" in without_data.err
    peer = start_peer(machine, coordinator, "peer", "--data", "own.jsonl", "--batch_size", "2")
    assert (peer.wait(300), coordinator.wait()) == (0, 0)
    folder, saved = checkpoint(machine, "peer")
    assert saved["step"] == 2
    assert loss_on(folder, sentence) < loss_on("distilbert/distilgpt2", sentence)
