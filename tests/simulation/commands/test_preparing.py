"""`init` and `plan`, and the same checks when a coordinator starts."""

import json

import pytest

import swarmpulse
from support import LOOPBACK, lines_with, wait_until
from support.data import write_rows
from support.sparse import row_of
from support.tasks import chat_task
from swarmpulse.peers.cli.preparing import init
from swarmpulse.peers.coordinator.options import load_options
from swarmpulse.peers.planning.plan import make_plan
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.schemas.task import TINY_GPT

SPARSE = {"sync": {"method": "sparse"}}


def test_init_writes_a_config_that_runs_from_anywhere_and_plan_foretells_it(machine, coordinate, volunteer, tmp_path):
    (tmp_path / 'club "data"').mkdir()
    chat_task(tmp_path / 'club "data"')
    machine.run("init", "--data", 'club "data"/*.jsonl', "--config", "club.toml", "--run_id", "run")
    again = machine.swarmpulse("init", "--config", "club.toml")
    assert again.wait() == 2 and "File exists" in again.err
    plan = json.loads(machine.run("plan", "--config", "club.toml", "--json"))
    assert (plan["documents"], plan["tokens"]) == (60, 60 * 37 + 50) and plan["held_out_documents"] == 6
    assert plan["learnt"] == ["the same answer<|endoftext|>"] and plan["learnt"][0] in plan["example"]
    assert not (tmp_path / "state").exists()

    coordinator = coordinate(config=tmp_path / "club.toml", epochs=10**4)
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
    assert "6 documents are held out" in plan.describe() and "a pass takes 9.0 steps" in plan.describe()
    assert "Assistant:\n    \u27e6the same answer<|endoftext|>\u27e7" in plan.describe()


@pytest.mark.parametrize(
    ("targets", "warned"),
    [
        ({"epochs": 15}, False),
        ({"epochs": 16}, True),
        ({"max_steps": 90}, True),
        ({"max_steps": 90, "epochs": 2}, False),
    ],
)
def test_plan_and_the_coordinator_say_when_a_run_passes_over_its_data_absurdly_often(
    coordinate, tmp_path, log, targets, warned
):
    make_plan(load_options({"task": chat_task(tmp_path), **targets}), [])
    coordinate(task=chat_task(tmp_path), **targets)
    assert len(lines_with(log, "passes over its 60 sequences")) == 2 * warned


def initialised(tmp_path, **flags):
    init({"config": tmp_path / "run.toml", **flags})
    options = load_options({"config": tmp_path / "run.toml"})
    (tmp_path / "run.toml").unlink()
    return options


def test_init_sorts_the_files_that_a_shell_has_listed_and_takes_the_organisers_own_choice(tmp_path, capsys):
    train, valid, test = files = [
        write_rows(tmp_path / f"{name}.jsonl", [{"text": f"{name} {n}", "label": n} for n in range(9)])
        for name in ("train", "valid", "test")
    ]
    with pytest.raises(swarmpulse.ConfigError, match="classifier"):
        initialised(tmp_path, data=files)
    options = initialised(tmp_path, data=files, text_field="text")
    assert (options.data_files, options.validation_files) == (
        [train],
        [valid],
    ) and "test.jsonl: left alone" in capsys.readouterr().out
    figures = make_plan(options, []).figures()
    assert (figures["documents"], figures["held_out_documents"], figures["row_types"][str(train)]) == (
        18,
        9,
        {"text": 9},
    )
    assert initialised(tmp_path, data=files, validation=[test], text_field="text").splits() == ([train], [test], [])
    task = {"data": {"source": "organiser", "files": str(train), "validation": str(valid)}}
    assert load_options({"task": task}).task.evaluation


@pytest.mark.parametrize("name", ["./tuned", "tuned", "{}/tuned"])
def test_a_local_model_folder_is_not_blamed_on_the_hub(coordinate, tmp_path, name):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/config.json").write_text('{"_name_or_path": "org/base"}')
    (tmp_path / "run.toml").write_text(f'[task]\nmodel.name = "{name.format(tmp_path)}"')
    for start in coordinate, lambda config: make_plan(load_options({"config": config}), []):
        with pytest.raises(
            swarmpulse.ConfigError, match=r'is a local folder.*"org/base", and add init_from = ".*tuned"'
        ):
            start(config=tmp_path / "run.toml")


def test_plan_counts_a_base_that_comes_from_the_coordinator_and_refuses_another_vocabulary(tmp_path):
    task = chat_task(tmp_path, model={"config": TINY_GPT, "lora": {}})
    blueprint = Blueprint(load_options({"task": task}).task)
    blueprint.base().save_pretrained(tmp_path / "start")
    plans = [make_plan(load_options({"task": task, "init_from": each}), []) for each in (None, tmp_path / "start")]
    assert [each.figures()["download_bytes"] // 4 for each in plans] == [
        0,
        blueprint.parameters + blueprint.trainable_parameters,
    ]
    blueprint.tokenizer.add_tokens(["<boat>"])
    blueprint.tokenizer.save_pretrained(tmp_path / "start")
    with pytest.raises(swarmpulse.ConfigError, match="is not the task's: it has '<boat>' as token 257"):
        make_plan(load_options({"task": task, "init_from": tmp_path / "start"}), [])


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
        ({"epochs": 2}, "--epochs needs sparse rounds"),
        ({"task": {"data": {"source": "files"}}, "epochs": 2}, "data that the coordinator deals"),
        ({"task": {"data": {"validation": 3}}}, "validation takes a list of paths"),
        ({"task": {"data": {"validation": "no.jsonl"}}}, "matches none"),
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


def test_doctor_says_what_the_task_takes(coordinate, machine, tmp_path):
    line = ["doctor", "--initial_peers", *coordinate(task=chat_task(tmp_path)).addresses, "--host_maddrs", LOOPBACK]
    assert "This machine has room for that" in machine.run(*line)
