"""The real libraries, W&B offline, and a webhook on loopback."""

import json
import struct
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest

import swarmpulse
from support import HOSTILE_NAMES, lines_with, make_report, make_status, status_of, wait_until
from swarmpulse.peers.sinks import worker
from swarmpulse.peers.sinks.webhook import Webhook, message

STOCK_NAMES = {"loss", "alive peers", "samples", "performance", "step"}


@pytest.fixture
def chat(stack):
    """It answers with its `codes`, and then with 204."""

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            code = server.codes.pop(0) if server.codes else 204
            code, headers = code if isinstance(code, tuple) else (code, {})
            server.posts += [body] * (code == 204)
            server.calls.append((self.path, time.monotonic()))
            self.send_response(code)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Chat))
    server.posts, server.codes, server.url = [], [], f"http://127.0.0.1:{server.server_port}/secret"
    server.calls = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    return server


def tensorboard_values(folder):
    from tensorboardX.proto.event_pb2 import Event

    (path,) = folder.iterdir()
    raw, values = path.read_bytes(), {}
    while raw:
        (length,) = struct.unpack_from("<Q", raw)
        values |= {each.tag: each.simple_value for each in Event.FromString(raw[12 : 12 + length]).summary.value}
        raw = raw[16 + length :]
    return values


def test_all_three_sinks_get_a_run(machine, chat, train):
    flags = ["--tensorboard_dir", "board", "--wandb_project", "team/test", "--webhook", chat.url, "--max_steps", 100]
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(machine.folder)}
    chat.codes = [503]
    coordinator = machine.coordinator(*flags, **environment)
    loop = train([coordinator.address], name="@everyone")
    loop.wait()
    assert coordinator.wait() == 0 and "fails" not in coordinator.err

    values = tensorboard_values(machine.folder / "board")
    assert values.keys() >= STOCK_NAMES and (values["loss"], values["samples"]) == (2, loop.samples)
    (log,) = machine.folder.glob("run/wandb/offline-run-*/*.wandb")
    assert all(name.encode() in log.read_bytes() for name in STOCK_NAMES)
    assert b"team" in log.read_bytes() and b"team/test" not in log.read_bytes()
    assert b"/secret" not in log.read_bytes()
    (post,) = chat.posts
    assert post["text"] == post["content"] and post["text"].startswith("Run `run` has ended: reached step 100.")
    assert post["allowed_mentions"] == {"parse": []} and "everyone" in post["text"] and "@" not in post["text"]
    assert machine.survivors() == []


def test_a_stall_is_told_before_and_when_it_ends_the_run_but_not_again(coordinate, join, chat, monkeypatch):
    monkeypatch.setattr("swarmpulse.peers.coordinator.recorder.STALL_NOTICE", 0.01)
    coordinator = coordinate(webhook=chat.url, stall_timeout=1, ack_timeout=0)
    join(coordinator).report(step=1, samples=1)
    assert coordinator.wait(60)
    coordinator.close()
    with coordinate(webhook=chat.url, ack_timeout=0) as again:
        assert again.wait(60)
    *notices, end = (post["text"] for post in chat.posts)
    assert notices and all("has made no progress" in text for text in notices) and "has stalled: no progress" in end


def test_names_cannot_mention_link_or_leave_their_code_span():
    for name in HOSTILE_NAMES:
        text = message(worker.SinkUpdate(status_of(make_report(name=name)), "has ended: <@U1> & all"))
        assert text.count("`") == 4 and text.count("\n") == 2 and not set(text) & set("@<>&\x1b")


def test_failing_sinks_are_reported_once_and_the_run_goes_on(coordinate, train, chat, log, tmp_path):
    (tmp_path / "file").touch()
    chat.codes = [404]
    with coordinate(webhook=chat.url, tensorboard_dir=tmp_path / "file/board", max_steps=20) as coordinator:
        assert train(coordinator).wait() == "reached step 20"
    failures = sorted(line for line in log if " fails: " in line)
    assert [line.split(" fails")[0] for line in failures] == ["TensorBoard", "The webhook"]
    assert "404" in failures[1] and "secret" not in failures[1]


