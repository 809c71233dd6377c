"""`init` and `plan`, and the same checks when a coordinator starts."""

import json

import pytest

import swarmpulse
from support import LOOPBACK, wait_until
from support.hub import serve_hub
from support.sparse import row_of
from support.tasks import chat_task
from swarmpulse.peers.coordinator.options import load_options
from swarmpulse.peers.coordinator.plan import make_plan

SPARSE = {"sync": {"method": "sparse"}}


@pytest.mark.slow
def test_init_writes_a_config_that_runs_from_anywhere_and_plan_foretells_it(machine, coordinate, volunteer, tmp_path):
    (tmp_path / 'club "data"').mkdir()
    chat_task(tmp_path / 'club "data"')
    machine.run("init", "--data", 'club "data"/*.jsonl', "--config", "club.toml", "--run_id", "run")
    again = machine.swarmpulse("init", "--config", "club.toml")
    assert again.wait() == 2 and "File exists" in again.err
    plan = json.loads(machine.run("plan", "--config", "club.toml", "--json"))
    assert (plan["documents"], plan["tokens"]) == (60, 60 * 37 + 50) and "q0" in plan["example"]
    assert not (tmp_path / "state").exists()

    coordinator = coordinate(config=tmp_path / "club.toml", max_steps=10**4)
    peer = volunteer(coordinator)
    wait_until(lambda: coordinator._refresh._keeper._checker.trust.proven)  # a lone newcomer sends twice a step

    def row_after(step):
        return wait_until(lambda: (row := row_of(coordinator, peer)) and (row.step or 0) > step and row)

    first = row_after(coordinator.status().step)
    last = row_after(first.step + 9)
    for counter, name in ("bytes_sent", "upload_bytes_per_step"), ("bytes_received", "download_bytes_per_step"):
        per_step = (getattr(last, counter) - getattr(first, counter)) / (last.step - first.step)
        assert per_step == pytest.approx(plan[name], rel=0.25)
    coordinator.stop("enough", at_step=(end := coordinator.status().step + 10))
    assert peer.wait() == "enough" and coordinator.wait(60) and coordinator.status().step == end


def test_a_planned_pass_leaves_out_what_is_held_out(tmp_path):
    task = chat_task(tmp_path, evaluation={}, target_batch_size=6)
    plan = make_plan(load_options({"task": task}), [])
    assert "about 6 sequences are held out, and a pass takes 9.0 steps" in plan.describe()


@pytest.mark.slow
def test_plan_tries_a_volunteers_files_and_a_checkpoint(machine, tmp_path):
    (tmp_path / "run.toml").write_text('[task]\ndata.source = "files"\nsync.method = "sparse"\n')
    (tmp_path / "own.txt").write_text("an \x1b[2J escape")
    assert "each volunteer's own" in make_plan(load_options({"config": tmp_path / "run.toml"}), []).describe()
    tried, missing = (machine.swarmpulse("plan", *flags) for flags in (["--data", "own.txt"], ["--init_from", "."]))
    assert tried.wait() == 0 and "1 documents" in tried.out and "escape" in tried.out and "\x1b" not in tried.out
    assert missing.wait() == 2 and "holds no safetensors weights" in missing.err


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"task": {"evaluation": {}}}, "task.evaluation needs sparse rounds"),
        (
            {"task": {"model": {"name": "a/b", "lora": {}}, "sync": {"method": "allreduce"}}},
            "task.model.lora needs sparse rounds",
        ),
        ({"init_from": "."}, "--init_from needs sparse rounds"),
        ({"task": SPARSE | {"data": {"source": "organiser"}}}, r"needs task\.data\.files"),
        ({"task": SPARSE | {"data": {"files": ["a"]}}}, 'needs source = "organiser"'),
        ({"task": SPARSE | {"data": {"source": "organiser", "files": 3}}}, "takes a list of paths"),
        ({"task": SPARSE | {"data": {"source": "organiser", "files": "no/*.txt"}}}, "matches none"),
        ({"task": SPARSE | {"data": {"source": "files"}, "evaluation": {}}}, "data that the coordinator has"),
        ({"task": SPARSE, "patience": 3}, r"need task\.evaluation"),
        ({"public": True, "invite_only": True}, "contradict each other"),
        ({"params": []}, "needs model= too"),
        ({"repo": "a/b"}, "needs --checkpoint_every too"),
    ],
)
def test_settings_that_cannot_work_leave_nothing_behind(coordinate, tmp_path, options, problem):
    with pytest.raises(swarmpulse.ConfigError, match=problem):
        coordinate(**options)
    assert not (tmp_path / "run").exists()


def test_a_misspelt_model_starts_no_run(machine, tmp_path):
    (tmp_path / "run.toml").write_text('[task]\nmodel.name = "org/misspelt"\n')
    with serve_hub({}) as endpoint:
        coordinator = machine.coordinator("--config", "run.toml", HF_ENDPOINT=endpoint)
        assert coordinator.wait() == 2 and "Cannot fetch org/misspelt" in coordinator.err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_doctor_says_what_the_task_takes(coordinate, machine, tmp_path):
    line = ["doctor", "--initial_peers", *coordinate(task=chat_task(tmp_path)).addresses, "--host_maddrs", LOOPBACK]
    assert "This machine has room for that" in machine.run(*line)
