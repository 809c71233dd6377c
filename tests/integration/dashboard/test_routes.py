"""The coordinator's dashboard as machines see it, and exports."""

import csv
import io
import json
import shutil
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from contextlib import suppress
from urllib.parse import quote, urlsplit

import pytest

from support import FOREIGN_NAMES, HOSTILE_NAMES, PATIENCE, lasting_report, need, publish_reports, wait_until
from swarmpulse import ConfigError
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.listening import endpoint_of, listen

NAMES = HOSTILE_NAMES + FOREIGN_NAMES


def get(url, method="GET"):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, method=method), timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def api(coordinator, route):
    code, body = get(f"{coordinator.dashboard_url}api/{route}")
    assert code == 200
    return json.loads(body)


@pytest.fixture
def crowded(coordinate, start_node):
    coordinator = coordinate(dashboard="127.0.0.1:0", max_steps=100)
    reports = [lasting_report(total=100 - n, name=name, device=name) for n, name in enumerate(NAMES)]
    publish_reports(start_node(coordinator.addresses, client_mode=True), *reports)
    wait_until(lambda: api(coordinator, "status")["peers_total"] == len(NAMES))
    return coordinator


def test_status_is_paged_and_searched_and_nothing_can_be_changed(crowded):
    status, url = api(crowded, "status?offset=1&limit=2"), crowded.dashboard_url
    assert status.keys() >= type(crowded.status()).model_fields.keys()
    assert [(peer["rank"], peer["name"]) for peer in status["peers"]] == [(2, NAMES[1]), (3, NAMES[2])]
    assert (status["join_line"], status["stale"], status["progress"]) == (None, False, 0.01)
    for wanted, name in ("ZOE", FOREIGN_NAMES[0]), (FOREIGN_NAMES[1], FOREIGN_NAMES[1]), ("%s", NAMES[5]):
        assert name in [peer["name"] for peer in api(crowded, f"status?q={quote(wanted)}")["peers"]]
    assert api(crowded, "status?only=flagged")["peers_matching"] == 0

    crowded.pause("lunch")
    wait_until(lambda: [each["text"] for each in api(crowded, "history")["decisions"]] == ["pause: lunch"])
    wait_until(lambda: api(crowded, "history?last=60")["active_peers"][-1] == len(NAMES))
    assert {"coordinator", "joined", "decision"} == {each["kind"] for each in api(crowded, "events")["events"]}

    for route in "status?limit=100000", "status?offset=-1", "history?last=nan", "history?spans=x":
        assert get(f"{url}api/{route}")[0] == 400
    assert [get(url + path)[0] for path in ("healthz", "run.db", "..%2f..%2fapp.py", "../app.py")] == [
        200,
        404,
        404,
        404,
    ]
    assert get(f"{url}api/status", "POST")[0] == get(url, "PUT")[0] == 405


def test_metrics_pass_promtool_and_name_no_peer(crowded):
    need(shutil.which("promtool"), "promtool")
    _, text = get(f"{crowded.dashboard_url}metrics")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    assert f'swarmpulse_peers{{run_id="run",state="training"}} {len(NAMES)}.0' in text
    assert "script" not in text and "12D3" not in text and "eval_loss" not in text


def test_exports_of_a_live_run_keep_text_as_text(crowded, machine):
    def export(*flags, **environment):
        process = machine.swarmpulse("export", "--state_dir", "run", *flags, **environment)
        assert process.wait() == 0
        return process.out

    rows = list(csv.DictReader(io.StringIO(export("--table", "peers", PYTHONIOENCODING="ascii"))))
    assert [row["name"].removeprefix("'") for row in rows] == list(map(printable, NAMES))
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    assert [int(row["samples_total"]) for row in rows] == list(range(100, 100 - len(NAMES), -1))
    lines = export("--table", "peers", "--format", "jsonl").splitlines()
    assert [json.loads(line)["name"] for line in lines] == list(map(printable, NAMES))

    wait_until(lambda: api(crowded, "history")["active_peers"][-1] == len(NAMES))
    *_, last = csv.DictReader(io.StringIO(export()))
    assert (last["loss"], last["eval_loss"], last["active_peers"]) == ("2.0", "", str(len(NAMES)))
    events = list(csv.DictReader(io.StringIO(export("--table", "events"))))
    assert events and not any(row["text"].startswith(tuple("=+-@")) for row in events)
    assert "\x1b" not in (table := machine.run("status", "--state_dir", "run")) and "[red]x" in table


def test_stuck_readers_and_a_frozen_or_dead_dashboard_delay_no_decision(coordinate, join, stack):
    coordinator = coordinate(dashboard="127.0.0.1:0", max_samples=10)
    peer, address = join(coordinator), urlsplit(coordinator.dashboard_url)
    for request in [
        b"GET /api/status HTTP/1.1\r\n",
        b"GET /uplot/uPlot.iife.min.js HTTP/1.1\r\nHost: x\r\n\r\n" * 50,
    ] * 20:
        stack.enter_context(socket.create_connection((address.hostname, address.port))).sendall(request)
    assert api(coordinator, "status")["state"] == "running"
    server = coordinator._dashboard._process
    server.send_signal(signal.SIGSTOP)
    peer.report(step=1, samples=10)
    wait_until(peer.should_stop)
    server.kill()

    def is_back():
        with suppress(OSError):
            return api(coordinator, "status")["state"] == "stopped"

    wait_until(is_back)
    coordinator.close()
    listen(address.netloc).close()


