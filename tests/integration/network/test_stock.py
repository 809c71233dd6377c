"""Beside nodes that are built from hivemind's own classes, as its examples build them."""

import re
import sys
import time
from pathlib import Path

import multiaddr
import pydantic.v1
import pytest
import torch

import swarmpulse
from support import LOOPBACK, ROOT, lines_with, peer_id, plain, wait_until
from support.strangers import store
from swarmpulse.swarm.dht import hivemind
from swarmpulse.swarm.dht.stock import key_of

RSASignatureValidator, schema = hivemind.dht.crypto.RSASignatureValidator, hivemind.dht.schema


class StockMetrics(pydantic.v1.BaseModel):
    step: pydantic.v1.conint(ge=0, strict=True)
    samples_per_second: pydantic.v1.confloat(ge=0.0, strict=True)
    samples_accumulated: pydantic.v1.conint(ge=0, strict=True)
    loss: pydantic.v1.StrictFloat
    mini_steps: pydantic.v1.conint(ge=0, strict=True)


class StockSchema(pydantic.v1.BaseModel):
    metrics: dict[schema.BytesWithPublicKey, StockMetrics]


@pytest.fixture
def stock_node(start_plain_node):
    def stock_node(seeds=()):
        signatures = RSASignatureValidator(hivemind.utils.crypto.RSAPrivateKey())
        dht = start_plain_node(seeds, record_validators=[schema.SchemaValidator(StockSchema, prefix="run"), signatures])

        def publish(step, loss, rate=10.0):
            value = {"step": step, "samples_per_second": rate, "samples_accumulated": 32, "loss": loss, "mini_steps": 4}
            assert dht.store("run_metrics", value, time.time() + 600, subkey=signatures.local_public_key)

        dht.publish = publish
        return dht

    return stock_node


def stock_monitor(dht):
    found = dht.get("run_metrics", latest=True)
    records = [swarmpulse.LocalMetrics.parse_obj(each.value) for each in found.value.values()] if found else []
    if not records:
        return None
    loss = sum(each.loss for each in records) / sum(each.mini_steps for each in records)
    return max(each.step for each in records), loss, len(records), sum(each.samples_per_second for each in records)


def test_stock_trainers_behind_a_plain_bootstrap_node_give_the_stock_formulas_figures(machine, stock_node):
    launcher = (
        "import functools, hivemind, hivemind.hivemind_cli.run_dht as cli;"
        "cli.DHT = functools.partial(hivemind.DHT, nat_port_map=False); cli.main()"
    )  # `hivemind-dht` itself, which has no flag to keep it from asking the router for a port
    seed = machine.start(Path(sys.executable), "-c", launcher, "--host_maddrs", LOOPBACK)
    try:
        seed.wait_for("Full list of visible multiaddresses")
        address = re.search(r"/ip4/127\S+/p2p/\w+", seed.err.split("Full list")[1])[0]
        trainers = [stock_node([address]) for _ in range(3)]
        for number, trainer in enumerate(trainers):
            trainer.publish(step=7, loss=8.0 + number, rate=10.0 * (number + 1))
        status = machine.status("--initial_peers", address, "--run_id", "run")
    finally:
        seed.popen.terminate()
        seed.wait()
    assert (status["step"], status["loss"], status["active_peers"], status["samples_per_second"]) == (7, 2.25, 3, 60)
    assert stock_monitor(trainers[0]) == (7, 2.25, 3, 60)
    assert status["totals_estimated"]
    assert [peer["flags"] for peer in status["peers"]] == [["cannot_obey", "estimated_total"]] * 3


