"""Evaluation, tuning, adapters and starting from a checkpoint, on a tiny model."""

import json
import signal

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import lines_with, wait_until
from support.tasks import chat_task
from swarmpulse.peers.coordinator.store.history_store import HistoryStore


def evaluations(coordinator):
    points = HistoryStore(coordinator._context.database).points()
    return {point.step: point.eval_loss for point in points if point.eval_loss is not None}


@pytest.mark.slow
def test_a_frozen_evaluation_holds_up_no_step_and_each_is_charted_at_its_own(coordinate, volunteer, tmp_path):
    task = chat_task(tmp_path, evaluation={"every": 4}, optimizer={"learning_rate": 0.003})  # at which no loss rises
    coordinator = coordinate(task=task, max_steps=10, eval_device="cpu")
    process = psutil.Process(wait_until(lambda: coordinator._refresh._keeper._evaluator._process._process).pid)
    process.send_signal(signal.SIGSTOP)
    assert volunteer(coordinator).wait() == "reached step 10" and not coordinator.wait(0)
    process.send_signal(signal.SIGCONT)
    assert coordinator.wait(90)
    losses, status = evaluations(coordinator), coordinator.status()
    assert list(losses) == [0, 4, 8, 10] and losses[10] == status.eval_loss < losses[0] - 1
    assert status.eval_perplexity == pytest.approx(torch.tensor(losses[10]).exp().item())

    best = coordinator.state_dir / "checkpoints/best"
    assert json.loads((best / "swarmpulse.json").read_text())["step"] == min(losses, key=losses.get) == 10
    tokenizer = AutoTokenizer.from_pretrained(best)
    chat = [{"role": "user", "content": "q33"}, {"role": "assistant", "content": "the same answer"}]
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids[:, :-1]
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < tokens.shape[1] - 16, -100)
    assert AutoModelForCausalLM.from_pretrained(best)(tokens, labels=labels).loss.item() == pytest.approx(
        losses[10], rel=0.1
    )
    coordinator.close()
    assert not process.is_running()


def test_a_failing_evaluation_is_told_and_the_run_still_ends(coordinate, tmp_path, log):
    coordinator = coordinate(task=chat_task(tmp_path, evaluation={}), eval_device="abacus")
    coordinator.stop()
    assert coordinator.wait(90) and "abacus" in lines_with(log, "Step 0 was not evaluated")[0]
