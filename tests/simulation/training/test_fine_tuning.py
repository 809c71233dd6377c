"""Evaluation, tuning, adapters and starting from a checkpoint, on a tiny model."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import swarmpulse
from support import lines_with, wait_until
from support.sparse import kept
from support.tasks import chat_task
from swarmpulse.peers.coordinator.startup.task_start import starting_model
from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.training import trainer
from swarmpulse.schemas.task import TINY_GPT, Task

LORA = {"config": TINY_GPT, "lora": {"rank": 2, "alpha": 8, "target_modules": ["c_attn", "c_fc"]}}
TOKENS = torch.arange(10)[None]


def logits_of(folder):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder).eval()(TOKENS).logits


def test_a_run_stops_on_held_out_loss_and_keeps_its_best_through_a_ruin(coordinate, volunteer, tmp_path):
    coordinator = coordinate(task=chat_task(tmp_path, evaluation={"every": 5}), target_eval_loss=3, patience=3)
    wait_until(lambda: coordinator.status().held_out)
    assert volunteer(coordinator).wait().startswith("reached a held-out loss") and coordinator.wait(60)
    best = coordinator.status().held_out.best_step
    coordinator.tune(learning_rate=1)
    coordinator.extend(target_eval_loss=-1)
    assert volunteer(coordinator).wait() == f"the held-out loss has not improved since step {best}"
    assert json.loads((coordinator.state_dir / "checkpoints/best/swarmpulse.json").read_text())["step"] == best


def test_tuning_changes_the_next_steps_and_outlasts_the_old_config(sparse_run, trainee, machine):
    coordinator = sparse_run()
    peer = trainee(coordinator)
    coordinator.pause()
    told = machine.run(
        "tune", "--state_dir", "run", "--learning_rate", 1e-9, "--target_batch_size", 80, "--reason", "calm"
    )
    assert "learning_rate 0.003 to 1e-09, target_batch_size 32 to 80: calm" in told
    wait_until(lambda: peer.optimizer.param_groups[0]["lr"] == 1e-9)
    coordinator.close()

    again = sparse_run()
    assert again._context.spec.task.tunables == {"learning_rate": 1e-9, "target_batch_size": 80}
    assert any("calm" in each.text for each in HistoryStore(again._context.database).events())
    step, samples = peer.step, sum(each.samples_accepted for each in again.status().peers)
    before = kept(again.state_dir, "latest")["out.weight"]
    again.resume()
    wait_until(lambda: peer.step >= step + 3)
    assert torch.allclose(peer.model.out.weight, before, atol=1e-6)
    again.tune(learning_rate=0.01, target_batch_size=8)
    wait_until(lambda: not torch.allclose(peer.model.out.weight, before, atol=1e-3))
    wait_until(lambda: sum(each.samples_accepted for each in again.status().peers) >= samples + 3 * 80)


def test_tuning_is_refused_where_it_would_not_be_obeyed(coordinate):
    coordinator = coordinate()
    for wishes, problem in ({}, "Give --learning_rate"), ({"learning_rate": 0.1}, "Only a sparse run"):
        with pytest.raises(swarmpulse.ConfigError, match=problem):
            coordinator.tune(**wishes)


def test_new_runs_start_from_weights_and_from_adapters(coordinate, volunteer, tmp_path, log):
    def run(name, model, init_from):
        """Its logits at step 0, and its last checkpoint."""
        with coordinate(name, task=chat_task(tmp_path, model=model), init_from=init_from, max_steps=3) as coordinator:
            latest = coordinator.state_dir / "checkpoints/latest"
            wait_until(latest.exists)
            at_first = logits_of(latest)
            peer = volunteer(coordinator)
            assert peer.wait() and coordinator.wait(60)
        assert torch.equal(logits_of(peer.trainer._checkpoints.latest), logits_of(latest))
        assert not torch.allclose(at_first, logits_of(latest), atol=1e-3)
        return at_first, latest

    _, last = run("whole", {"config": TINY_GPT}, None)
    for name, model in ("adapted", LORA), ("continued", LORA), ("merged", {"config": TINY_GPT}):
        at_first, latest = run(name, model, last if name != "merged" else last.parents[1])
        assert torch.allclose(at_first, logits_of(last), atol=1e-4)
        assert (latest / "adapter_model.safetensors").exists() == ("lora" in model)
        last = latest
    assert len(lines_with(log, "Training 2,304 parameters")) == 2
    with pytest.raises(swarmpulse.ConfigError, match="has another shape"):
        run("other", {"config": TINY_GPT | {"n_embd": 32}}, last)


@pytest.mark.parametrize("variant", [{"use_rslora": True}, {"use_dora": True}, {"alpha_pattern": {"c_fc": 1}}])
def test_other_kinds_of_adapter_are_merged_as_they_were_trained(tmp_path, variant):
    task = Task(model=LORA, sync={"method": "sparse"})
    base = starting_model(Task(model={"config": TINY_GPT}), None)[0]
    base.save_pretrained(tmp_path)
    shape = {"r": 2, "lora_alpha": 8, "target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**shape, **variant, init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    start, merged = starting_model(task, tmp_path)[0].state_dict(), adapted.merge_and_unload().state_dict()
    assert all(torch.allclose(start[name], merged[name], atol=1e-6) for name in merged if "c_fc" in name)


def test_adapters_train_with_checkpointing_and_a_peer_resumes_from_its_own(
    coordinate, volunteer, tmp_path, log, monkeypatch
):
    monkeypatch.setattr(trainer, "device_memory", lambda device, cap: 1)
    coordinator = coordinate(task=chat_task(tmp_path, model=LORA))
    first = volunteer(coordinator)
    wait_until(lambda: (coordinator.status().step or 0) >= 3)
    first.close()
    coordinator.pause()
    second = volunteer(coordinator)
    assert second.trainer._base.transformer.h[0].gradient_checkpointing
    assert lines_with(log, "Resumed from") and not lines_with(log, "snapshot")
    assert any(
        each.any() for name, each in second.trainer._shared.named_parameters() if ".h.0." in name and "lora_B" in name
    )