def test_a_mixed_run_counts_nobody_twice_on_either_side(coordinate, join, stock_node, log):
    coordinator = coordinate()
    trainer, ours = stock_node(coordinator.addresses), join(coordinator, stock_records=True)
    for step, total in (1, 32), (2, 64), (5, 160):
        trainer.publish(step, loss=8.0)
        wait_until(lambda total=total: coordinator.status().samples_total == total)
    ours.report(step=5, loss=2.0, samples=32)
    assert wait_until(lambda: (seen := stock_monitor(trainer))[2] == 2 and seen)[:3] == (5, 2.0, 2)
    turn = coordinator.status().updated_at
    wait_until(lambda: coordinator.status().updated_at > turn + 1)
    assert (coordinator.status().active_peers, coordinator.status().samples_total) == (2, 192)
    coordinator.close()
    coordinator = coordinate()
    coordinator.stop()
    wait_until(ours.should_stop)
    ours.close()
    assert coordinator.wait(60)
    assert "1 of 1 peers acknowledged the stop." in log
    assert coordinator.status().samples_total == 192


def test_bad_stock_records_are_counted_and_their_neighbour_is_read(coordinate, stock_node, start_plain_node):
    coordinator = coordinate()
    honest, broken = stock_node(coordinator.addresses), stock_node(coordinator.addresses)
    honest.publish(3, loss=8.0)
    broken.publish(3, loss=float("nan"))
    stranger = start_plain_node(coordinator.addresses, client_mode=True)
    victim = RSASignatureValidator(hivemind.utils.crypto.RSAPrivateKey()).local_public_key
    for subkey in b"nobody", victim, b"[owner:junk]":
        assert store(stranger, key_of("run", "metrics"), b"x[signature:y]", at=coordinator.id, subkey=subkey)
    expected = {"non_finite": 1, "unsigned": 1, "bad_signature": 1, "invalid": 1}
    wait_until(lambda: coordinator.status().rejected == expected)
    assert (coordinator.status().active_peers, coordinator.status().loss) == (1, 2.0)


def test_a_run_that_only_uses_hiveminds_optimizer_shows_its_progress(coordinate, start_plain_node):
    coordinator = coordinate()
    tracker = hivemind.optim.progress_tracker.ProgressTracker(
        start_plain_node(coordinator.addresses), "run", target_batch_size=1000, start=True
    )
    try:
        tracker.report_local_progress(local_epoch=4, samples_accumulated=16)
        status = wait_until(lambda: coordinator.status().step == 4 and coordinator.status())
    finally:
        tracker.shutdown()
    assert (status.active_peers, status.loss) == (1, None)
    assert status.samples_per_second == tracker.local_progress.samples_per_second
    wait_until(lambda: [peer.state for peer in coordinator.status().peers] == ["left"])


def test_a_peer_attaches_to_a_users_own_dht_and_leaves_it_running(coordinate, stock_node):
    coordinator = coordinate(task={"target_batch_size": 4}, max_steps=3, public=True)
    dht, model = stock_node(coordinator.addresses), torch.nn.Linear(1, 1)
    swarmpulse.join(dht=dht).close()
    with swarmpulse.join(dht=dht, stock_records=True) as peer:
        optimizer = peer.optimizer(model, batch_size_per_step=2)
        model(torch.ones(1)).backward()
        optimizer.step()
        peer.report(step=0, loss=1.5, samples=2)
        # The DHT honours only its first RSA signer, so these would vanish if they were signed with another key.
        wait_until(lambda: dht.get("run_progress", latest=True) and stock_monitor(dht))
        while not peer.should_stop():
            optimizer.step()
            peer.report(step=optimizer.local_epoch, loss=1.5, samples=2)
    assert coordinator.wait(60)
    assert (peer.reason, [each.id for each in coordinator.status().peers]) == ("reached step 3", [peer.id])
    assert dht.store("mine", 1, time.time() + 60)
    with pytest.raises(swarmpulse.ConfigError, match="must be a running hivemind"):
        swarmpulse.join(dht="an address")


def test_the_drop_ins_work_against_a_stock_node(stock_node, start_plain_node):
    monitor = stock_node()
    validators, subkey = swarmpulse.make_validators("run")
    trainer = start_plain_node(monitor.addresses, record_validators=validators)
    metrics = swarmpulse.LocalMetrics(step=1, samples_per_second=2, samples_accumulated=3, loss=4, mini_steps=2)
    assert trainer.store("run_metrics", metrics.dict(), time.time() + 60, subkey=subkey)
    assert stock_monitor(monitor) == stock_monitor(trainer) == (1, 2.0, 1, 2.0)
    assert not validators[0].validate(
        hivemind.dht.validation.DHTRecord(key_of("run", "metrics"), b"\xc4\x01x", b"\x01", time.time() + 60)
    )


