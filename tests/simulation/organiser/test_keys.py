"""A stranger who knows a run's host, port and peer IDs gets its figures, and nothing else."""

import json
import urllib.request

import pytest

import swarmpulse
from support import LOOPBACK, lines_with, plain, wait_until
from support.callers import what_it_gets
from support.sparse import Net
from support.tasks import chat_task


def test_a_stranger_sees_the_figures_and_is_told_what_it_lacks(sparse_run, trainee, join, machine):
    coordinator = sparse_run(dashboard="127.0.0.1:0")
    member = trainee(coordinator)
    (address,) = plain(coordinator)
    secret = coordinator.addresses[0].removeprefix(f"{address}/key/")
    assert secret in member.peer.join_line and (coordinator.state_dir / "join_line").read_text().split()[3].endswith(
        secret
    )
    wait_until(lambda: coordinator.status().samples_accepted)
    assert machine.status("--initial_peers", address)["active_peers"] == 1
    for command in "peer", "doctor":
        refused = machine.swarmpulse(command, "--initial_peers", address, "--host_maddrs", LOOPBACK)
        assert refused.wait() == 3 and "Ask the organiser for the whole line" in refused.out + refused.err
    with pytest.raises(swarmpulse.JoinError, match="whole line"):
        join([address]).optimizer(Net())
    with pytest.raises(swarmpulse.JoinError, match="not that of run"):
        join([f"{address}/key/{'0' * 32}"])
    for route in "api/status", "api/events", "metrics":
        with urllib.request.urlopen(f"{coordinator.dashboard_url.rstrip('/')}/{route}") as page:
            assert secret not in page.read().decode()
    assert secret.encode() not in b"".join(each.read_bytes() for each in coordinator.state_dir.glob("run.db*"))


def test_the_line_outlasts_a_restart_and_public_is_fixed(coordinate, stand_by):
    with coordinate() as first:
        with pytest.raises(swarmpulse.JoinError, match="whole line"):
            stand_by(*plain(first))
        with stand_by(*first.addresses) as standby:
            assert standby.addresses[0].endswith(first.addresses[0][-37:])
    assert stand_by().addresses == standby.addresses
    with pytest.raises(swarmpulse.ConfigError, match="--public is fixed"):
        coordinate(public=True)
    assert coordinate(host_maddrs=None).join_line == first.join_line


def test_a_mirror_serves_only_those_with_the_line(coordinate, start_node, machine, tmp_path):
    coordinator = coordinate(task=chat_task(tmp_path))
    mirror = machine.swarmpulse("bootstrap", "--initial_peers", *coordinator.addresses, "--host_maddrs", LOOPBACK)
    address = mirror.address.partition("/key/")[0]
    for seed, gets in (mirror.address, True), (address, False):
        node = start_node([seed], client_mode=True)
        assert what_it_gets(node, coordinator, tmp_path / "got", address.split("/")[-1]) == [gets] * 2


def test_a_task_that_names_a_model_or_data_uses_sparse_rounds_and_an_old_run_stays_as_it_was(coordinate, log):
    def method(run_id, **task):
        with coordinate(run_id, task=task) as coordinator:
            return json.loads(coordinator._context.spec.model_dump_json())["task"]["sync"]["method"]

    data = {"source": "builtin"}
    assert [method("a"), method("b", data=data, compression="float16")] == ["allreduce", "sparse"]
    assert lines_with(log, "task.compression needs sync")
    assert [method("c", data=data, sync={"method": "allreduce"}), method("c", data=data)] == ["allreduce"] * 2
