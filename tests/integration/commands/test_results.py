"""`publish` and `runs`."""

import html
import json
import os
import pty
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from support import FOREIGN_NAMES, HOSTILE_NAMES, lines_with, make_spec, make_status, peer_id, wait_until
from support.families import save_base
from support.hub import serve_hub
from support.tasks import chat_task
from swarmpulse.peers.coordinator.startup.task_start import starting_model
from swarmpulse.peers.publishing.card import model_card
from swarmpulse.schemas.status import PeerStatus
from swarmpulse.schemas.task import TINY_GPT
from swarmpulse.schemas.text import printable


@pytest.fixture
def hub(monkeypatch, tmp_path):
    repositories, created, storage = {}, [], {}
    with serve_hub(repositories, created, storage) as endpoint:
        for name, value in {"HF_ENDPOINT": endpoint, "HF_TOKEN": "hf_test", "HF_HOME": tmp_path / "cache"}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        yield repositories, created, storage


def test_names_stay_text_in_the_card():
    names = [printable(each) for each in (*HOSTILE_NAMES, *FOREIGN_NAMES, "a|b", "![x](http://x)", "_a_ www.x.org")]
    peers = [PeerStatus(id=peer_id(n), name=name, state="left", samples_total=n + 1) for n, name in enumerate(names)]
    status = make_status(peers=peers, samples_total=sum(peer.samples_total for peer in peers))
    table = model_card(make_spec(), status, 1, [], []).text.split("| Name |")[1]
    rows = [line.split(" | ") for line in table.strip().splitlines()[2:]]
    assert [html.unescape(row[0][2:]) for row in rows] == names[::-1]
    assert not re.search(r"[][<>`@]|www\.|_a_", table)
    assert sum(float(row[3].strip("% |")) for row in rows) == pytest.approx(100, abs=0.2)


@pytest.mark.slow
def test_a_published_model_is_the_checkpoint_with_its_adapter_merged(coordinate, volunteer, machine, tmp_path, hub):
    coordinator = coordinate(task=chat_task(tmp_path, model={"config": TINY_GPT, "lora": {}}), max_steps=4)
    coordinator.tune(learning_rate=0.004)
    assert volunteer(coordinator, name="ada").wait() and coordinator.wait(60)
    too_late = machine.swarmpulse("tune", "--state_dir", "run", "--learning_rate", 0.5)
    assert too_late.wait() == 0 and "The run has ended" in too_late.err
    flags = ["--state_dir", "run", "--checkpoint", "final", "--output", "out", "--repo", "club/model", "--public"]
    assert "Uploaded the model of step 4" in machine.run("publish", *flags)
    out, tokens = tmp_path / "out", torch.arange(9)[None]
    merged, kept = (AutoModelForCausalLM.from_pretrained(each) for each in (out, tmp_path / "run/checkpoints/final"))
    assert torch.allclose(merged(tokens).logits, kept(tokens).logits, atol=1e-4)
    assert not any("lora" in name for name in merged.state_dict())
    assert starting_model(coordinator._context.spec.task, out)[2].own_weights  # the hub has no base for its adapter
    files = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert hub[0]["club/model"] == files and "adapter/adapter_model.safetensors" in files
    assert hub[1][0].get("visibility") != "private" and not hub[1][0].get("private")
    card = ModelCard.load(out / "README.md").text
    assert "| ada |" in card and ElementTree.parse(out / "loss.svg")
    assert "learning rate 0.004" in card and card.count("Changed on the way") == 1
    for more, problem in (
        (["--output", "out"], "is not empty"),
        (["--output", "o", "--checkpoint", "best"], "task.evaluation"),
    ):
        refused = machine.swarmpulse("publish", "--state_dir", "run", *more)
        assert refused.wait() == 2 and problem in refused.err


@pytest.mark.slow
def test_checkpoints_on_the_way_are_uploaded_as_adapters_and_the_end_as_a_whole_model(machine, tmp_path, hub):
    hub[0]["org/base"] = save_base(tmp_path / "base", "untemplated")
    chat_task(tmp_path)
    task = 'model = { name = "org/base", lora = {} }\ndata = { source = "organiser", files = ["chats.jsonl"] }'
    (tmp_path / "run.toml").write_text(f"[task]\n{task}")
    coordinator = machine.coordinator("--config", "run.toml", "--repo", "club/net", "--checkpoint_every", 9)
    wait_until(lambda: "adapter_model.safetensors" in hub[0].get("club/net", {}))
    assert "model.safetensors" not in hub[0]["club/net"] and b"LoRA adapter for" in hub[0]["club/net"]["README.md"]
    machine.run("stop", "--state_dir", "run")
    assert coordinator.wait() == 0
    assert {"model.safetensors", "Modelfile"} <= hub[0]["club/net"].keys() and "adapter_config.json" not in hub[0][
        "club/net"
    ]
    machine.run("publish", "--state_dir", "run", "--repo", "club/net", "--provisional")
    assert not {"model.safetensors", "config.json", "adapter/adapter_config.json"} & hub[0]["club/net"].keys()


