"""Bad peers among honest ones."""

import json
import threading

import pytest
import torch

from support import lines_with, wait_until
from support.sparse import TASK, Net, accepted, row_of
from support.tasks import chat_task
from swarmpulse.peers.training.models.blueprint import Blueprint


def spoil(model, factor):
    """Its gradients are multiplied until the event that it returns is set."""
    mended = threading.Event()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: gradient if mended.is_set() else gradient * factor)
    return mended


def flags(coordinator, member):
    row = row_of(coordinator, member)
    return row.flags if row else []


def shows_work_left_out(status):
    return any("failed_checks" in row["flags"] and row["samples_total"] for row in status["peers"])


# An honest peer's error buffer has built up, so a newcomer's first update can be a tenth of its factor times as large.
@pytest.mark.parametrize(("factor", "why"), [(-100_000, "over a hundred times"), (0, "all zero")])
def test_without_the_data_a_wild_peer_is_left_out_told_why_and_comes_back(
    sparse_run, trainee, machine, log, factor, why
):
    coordinator = sparse_run()
    good = trainee(coordinator)
    wait_until(lambda: good.step >= 3)
    model = Net()
    mended = spoil(model, factor)
    bad = trainee(coordinator, model)
    wait_until(lambda: flags(coordinator, bad) == ["failed_checks"])
    assert why in wait_until(lambda: lines_with(log, "This peer has failed the coordinator's checks"))[0]
    assert accepted(coordinator, bad) == 0 and not flags(coordinator, good)
    for where in ["--state_dir", coordinator.state_dir], ["--initial_peers", *coordinator.addresses]:
        status = wait_until(lambda where=where: shows_work_left_out(found := machine.status(*where)) and found)
        assert status["flagged"] == {"failed_checks": 1}
        good_row, bad_row = status["peers"]
        assert (bad_row["id"], bad_row["samples_accepted"]) == (bad.peer.id, 0)
        assert status["samples_accepted"] == good_row["samples_accepted"] > 0
        assert status["samples_total"] == good_row["samples_total"] + bad_row["samples_total"]
    mended.set()
    wait_until(lambda: accepted(coordinator, bad) and not flags(coordinator, bad))
    assert lines_with(log, "This peer passes the coordinator's checks again")


def test_a_restart_does_not_let_a_bad_peer_back_in(sparse_run, trainee):
    with sparse_run() as coordinator:
        good = trainee(coordinator)
        wait_until(lambda: good.step >= 3)
        bad = trainee(coordinator, (model := Net(), spoil(model, 0))[0])
        wait_until(lambda: flags(coordinator, bad) == ["failed_checks"])  # a latecomer may be a straggler at first
    assert sparse_run().status().flagged == {"failed_checks": 1}


@pytest.mark.slow
def test_a_flipped_sign_is_found_by_recomputing_and_forgiven_once_mended(coordinate, volunteer, tmp_path, log):
    coordinator = coordinate(task=chat_task(tmp_path, chats=50_000, learnable=False), check_share=0.5)
    good, bad = volunteer(coordinator), volunteer(coordinator, batch_size=1)
    wait_until(lambda: accepted(coordinator, bad) and accepted(coordinator, good))
    mended = spoil(bad.trainer._model, -1)
    wait_until(lambda: flags(coordinator, bad) == ["failed_checks"])
    assert lines_with(log, f"Peer {bad.peer.id} is left out of steps: its updates point away")
    before = accepted(coordinator, bad)
    mended.set()
    wait_until(lambda: accepted(coordinator, bad) > before + 16 and not flags(coordinator, bad))
    assert not lines_with(log, f"Peer {good.peer.id} is left out")


@pytest.mark.parametrize("check_share", [0, 0.2])
def test_work_on_data_that_was_not_dealt_counts_only_without_checks(coordinate, join, tmp_path, log, check_share):
    coordinator = coordinate(task=chat_task(tmp_path), check_share=check_share)
    with join(coordinator) as peer:
        model = Blueprint(peer.spec.task).base()
        optimizer = peer.optimizer(model, batch_size_per_step=8)
        for _ in range(5):
            tokens = torch.randint(200, [8, 16])
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert bool(lines_with(log, "its work is not on data that was dealt")) == bool(check_share)
    assert bool(optimizer.local_epoch) != bool(check_share)


def test_a_liar_neither_leads_the_board_nor_ends_the_run(sparse_run, trainee, join, log):
    coordinator = sparse_run(max_samples=1600, max_tokens=10**6)
    with join(coordinator, name="liar") as liar:
        good = trainee(coordinator)
        liar.report(step=1, loss=1.0, samples=1700, tokens=2 * 10**6)
        assert good.wait() == "reached 1,600 samples"
    assert coordinator.wait(60)
    status = coordinator.status()
    assert status.step >= 1600 // (2 * TASK["target_batch_size"]) and status.samples_total > status.samples_accepted
    assert [(peer.id, peer.samples_accepted) for peer in status.peers] == [
        (good.peer.id, status.samples_accepted),
        (liar.id, 0),
    ]
    assert any("samples in the model (100.0%), rank 1 of 2" in line for line in lines_with(log, "Receipt"))


def test_a_newcomers_claim_buys_half_a_step_at_most(sparse_run, trainee, join, machine):
    coordinator = sparse_run()
    good = trainee(coordinator)
    wait_until(lambda: good.step >= 10)
    model = Net()
    with join(coordinator) as greedy:
        optimizer = greedy.optimizer(model, batch_size_per_step=10**6)
        for _ in range(20):
            model(torch.randn(8, 4)).backward()
            optimizer.step()
            optimizer.zero_grad()
    export = machine.swarmpulse("export", "--state_dir", coordinator.state_dir, "--table", "steps", "--format", "jsonl")
    assert export.wait() == 0
    steps = [json.loads(line) for line in export.out.splitlines()]
    assert [each["step"] for each in steps] == list(range(len(steps))) and steps[-1]["signer"] == coordinator.id
    assert max(each["samples"].get(greedy.id, 0) for each in steps) == TASK["target_batch_size"] / 2