def test_a_busy_default_port_is_not_fatal_but_a_chosen_one_is(coordinate, tmp_path):
    with listen(None) as first, listen(None) as second:
        assert endpoint_of(first) != endpoint_of(second) and endpoint_of(second).startswith("127.0.0.1:")
        with pytest.raises(ConfigError, match="the port is in use"):
            coordinate(dashboard=endpoint_of(first))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_idle_connections_make_room_and_time_out(coordinate, stack):
    coordinator = coordinate(dashboard="127.0.0.1:0")
    address = urlsplit(coordinator.dashboard_url)
    idle = [stack.enter_context(socket.create_connection((address.hostname, address.port))) for _ in range(520)]
    idle[-1].sendall(b"GET / HT")
    assert api(coordinator, "status")["state"] == "running"
    for each in idle:
        each.settimeout(PATIENCE)
        with suppress(ConnectionResetError):
            assert each.recv(1) == b""


@pytest.mark.floors
def test_32_custom_metrics_reach_the_row_the_history_the_exports_and_prometheus(coordinate, join, machine):
    coordinator = coordinate(dashboard="127.0.0.1:0")
    peer = join(coordinator)
    names = [f"{number:02}/".ljust(32, "x") for number in range(31)] + ["loss"]
    for step in 1, 2:
        metrics = {name: (number + step) / 3 for number, name in enumerate(names)}
        peer.report_metrics(metrics)
        peer.report(step=step, loss=2.0, samples=1)
        wait_until(lambda step=step: step in api(coordinator, "history")["step"])
    with pytest.raises(ValueError, match="up to 32 metrics"):
        peer.report_metrics({"one_more": 1})

    status = machine.status("--state_dir", "run")
    assert status["user_metrics"] == status["peers"][0]["user_metrics"] == metrics
    assert api(coordinator, "status")["peers"][0]["user_metrics"] == metrics
    curve = api(coordinator, "history")["metrics"]["loss"]
    assert (curve["step"][:2], curve["value"][:2]) == ([1, 2], [32 / 3, 11])
    assert api(coordinator, f"history?peer={peer.id}")["samples"][-1] == 2
    *_, last = csv.DictReader(io.StringIO(machine.run("export", "--state_dir", "run")))
    assert last["loss"] == "2.0" and {name: float(last[f"user/{name}"]) for name in names} == metrics
    rows = machine.run("export", "--state_dir", "run", "--table", "metrics", "--format", "jsonl").splitlines()
    assert [row["value"] for row in map(json.loads, rows) if row["name"] == "loss"] == [32 / 3, 11]
    _, text = get(f"{coordinator.dashboard_url}metrics")
    assert 'swarmpulse_user_metric{name="loss",run_id="run"} 11.0' in text and 'activity="computing"' in text
    need(shutil.which("promtool"), "promtool")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_the_page_gets_the_task_with_its_present_learning_rate(coordinate):
    task = {"optimizer": {"learning_rate": 0.01, "warmup_steps": 10}, "target_batch_size": 64}
    shown = api(coordinate(dashboard="127.0.0.1:0", task=task), "status")["task"]
    assert (shown["model"], shown["data"]) == ("a new gpt2", "the built-in text")
    assert (shown["learning_rate"], shown["step"]) == ("0.001 now, of 0.01 (warm-up)", "64 samples, by all-reduce")


def test_one_persons_machines_share_a_row_by_proof_and_not_by_name(coordinate, join, start_node, machine, tmp_path):
    coordinator = coordinate(dashboard="127.0.0.1:0")
    laptop, desktop = (join(coordinator, name=name, volunteer_key=tmp_path / "ada.key") for name in ("ada", "ada 2"))
    laptop.report(step=1, samples=40)
    desktop.report(step=1, samples=30)
    proof = wait_until(lambda: coordinator._context.database.ledger().latest_report(laptop.id)).volunteer
    others = [lasting_report(name="ada", total=50), lasting_report(total=5, volunteer=proof)]
    publish_reports(start_node(coordinator.addresses, client_mode=True), *others)
    wait_until(lambda: api(coordinator, "status")["samples_total"] == 125)
    rows = api(coordinator, "status?shared=true")["peers"]
    assert [(row["rank"], row["credit"], row["machines"]) for row in rows] == [(1, 70, 2), (2, 50, 1), (3, 5, 1)]
    assert [row["samples_total"] for row in api(coordinator, "status")["peers"]] == [50, 40, 30, 5]
    assert [each["id"] for each in api(coordinator, f"peer?id={desktop.id}")["machines"]] == [laptop.id, desktop.id]
    wait_until(lambda: (own := desktop.standing) and (own.rank, own.share, own.machines) == (1, 70 / 125, 2))
    assert "ada +1" in machine.run("status", "--state_dir", "run")
