"""Each way in which a join goes wrong has its own message, or mends itself."""

import socket
import time
from contextlib import closing

import pytest

import swarmpulse
from support import LOOPBACK, peer_id, plain
from swarmpulse.peers.doctor import examine
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.swarm.protocol.addresses import port_of

A, B = (f"/ip4/127.0.0.1/tcp/3133{number}/p2p/{peer_id(number)}" for number in (1, 2))


@pytest.mark.parametrize(
    "pasted",
    [
        f"swarmpulse peer --initial_peers {A} {B}",
        f"12:00:01 INFO    Visible multiaddrs: {A} {B}",
        f"[<Multiaddr {A}>, <Multiaddr {B}>]",
        f"try ({A}) and/or `{B}`.",
        f'initial_peers = [\n  "{A}",\n  "{B}",\n]',
    ],
)
def test_addresses_are_found_in_a_log_a_chat_or_a_config(pasted):
    assert PeerOptions.parse({"initial_peers": pasted}).initial_peers == [A, B]


def test_a_pasted_pin_is_not_dropped_silently():
    with pytest.raises(swarmpulse.ConfigError, match="Give --coordinator separately"):
        PeerOptions.parse({"initial_peers": f"{A} --coordinator {peer_id(3)}"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_addresses_come_from_a_file_or_the_environment(tmp_path, monkeypatch, encoding):
    file = tmp_path / "peers.txt"
    file.write_text(f"# seeds\n{A}\n\n{B}  # spare\n# {A[:-3]}\n", encoding=encoding, newline="\r\n")
    for given in file, str(file), [f"@{file}"]:
        assert PeerOptions.parse({"initial_peers": given}).initial_peers == [A, B]
    monkeypatch.setenv("SWARMPULSE_INITIAL_PEERS", f"{A},{B}")
    assert PeerOptions.parse({}).initial_peers == [A, B]
    assert PeerOptions.parse({"initial_peers": B}).initial_peers == [B]
    monkeypatch.setenv("SWARMPULSE_INITIAL_PEERS", " ")
    with pytest.raises(swarmpulse.ConfigError, match="SWARMPULSE_INITIAL_PEERS: it is empty"):
        swarmpulse.coordinate("run", host_maddrs=LOOPBACK)


def test_a_wrong_peer_id_a_busy_port_and_an_unknown_run_each_say_so(coordinate, join):
    coordinator = coordinate()
    (address,) = coordinator.addresses
    with pytest.raises(swarmpulse.JoinError, match=r"another peer ID answers at that port\. Ask for a fresh join line"):
        join(address.replace(coordinator.id, swarmpulse.swarm.protocol.identity.Identity().id), join_timeout="1h")
    with pytest.raises(swarmpulse.ConfigError, match=f"Port {port_of(address)} is already in use.*--host_maddrs"):
        swarmpulse.join(address, host_maddrs=address.split("/p2p/")[0])
    with pytest.raises(swarmpulse.JoinError, match=r"no run rum\. They offer: --run_id run"):
        join(address, run_id="rum")


def test_a_clock_that_is_off_is_shown_with_its_offset(start_plain_node, join, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hivemind.dht.protocol.get_dht_time", lambda: time.time() - 10)
        seed = start_plain_node()
    with pytest.raises(swarmpulse.JoinError, match=r"clock is 10 s ahead of.*NTP"):
        join(seed, run_id="run", join_timeout="1h")


def test_the_join_line_carries_the_announced_port(coordinate, join):
    with socket.create_server(("127.0.0.1", 0)) as forwarder:
        outside = f"/ip4/127.0.0.1/tcp/{forwarder.getsockname()[1]}"
        peer = join(coordinate(public=True), announce_maddrs=outside)
    assert peer.join_line == f"swarmpulse peer --initial_peers {outside}/p2p/{peer.id}"


def test_a_daemon_that_cannot_run_is_named(join, monkeypatch):
    monkeypatch.setattr("swarmpulse.swarm.dht.hivemind.p2p.p2p_daemon.P2PD_FILENAME", "config.yml")
    with pytest.raises(swarmpulse.JoinError, match=r"daemon cannot run on this machine: .*Permission denied"):
        join(A)


WINDOWS = """
import sys
sys.modules["triton"] = None  # it comes with the CUDA build on Linux alone
import psutil, torch, transformers, lightning, loguru, platformdirs
transformers.TrainerCallback
sys.platform = "win32"
for name in "fcntl", "resource", "hivemind", "uvloop":
    sys.modules[name] = None
import swarmpulse
from swarmpulse.peers.cli.main import main
swarmpulse.setup_logging()
with swarmpulse.TerminateOnNaNCallback() as nan, swarmpulse.TimeoutTerminateCallback() as clock:
    assert nan.should_stop(float("nan")) and not clock.should_stop()
sys.exit(main(["peer", "--initial_peers", sys.argv[1], "--device", "cpu"]))
"""


def test_on_windows_the_message_names_wsl2_and_guards_and_logging_work(machine):
    process = machine.python("-c", WINDOWS, A)
    assert process.wait() == 3
    assert "Stopping: the loss" in process.err
    assert process.err.splitlines()[-1].startswith("swarmpulse: hivemind does not run on native Windows. Install WSL2")


def verdicts(**flags):
    return [(each.topic, each.verdict) for each in examine({"host_maddrs": LOOPBACK, "device": "cpu"} | flags)]


def test_the_doctor_gives_a_verdict_on_each_thing(coordinate, join, machine, tmp_path):
    coordinator = coordinate()
    topics = ["arguments", "seed", "clock", "reachability", "run", "version", "task", "identity", "device", "sensors"]
    assert verdicts(initial_peers=coordinator.addresses) == [(topic, "ok") for topic in topics]
    with closing(coordinate("gone")) as gone:
        join(coordinator, state_dir=tmp_path / "busy")
    found = verdicts(initial_peers=gone.addresses + coordinator.addresses, state_dir=tmp_path / "busy", device="tpu9")
    assert [each for each in found if each[1] != "ok"] == [("seed", "warn"), ("identity", "FAIL"), ("device", "FAIL")]
    assert ("run", "FAIL") in verdicts(initial_peers=coordinator.addresses, run_id="rum")
    assert verdicts(initial_peers="127.0.0.1:1")[0] == ("arguments", "FAIL")
    doctor = machine.swarmpulse("doctor", "--initial_peers", *gone.addresses, "--host_maddrs", LOOPBACK)
    assert doctor.wait() == 3
    assert f"FAIL seed         {plain(gone)[0]}: its port is closed. Check that it is running" in doctor.out
