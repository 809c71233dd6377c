"""A mistake gets one clear line and exit code 2, before anything starts."""

import sqlite3

import pytest

from support import ROOT, peer_id, wait_until
from swarmpulse import ConfigError
from swarmpulse.peers.cli.main import main
from swarmpulse.peers.coordinator.options import load_options
from swarmpulse.peers.coordinator.store.database import Database

ADDRESS = f"/ip4/127.0.0.1/tcp/1/p2p/{peer_id(1)}"
RUN = "coordinator --run_id r --host_maddrs /ip4/127.0.0.1/tcp/0"


@pytest.fixture
def refusal(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("swarmpulse.peers.cli.main._prepare_process", lambda saves_first: None)

    def refusal(*arguments):
        before = set(tmp_path.iterdir())
        assert main(arguments) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        assert set(tmp_path.iterdir()) == before
        return err

    return refusal


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("coordinater", "invalid choice"),
        (f"{RUN} --max_step 5", "did you mean --max_steps"),
        (f"{RUN} --max-steps five", "--max_steps: 'five'"),
        (f"{RUN} --max_steps 0", "greater than or equal to 1"),
        (f"{RUN} --max_steps", "expected one argument"),
        (f"{RUN} --target_loss nan", "finite"),
        (f"{RUN} --time_limit 4x", "--time_limit: '4x' is not a duration"),
        (f"{RUN} --time_limit 5 --pre_terminate_time 10", "leaves nothing of --time_limit"),
        (f"{RUN} --pre_terminate_time 10", "Give --time_limit too"),
        (f"{RUN} --stall_timeout 5 --report_period 10", "at least twice --report_period"),
        (f"{RUN} --announce_maddrs /ip4/127.0.0.1/tcp/0", "needs the real port"),
        (f"{RUN} --config missing.toml", "Cannot read"),
        (f"{RUN} --config ~run.toml", "Cannot read"),
        (f"peer --initial_peers {ADDRESS} --active_hours night", "like 22:00-07:00"),
        (f"peer --initial_peers {ADDRESS} --duty_cycle 50", "less than or equal to 1"),
        (f"peer --initial_peers {ADDRESS} --resume_gpu_temp 90", "needs a max_gpu_temp above it"),
        ("peer --initial_peers @missing.txt", "Cannot read"),
        ("coordinator --run_id r --initial_peers=", "empty"),
        ("bootstrap --initial_peers ,", "empty"),
        ("coordinator", "Add --run_id"),
        ("coordinator --experiment_prefix ../x", "--run_id: '../x'"),
        ("peer", "--initial_peers is required"),
        ("peer --initial_peers=", "empty"),
        ("peer --initial-peers 127.0.0.1:31337", "/ip4/127.0.0.1/tcp/31337/p2p/ID"),
        (f"peer --initial_peers {ADDRESS} --coordinator me", "not a coordinator's ID"),
        (f"peer --initial_peers {ADDRESS} --data missing.txt", "is not a file"),
        (f"peer --initial_peers {ADDRESS} --device tpu9", "--device 'tpu9' cannot be used"),
        (f"{RUN} --dashboard everywhere", "is not HOST:PORT"),
        (f"{RUN} --dashboard 203.0.113.5:8765", "no address of this machine"),
        (f"{RUN} --webhook hooks.example.invalid/secret", "--webhook: it is not a URL"),
        (f"{RUN} --webhook https://me:secret@example.invalid/", "a user name or password"),
        ("export --format xlsx", "'csv' or 'jsonl'"),
        ("status", "Which run?"),
        ("status --state_dir nowhere", "There is no run in"),
        ("stop --state_dir nowhere", "There is no run in"),
    ],
)
def test_flags(refusal, command, advice):
    assert advice in refusal(*command.split())


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ("max_step = 5", "run.toml: max_step is not a setting. Did you mean max_steps?"),
        ("time_limit = 4h", "Text and durations need quotes"),
        ("[task]\nmax_steps = 5", "task.max_steps is not a setting"),
        ("[task.optimizer]\nlearning_rat = 0.1", "Did you mean learning_rate?"),
        ("[task.optimizer]\nschedule = 'cosine'", "needs task.optimizer.total_steps, --max_steps or --epochs"),
        ("[task]\ncompression = 'zip'", "'float16'"),
        ("[task.timing]\nmatchmaking_time = 90", "must be longer"),
        ("[task.model]\nname = '/etc/model'", "never a path"),
        ("[task.model]\nname = '../model'", "never a path"),
        ("[task.model.config]\nmodel_type = 'gtp2'", "Did you mean gpt2?"),
        ("[task.model.config]\nmodel_type = 'gpt2'\nn_layers = 2", "Did you mean n_layer?"),
        ("[task.model.config]\nmodel_type = 'gpt2'\nn_embd = 65", "cannot be built"),
        ("[task.model.config]\nmodel_type = 'gpt2'\nauto_map = {}", "could make a volunteer run code"),
        ("[task.model.config]\nmodel_type = 'gpt2'\nattn_implementation = 'a/b'", "could make a volunteer run code"),
        ("[task.model]\nname = 'distilbert/distilgpt2'\nconfig.n_layr = 2", "Did you mean n_layer?"),
        ("[task.data]\nsource = 'dataset'\nname = 'text'", "needs a full hub `name`"),
        ("[task.data]\nsource = 'files'\nname = 'notes.txt'", "volunteers name their own files"),
    ],
)
def test_config_files(refusal, tmp_path, config, advice):
    (tmp_path / "run.toml").write_text(config)
    assert advice in refusal(*RUN.split(), "--config", "run.toml")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    example = ROOT / "examples/run.toml"
    (tmp_path / "run.toml").write_text(example.read_text(), encoding=encoding, newline=newline)
    options = [
        load_options({"config": path}).model_dump(exclude={"config"}) for path in (example, tmp_path / "run.toml")
    ]
    assert options[0] == options[1]