@pytest.mark.parametrize("kind", [str, multiaddr.Multiaddr, hivemind.utils.multiaddr.Multiaddr])
def test_visible_addresses_of_either_class(kind, log):
    near, far = (f"/ip4/{host}/tcp/1/p2p/{peer_id(1)}" for host in ("127.0.0.1", "10.0.0.1"))
    for only_p2p in False, True:
        swarmpulse.log_visible_maddrs([kind(near), kind(far)], only_p2p)
    assert [line.split()[-1] for line in log[::2]] == [far, f"/p2p/{peer_id(1)}"]


def test_status_finds_the_coordinator_behind_a_plain_node_but_no_misspelt_run(coordinate, join, stock_node, machine):
    seed = stock_node()
    coordinator = coordinate(initial_peers=seed.addresses)
    join(coordinator).report(step=1, loss=2.0, samples=600)
    wait_until(lambda: coordinator.status().samples_total == 600)
    found, misspelt = (
        machine.swarmpulse("status", "--json", "--initial_peers", *seed.addresses, "--run_id", name)
        for name in ("run", "rnu")
    )
    assert found.wait() == 0 and (found.result["coordinator_alive"], found.result["samples_total"]) == (True, 600)
    assert misspelt.wait() == 3 and "No run rnu is seen" in misspelt.err and "know of: run" in misspelt.err


STOCK_TRAINER = """
import sys, time, hivemind, torch
torch.manual_seed(0)
model = torch.nn.Linear(3, 2)
dht = hivemind.DHT([sys.argv[1]], host_maddrs=["/ip4/127.0.0.1/tcp/0"], nat_port_map=False, start=True)
optimizer = hivemind.Optimizer(
    dht=dht, run_id="run", params=model.parameters(), optimizer=torch.optim.Adam, target_batch_size=8,
    batch_size_per_step=4, matchmaking_time=1, averager_opts={"request_timeout": 0.5},
    tracker_opts={"min_refresh_period": 0.1, "default_refresh_period": 0.2},
)
while optimizer.local_epoch < 3:
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.2)
optimizer.tracker.report_local_progress(3, 1)
torch.save([[each.detach() for each in model.parameters()], optimizer.opt.state_dict()], "trainer.pt")
time.sleep(300)
"""


@pytest.mark.slow
def test_the_state_of_stock_trainers_is_kept_and_loads_as_the_guide_says(coordinate, machine, monkeypatch):
    coordinator = coordinate(checkpoint_every=1, ack_timeout=0)
    machine.python("-c", STOCK_TRAINER, plain(coordinator)[0], HIVEMIND_MEMORY_SHARING_STRATEGY="file_descriptor")
    wait_until((machine.folder / "trainer.pt").exists)
    wait_until((coordinator.state_dir / "checkpoints/latest").exists)
    coordinator.stop()
    assert coordinator.wait(60)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    monkeypatch.chdir(coordinator.state_dir)
    guide = (ROOT / "docs/stock-monitor.md").read_text()
    exec(re.search(r"```python\n(from hivemind.*?)```", guide, re.DOTALL)[1], {"model": model, "optimizer": optimizer})
    weights, state = torch.load(machine.folder / "trainer.pt")
    assert all(map(torch.equal, model.parameters(), weights))
    assert torch.equal(optimizer.state_dict()["state"][0]["exp_avg"], state["state"][0]["exp_avg"])


def test_with_nobody_to_take_weights_from_checkpoint_every_says_so(coordinate, train, stock_node, log):
    coordinator = coordinate(checkpoint_every=1)
    train(coordinator)
    wait_until(lambda: lines_with(log, "--checkpoint_every keeps nothing"))
    stock_node(coordinator.addresses).publish(10**3, loss=8.0)
    wait_until(lambda: lines_with(log, "None offers its state"))
