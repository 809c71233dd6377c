"""The real libraries, W&B offline, and a webhook on loopback."""

import json
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import swarmpulse
from support import HOSTILE_NAMES, make_report, make_status, status_of, wait_until
from swarmpulse.peers.sinks import outlet
from swarmpulse.peers.sinks.webhook import message

STOCK_NAMES = {"loss", "alive peers", "samples", "performance", "step"}


@pytest.fixture
def chat(stack):
    """It answers with its `codes`, and then with 204."""

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            code = server.codes.pop(0) if server.codes else 204
            server.posts += [body] * (code == 204)
            self.send_response(code)
            self.end_headers()

    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Chat))
    server.posts, server.codes, server.url = [], [], f"http://127.0.0.1:{server.server_port}/secret"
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
    flags = ["--tensorboard_dir", "board", "--wandb_project", "test", "--webhook", chat.url, "--max_steps", 100]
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
        text = message(outlet.Reading(status_of(make_report(name=name)), "has ended: <@U1> & all"))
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
    monkeypatch.setattr(outlet, "HANG_TIME", 0.01)
    monkeypatch.setattr(outlet, "CLOSING_TIME", 0.01)
    released = threading.Event()
    stuck = outlet.Outlet("The sink", lambda: released.wait() and None)
    wait_until(lambda: stuck.offer(outlet.Reading(make_status())) or log)
    stuck.close()
    released.set()
    assert len(log) == 1 and log[0].startswith("The sink fails: it hangs.")


def test_a_missing_extra_names_its_install_command(coordinate, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(swarmpulse.ConfigError, match=r'pip install "\.\[wandb\]"'):
        coordinate(wandb_project="test")