def test_flags_override_the_config_and_bare_numbers_take_their_units():
    given = {"max_steps": "1e3", "time_limit": "30", "stall_timeout": "30"}
    options = load_options({"config": ROOT / "examples/run.toml"} | given)
    assert (options.max_steps, options.time_limit, options.stall_timeout, options.run_id) == (1000, 1800, 30, "my-run")


def test_a_damaged_or_newer_database_is_named_and_kept(tmp_path):
    path = tmp_path / "run.db"
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(ConfigError, match=r"run\.db is damaged"):
        Database(tmp_path)
    assert path.read_bytes() == b"not a database" * 100
    path.unlink()
    sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(ConfigError, match=r"format 99.*Upgrade"):
        Database(tmp_path)


def test_a_resumed_run_refuses_what_would_split_it(coordinate, join, tmp_path):
    with coordinate() as coordinator:
        join(coordinator).report(step=1, samples=1)
        wait_until(lambda: coordinator.status().samples_total)
        with pytest.raises(ConfigError, match="Another swarmpulse is using"):
            coordinate()
    with pytest.raises(ConfigError, match="holds the run run"):
        coordinate("other", state_dir=coordinator.state_dir)
    with pytest.raises(ConfigError, match=r"The task differs .*: task\.seed was 0 and is now 1\. Restore"):
        coordinate(task={"seed": 1})
    with pytest.raises(ConfigError, match="peers obey only that key"):
        coordinate(identity_path=tmp_path / "new.key")
    assert join(coordinate(max_steps=7)).spec.max_steps == 7


@pytest.mark.parametrize(
    "command", ["--help", "peer --help", "peer --initial_peers x", "status --state_dir run --json"]
)
def test_quick_commands_do_not_import_torch(machine, coordinate, command):
    if "status" in command:
        coordinate()
    process = machine.python("-X", "importtime", "-m", "swarmpulse", *command.split())
    assert process.wait() == (2 if command.endswith(" x") else 0)
    imported = {line.split("|")[-1].strip() for line in process.err.splitlines()}
    assert "argparse" in imported and "torch" not in imported
