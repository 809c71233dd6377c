"""Containers, schedulers and desktops. Each limit is real, in a namespace or a process of the test's own."""

import os
import shutil
import sys

import pytest
import torch

from support import LOOPBACK, METHODS, need, wait_until
from swarmpulse.peers.loop import sensors

TIMING = {"matchmaking_time": 1, "averaging_timeout": 5}
MODEL = "torch.nn.Sequential(*(torch.nn.Linear({0}, {0}) for _ in range({1})))"
SCRIPT = f"""
import sys, torch, swarmpulse
model = eval(sys.argv[2])
try:
    with swarmpulse.join(sys.argv[1], host_maddrs="{LOOPBACK}") as peer:
        optimizer = peer.optimizer(model, batch_size_per_step=8)
        while not peer.should_stop():
            model(torch.randn(8, model[0].in_features)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            peer.report(step=optimizer.local_epoch, samples=8)
except swarmpulse.ConfigError as error:
    sys.exit(str(error))
"""
SMALL_SHM = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"', "sh"]


def files_limit(count):
    return ["sh", "-c", f'ulimit -n {count} && exec "$@"', "sh"]


@pytest.fixture
def train_under(machine, coordinate):
    def train_under(wrapper, method, width, depth, **environment):
        source = MODEL.format(width, depth)
        model = eval(source, {"torch": torch}) if method == "sparse" else None
        coordinator = coordinate(task={"target_batch_size": 16, "timing": TIMING}, model=model, max_steps=2)
        peer = machine.start(*wrapper, sys.executable, "-c", SCRIPT, coordinator.addresses[0], source, **environment)
        peer.wait()
        assert "Traceback" not in peer.err
        return peer

    return train_under


@pytest.mark.parametrize(
    ("supplies", "expected"),
    [
        ({}, None),
        ({"BAT0": "type=Battery status=Discharging", "AC": "type=Mains online=0"}, True),
        ({"CMB0": "type=Battery status=Full", "ADP1": "type=Mains online=1"}, False),
        ({"BAT0": "type=Battery status=Discharging", "ucsi": "type=USB online=1"}, False),
    ],
)
def test_a_wireless_mouse_is_not_the_machines_battery(monkeypatch, tmp_path, supplies, expected):
    mouse = {"hidpp_battery_0": "type=Battery scope=Device status=Discharging online=1 capacity=55"}
    for name, attributes in (mouse | supplies).items():
        (tmp_path / name).mkdir()
        for attribute in attributes.split():
            (tmp_path / name / attribute.split("=")[0]).write_text(attribute.split("=")[1] + "\n")
    monkeypatch.setattr(sensors, "POWER_SUPPLIES", tmp_path)
    assert sensors.on_battery() is expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "depth", "trains"), [("sparse", 13, True), ("allreduce", 13, False), ("allreduce", 8, True)]
)
def test_dockers_shared_memory_suffices_or_is_named(train_under, method, depth, trains):
    need(os.geteuid() == 0, "root")
    peer = train_under(SMALL_SHM, method, 1000, depth)
    assert (peer.wait() == 0) == trains == ("--shm-size" not in peer.err)


@pytest.mark.slow
def test_doctor_checks_the_shared_memory(machine, coordinate):
    need(os.geteuid() == 0, "root")
    coordinator = coordinate(
        task={
            "model": {"config": {"model_type": "gpt2", "n_layer": 4, "n_embd": 512, "n_head": 8}},
            "sync": {"method": "allreduce"},
        }
    )
    flags = ["--initial_peers", *coordinator.addresses, "--host_maddrs", LOOPBACK]
    doctor = machine.start(*SMALL_SHM, sys.executable, "-m", "swarmpulse", "doctor", *flags)
    assert doctor.wait() == 2 and "--shm-size" in doctor.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "depth", "trains"), [("sparse", 270, True), ("allreduce", 270, False), ("allreduce", 215, True)]
)
def test_many_tensors_fit_the_limit_of_open_files_or_it_is_named(train_under, method, depth, trains):
    peer = train_under(files_limit(1024), method, 4, depth)
    assert (peer.wait() == 0) == trains == ("ulimit -n" not in peer.err)


@pytest.mark.parametrize("method", [pytest.param(METHODS[0], marks=pytest.mark.slow), METHODS[1]])
def test_a_schedulers_long_tmpdir_works_and_stays_empty(train_under, tmp_path, method):
    (folder := tmp_path / ("scratch-" * 16)).mkdir()
    assert train_under([], method, 4, 1, TMPDIR=str(folder)).wait() == 0
    wait_until(lambda: not [each for each in folder.iterdir() if not each.name.startswith("torchinductor")])


NAME_SERVER = f"""
import socket, threading, dns.message, dns.rrset, swarmpulse
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))

def serve():
    for _ in range(1000):
        question, asker = server.recvfrom(4096)
        reply = dns.message.make_response(dns.message.from_wire(question))
        reply.flags |= dns.flags.RA
        if (name := reply.question[0].name).to_text() == "_dnsaddr.run.test.":
            reply.answer.append(dns.rrset.from_text(name, 60, "IN", "TXT", f'"dnsaddr={{address}}"'))
        server.sendto(reply.to_wire(), asker)

threading.Thread(target=serve, daemon=True).start()
with swarmpulse.coordinate("run", host_maddrs="{LOOPBACK}", dashboard="off") as run:
    address, key = run.addresses[0].split("/key/")
    by_name = f"/dnsaddr/run.test/p2p/{{run.id}}/key/{{key}}"
    with swarmpulse.join(by_name, host_maddrs="{LOOPBACK}", join_timeout=20) as peer:
        print("joined", peer.spec.run_id)
"""


@pytest.mark.slow
def test_a_dnsaddr_leads_into_the_run(machine):
    need(os.geteuid() == 0 and shutil.which("ip"), "root and iproute2")
    (machine.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    setup = 'ip link set lo up && mount --bind resolv.conf /etc/resolv.conf && exec "$@"'
    process = machine.start("unshare", "--mount", "--net", "sh", "-c", setup, "sh", sys.executable, "-c", NAME_SERVER)
    assert process.wait() == 0 and "joined run" in process.out