def test_the_coordinator_uploads_each_kept_checkpoint_and_stays_for_the_last(sparse_run, trainee, hub, log):
    def uploaded_step():
        return json.loads(hub[0].get("club/net", {}).get("swarmpulse.json", "{}")).get("step")

    coordinator = sparse_run(repo="club/net", checkpoint_every=1000, max_steps=3)
    wait_until(lambda: uploaded_step() == 0)
    assert trainee(coordinator).wait() and coordinator.wait(90)
    assert uploaded_step() == 3 and len(lines_with(log, "Uploaded the model")) == 2
    assert hub[1][0].get("visibility") == "private" or hub[1][0]["private"]
    assert list(hub[2].values()) == [hub[0]["club/net"]["model.safetensors"]]


UPLOADS = """
import sys
from pathlib import Path
from huggingface_hub import HfApi
from swarmpulse import SwarmpulseError
from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.peers.publishing import upload

upload._MOST_UNDELETED = 2
upload_folder = HfApi.upload_folder
Path("model").mkdir()
for weights in sys.argv[1:]:
    Path("model/model.safetensors").write_text(weights[0])
    HfApi.upload_folder = None if "!" in weights else upload_folder
    try:
        upload.upload(Path("model"), "club/net", "Step", Database(Path()), public=False, provisional="?" in weights)
    except SwarmpulseError as error:
        print(error)
"""


def test_only_weights_that_a_provisional_upload_has_added_are_ever_deleted(machine, hub):
    hub[0]["club/net"] = {"notes.txt": b"mine", "model-00001-of-00002.safetensors": b"stale"}
    assert machine.python("-c", UPLOADS, "a", "a?", "b?", "c?", "c", "d?", "w?!", "x?!", "y?!", "z?!", "e?").wait() == 0
    assert sorted(hub[2].values()) == [b"a", b"c", b"e"]
    assert hub[0]["club/net"] == {"notes.txt": b"mine", "model.safetensors": b"e"}


def test_provisional_uploads_end_where_earlier_ones_cannot_be_deleted(machine):
    with serve_hub(repositories := {}, [], {}, may_delete=False) as endpoint:
        uploads = machine.python(
            "-c", UPLOADS, "a?", "b?", "c?", "d?", "e?", "f", HF_ENDPOINT=endpoint, HF_TOKEN="hf_test"
        )
        assert uploads.wait() == 0 and "still take room" in uploads.err
    assert uploads.out.count("3.00B of earlier checkpoints there could not be deleted") == 1
    assert repositories["club/net"]["model.safetensors"] == b"f"


def test_a_refused_upload_is_told_and_the_run_ends(sparse_run, monkeypatch, log):
    with serve_hub({}) as endpoint:
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        coordinator = sparse_run(repo="club/net")
        coordinator.stop()
        assert coordinator.wait(90) and "Cannot upload to club/net" in lines_with(log, "The upload failed")[0]


def test_runs_lists_all_and_removes_only_what_is_named_idle_and_ours(sparse_run, trainee, machine, tmp_path):
    def listed(*flags):
        return {each["name"]: each for each in json.loads(machine.run("runs", "--json", *flags))}

    coordinator = sparse_run("club", state_dir=None, max_steps=2)
    assert trainee(coordinator).wait() and coordinator.wait(60)
    found = listed()
    assert [(each["role"], each["state"]) for each in found.values()] == [("run", "stopped"), ("peer", "idle")]
    assert "reached step 2" in found["club"]["result"] and found["club"]["size_bytes"] > 50_000
    for name, problem in ("club", "is in use"), ("clu", "Did you mean club"), ("..", "No run or peer"):
        refused = machine.swarmpulse("runs", "--remove", name)
        assert refused.wait() == 2 and problem in refused.err
    coordinator.close()
    unasked = machine.swarmpulse("runs", "--remove", "club")
    assert unasked.wait() == 2 and "Add --yes" in unasked.err and (coordinator.state_dir / "identity.key").exists()
    machine.run("runs", "--remove", "club", "--yes")
    assert list(listed()) == ["peer-1"] and not coordinator.state_dir.exists()

    sparse_run("mine").close()
    (tmp_path / "mine/checkpoints/undone").mkdir()
    (tmp_path / "mine/checkpoints/notes.txt").write_text("the user's own")
    (tmp_path / "mine/run.db").write_text("damaged" * 99)
    assert listed("--state_dir", tmp_path)["mine"]["state"] == "unreadable"
    machine.run("runs", "--state_dir", "mine", "--remove", "mine", "--yes")
    assert [path.name for path in (tmp_path / "mine").rglob("*")] == ["checkpoints", "notes.txt"]


@pytest.mark.parametrize(("answer", "stays"), [("y", False), ("", True), ("no", True), ("\x04", True)])
def test_on_a_terminal_runs_asks_before_it_removes(coordinate, tmp_path, answer, stays):
    coordinate().close()
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    command = [sys.executable, "-m", "swarmpulse", "runs", "--state_dir", tmp_path, "--remove", "run"]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=120, check=False)
    os.close(keyboard)
    os.close(terminal)
    assert "with its key and its model" in result.stdout + result.stderr
    assert (tmp_path / "run").exists() == stays == bool(result.returncode)