def test_a_sink_that_hangs_holds_up_nobody(log, monkeypatch):
    monkeypatch.setattr(worker, "HANG_TIME", 0.01)
    monkeypatch.setattr(worker, "CLOSING_TIME", 0.01)
    released = threading.Event()
    stuck = worker.SinkWorker("The sink", lambda: released.wait() and None)
    wait_until(lambda: stuck.offer(worker.SinkUpdate(make_status())) or lines_with(log, "The sink"))
    stuck.close()
    released.set()
    (line,) = lines_with(log, "The sink")
    assert line.startswith("The sink fails: it hangs.")


def test_a_missing_extra_names_its_install_command(coordinate, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(swarmpulse.ConfigError, match=r'pip install "\.\[wandb\]"'):
        coordinate(wandb_project="test")


@pytest.mark.floors
def test_a_webhook_waits_as_long_as_it_is_told_and_follows_redirects_with_the_message(chat):
    redirects = [(code, {"Location": f"/moved-{code}"}) for code in (301, 302, 303, 307, 308)]
    chat.codes = [(429, {"Retry-After": "0.5"}), (429, {"Retry-After": "1"}), (429, {"Retry-After": "1"}), *redirects]
    Webhook(chat.url).log(worker.SinkUpdate(make_status(), "has ended: done"))
    assert [post["text"].split(".")[0] for post in chat.posts] == ["Run `run` has ended: done"]
    assert chat.calls[-1][0] == "/moved-308" and chat.calls[3][1] - chat.calls[0][1] >= 2.5
    for codes in [(302, {"Location": "/again"})] * 6, [(302, {})], [(302, {"Location": "file:///x"})]:
        chat.codes = codes
        with pytest.raises(OSError, match=r"302|not HTTPS"):
            Webhook(chat.url).log(worker.SinkUpdate(make_status(), "has ended: done"))


def test_a_service_that_is_down_at_the_start_gets_all_that_it_missed(coordinate, train, monkeypatch, log):
    import wandb

    run, is_up = Mock(), threading.Event()
    monkeypatch.setattr(worker, "FIRST_RETRY", 0.01)
    monkeypatch.setattr(worker, "_LONGEST_RETRY", 0.01)
    monkeypatch.setattr(wandb, "init", lambda **_: run if is_up.is_set() else Mock(side_effect=OSError("down"))())
    coordinator = coordinate(wandb_project="test")
    train(coordinator)
    early = wait_until(lambda: coordinator.status().step)
    wait_until(lambda: coordinator.status().step > early + 50)
    is_up.set()
    wait_until(lambda: run.log.call_count)
    assert run.log.call_args_list[0].args[0]["step"] <= early + 50
    assert [line.split()[3] for line in lines_with(log, "Weights & Biases")] == ["fails:", "works"]


def test_an_alert_is_told_once_as_it_begins_and_once_as_it_ends_across_a_restart(machine, coordinate, join, chat):
    rules = ["active_peers < 1 for 0.3s", "accuracy<0.5"]

    def told(count):
        wait_until(lambda: len(chat.posts) >= count)
        return [post["text"].splitlines()[0].replace("\u2039", "<") for post in chat.posts]

    first = machine.coordinator("--alert", rules[0], "--alert", rules[1], "--webhook", chat.url)
    assert told(1) == ["Run `run` has an alert: active_peers < 1 for 0.3s (active_peers is 0)."]
    assert wait_until(lambda: machine.store().alerts) == rules[:1]
    first.popen.terminate()
    first.wait()
    coordinator = coordinate(alert=rules, webhook=chat.url)
    peer = join(coordinator)
    assert "is past the alert: active_peers < 1" in told(2)[1]
    peer.report(step=1, loss=2.0, samples=1)
    peer.report_metrics({"accuracy": 0.25})
    assert told(3)[2].endswith("has an alert: accuracy<0.5 (accuracy is 0.25).")
    peer.report_metrics({"accuracy": 0.75})
    assert "is past the alert: accuracy" in told(4)[3]
    coordinator.close()
    events = map(
        json.loads, machine.run("export", "--state_dir", "run", "--table", "events", "--format", "jsonl").splitlines()
    )
    assert [each["text"].split(":")[0] for each in events if each["kind"] == "alert"] == [
        f"{rule} {change}" for rule in rules for change in ("began", "ended")
    ]
    assert len(chat.posts) == 4
