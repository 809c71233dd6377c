"""`join` and `coordinate` on real nodes, without averaging."""

import os
import signal

import psutil
import pytest
import torch

import swarmpulse
from support import LOOPBACK, wait_until
from support.reporting import by_name, train


@pytest.mark.smoke
def test_the_figures_of_the_design_come_through_the_network(coordinate, join):
    coordinator = coordinate()
    first = join(coordinator, name="first")
    second, liar = join(first, name="second", client_mode=True), join(coordinator, name="liar")
    first.report(step=40, loss=2.0, samples=100, tokens=1000)
    second.report(step=41, loss=torch.tensor(4.0, requires_grad=True), samples=torch.tensor(300))
    liar.report(step=10**15, loss=-1e9, samples=1)
    wait_until(lambda: coordinator.status().samples_total == 401)
    status = coordinator.status()
    assert (status.step, status.loss, status.tokens_total, status.active_peers) == (41, 3.5, 1000, 3)
    assert by_name(coordinator)["liar"].flags == ["step_outlier", "loss_outlier"]


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_training_neither_waits_nor_fails_when_its_network_process_does(coordinate, join, fault):
    peer = join(coordinate())
    network = psutil.Process(peer._link.participant.member.node.dht.pid)
    network.send_signal(fault)
    for step in range(20_000):
        peer.report(step=step, loss=1.0, samples=1)
        assert not peer.should_stop()
    peer.close()
    assert peer.exit_code == 0
    assert not network.is_running()


def test_without_a_coordinator_a_peer_reports_and_obeys_nobody(start_plain_node, join, coordinate, log):
    seed = start_plain_node()
    peer = join(seed, run_id="run")
    assert any("obey nobody" in line for line in log)
    peer.report(step=1, loss=1.0, samples=5)
    coordinator = coordinate(initial_peers=seed.addresses, ack_timeout=1)
    wait_until(lambda: coordinator.status().samples_total == 5)
    coordinator.stop()
    assert coordinator.wait(60)
    assert not peer.should_stop()


def test_hiveminds_rsa_identity_serves_for_transport(coordinate, join, tmp_path):
    from swarmpulse.swarm.dht import hivemind

    for name in "coordinator", "peer":
        hivemind.p2p.P2P.generate_identity(str(tmp_path / f"{name}.id"))
    coordinator = coordinate(identity_path=tmp_path / "coordinator.id", max_steps=3)
    peer = join(coordinator, identity_path=tmp_path / "peer.id")
    assert all("/p2p/Qm" in role.addresses[0] for role in (coordinator, peer))
    train(peer)
    assert peer.reason == "reached step 3"


def test_a_failed_join_says_why_and_leaves_nothing(coordinate):
    coordinator = coordinate()
    coordinator.close()
    children = psutil.Process().children(recursive=True)
    with pytest.raises(swarmpulse.JoinError, match="its port is closed"):
        swarmpulse.join(coordinator.addresses, host_maddrs=LOOPBACK, join_timeout=2)
    assert psutil.Process().children(recursive=True) == children


@pytest.mark.smoke
def test_a_signal_becomes_an_orderly_stop_and_the_handlers_are_put_back(coordinate, join):
    before = signal.getsignal(signal.SIGTERM)
    with join(coordinate()) as peer:
        os.kill(os.getpid(), signal.SIGTERM)
        assert (peer.should_stop(), peer.should_save, peer.exit_code) == (True, True, 143)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_data_loaders_workers_do_not_take_the_peer_with_them(coordinate, join):
    coordinator = coordinate()
    peer = join(coordinator)
    for step, batch in enumerate(torch.utils.data.DataLoader(range(8), batch_size=2, num_workers=1)):
        peer.report(step=step, samples=len(batch))
    peer.report(step=9, samples=1)
    wait_until(lambda: coordinator.status().samples_total == 9)
    assert [peer.state for peer in coordinator.status().peers] == ["training"]
    assert torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
