"""The coordinator's dashboard as machines see it, and exports."""

import csv
import io
import json
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import suppress
from urllib.parse import quote, urlsplit

import pytest

from support import FOREIGN_NAMES, HOSTILE_NAMES, make_report, need, publish_reports, wait_until
from swarmpulse import ConfigError
from swarmpulse.peers.dashboard.listening import endpoint_of, listen
from swarmpulse.schemas.text import printable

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
    reports = [make_report(total=100 - n, name=name, device=name, at=time.time()) for n, name in enumerate(NAMES)]
    publish_reports(start_node(coordinator.addresses, client_mode=True), *reports)
    wait_until(lambda: api(coordinator, "status")["peers_total"] == len(NAMES))
    return coordinator


def test_status_is_paged_and_searched_and_nothing_can_be_changed(crowded):
    status, url = api(crowded, "status?offset=1&limit=2"), crowded.dashboard_url
    assert status.keys() >= type(crowded.status()).model_fields.keys()
    assert [(peer["rank"], peer["name"]) for peer in status["peers"]] == [(2, NAMES[1]), (3, NAMES[2])]
    assert (status["join_line"], status["stale"], status["progress"]) == (crowded.join_line, False, 0.01)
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
