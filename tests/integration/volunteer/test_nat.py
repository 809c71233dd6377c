"""Behind a real NAT rule."""

import os
import subprocess
import sys

import pytest

from support import METHODS, example_config, wait_until
from support.internet import SERVER, can_build, internet
from swarmpulse.swarm.protocol.addresses import peer_id_in

pytestmark = pytest.mark.skipif(not can_build() and "CI" not in os.environ, reason="needs root, iproute2 and nftables")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_peers_behind_nat_train_are_counted_and_obey(machine, stack, method):
    server, router, laptop = stack.enter_context(internet())
    command = [sys.executable, "-m", "swarmpulse"]
    flags = [
        "--config",
        example_config(machine.folder, method),
        "--run_id",
        "run",
        "--state_dir",
        "run",
        "--max_steps",
        "1e6",
    ]
    coordinator = machine.start(*server, *command, "coordinator", *flags)
    assert coordinator.address.startswith(f"/ip4/{SERVER}/")

    def peer(host, name, *flags, through=coordinator):
        return machine.start(
            *host, *command, *through.join_arguments(), "--name", name, "--train_on_battery", "--start_over", *flags
        )

    relayed, hidden = peer(laptop, "relayed", "--use_auto_relay"), peer(laptop, "hidden")
    assert f"/p2p/{peer_id_in(coordinator.address)}/p2p-circuit/p2p/" in relayed.address
    hidden.wait_for("Others cannot dial this machine at /ip4/11.0.0.2/tcp/")
    assert hidden.address == coordinator.address
    outsider = peer(server, "outsider", through=relayed)

    def counts():
        return {each.name: each.samples_total for each in machine.store().peers if each.state == "training"}

    wait_until(lambda: len(counts()) == 3 and all(counts().values()))

    subprocess.run([*router, "ip", "link", "set", "wan", "down"], check=True)
    wait_until(lambda: list(counts()) == ["outsider"])
    subprocess.run([*router, "ip", "link", "set", "wan", "up"], check=True)
    wait_until(lambda: len(counts()) == 3)

    assert "3 of 3 peers acknowledged" in machine.run("stop", "--state_dir", "run", "--now")
    assert [each.wait() for each in (relayed, hidden, outsider, coordinator)] == [0] * 4
    assert all("Saved step" in each.err and "all reported" in each.err for each in (relayed, hidden, outsider))


@pytest.mark.slow
def test_a_forwarded_port_is_found_and_announced(machine, stack):
    server, _, laptop = stack.enter_context(internet())
    coordinator = machine.start(*server, sys.executable, "-m", "swarmpulse", "coordinator", "--run_id", "run")
    script = "import swarmpulse, sys; swarmpulse.join(sys.argv[1], host_maddrs='/ip4/0.0.0.0/tcp/4001').close()"
    peer = machine.start(*laptop, sys.executable, "-c", script, coordinator.address)
    doctor = machine.start(*laptop, sys.executable, "-m", "swarmpulse", "doctor", *coordinator.join_arguments()[1:])
    assert peer.address.startswith("/ip4/11.0.0.2/tcp/4001/p2p/")
    assert doctor.wait() == 0
    assert "warn reachability others cannot dial /ip4/11.0.0.2/tcp/" in doctor.out
