"""What keeps a large swarm going, on real nodes with small limits."""

import json
import os
import shutil

import pytest

from support import ROOT, lasting_report, need, publish_reports, wait_until
from swarmpulse.swarm.control.load import Load
from swarmpulse.swarm.network import subscriber as subscriber
from swarmpulse.swarm.protocol import record_store as record_store
from swarmpulse.swarm.protocol.records import report_keys


def crowd(count):
    return [lasting_report(total=1) for _ in range(count)]


def test_replicas_send_only_what_is_new_also_in_pages_and_after_a_restart(start_node, monkeypatch):
    monkeypatch.setattr(record_store.RecordStore.changes, "__defaults__", (4000,))
    replica, keys = start_node(), report_keys("run")
    node = start_node(replica.addresses(), client_mode=True)

    def news(cursors):
        fetched = node.fetch_reports(keys, cursors)
        return sum(map(len, fetched.values.values())), fetched.complete, fetched.cursors

    publish_reports(node, *crowd(100))
    first, complete, cursors = news({})
    assert 0 < first < 100 and not complete
    second, complete, cursors = news(cursors)
    assert (first + second, complete, news(cursors)[0]) == (100, True, 0)
    publish_reports(node, *crowd(1))
    assert news(cursors)[0] == 1
    assert news({name: ("0" * 16, marks) for name, (_, marks) in cursors.items()})[0] == first


def test_a_decision_reaches_peers_for_whom_the_coordinator_has_no_room(coordinate, join, monkeypatch):
    # The replicas are never polled here, so it can come only down the tree.
    monkeypatch.setattr(subscriber, "load_for", lambda spec, volunteer: Load(1000 * volunteer or None, 2, 3600))
    coordinator = coordinate()
    peers = [join(coordinator, client_mode=number >= 4) for number in range(9)]
    peers[0].close()
    coordinator.stop("down the tree")
    wait_until(lambda: all(peer.should_stop() for peer in peers[1:]), timeout=60)


@pytest.mark.slow
def test_the_benchmark_works(machine):
    bench = machine.python(ROOT / "benchmarks/run.py", "--tiny", "--json")
    assert bench.wait(300) == 0
    results = json.loads(bench.out.splitlines()[-1])
    assert all(results[key] > 0 for key in ("refresh_vs_stock", "stop_p99_seconds_1000", "eta_error"))
    assert machine.survivors() == []


@pytest.mark.slow
def test_the_training_benchmarks_work(machine):
    costs = machine.python(ROOT / "benchmarks/sparse_costs.py", "--tiny", "--updates", 10)
    recipe = machine.python(ROOT / "benchmarks/recipe.py", "scratch", "--tiny", "--jobs", 1)
    assert (costs.wait(300), recipe.wait(300)) == (0, 0)
    assert costs.result["coordinator_by_updates"]["10"]["seconds"] > 0 and recipe.result["ratio"] > 0
    need(os.geteuid() == 0 and shutil.which("tc"), "root and iproute2")
    homes = machine.python(ROOT / "benchmarks/home_training.py", "sparse", "--tiny", "--minutes", 0.8)
    assert homes.wait(300) == 0 and homes.result["accepted_tokens"] > 0


@pytest.mark.slow
def test_the_fine_tuning_benchmark_works(machine):
    bench = machine.python(ROOT / "benchmarks/fine_tuning.py", "tiny", "--steps", 4)
    assert bench.wait(300) == 0 and min(bench.result["memory_bytes"]) > 1e8


@pytest.mark.slow
def test_the_simulation_of_bad_peers_works(machine):
    bench = machine.python(ROOT / "benchmarks/bad_peers.py", "kinds", "--tiny", "--jobs", 1)
    assert bench.wait(300) == 0 and bench.result["defence"] == "none" and bench.result["ratio"] > 0
    bench = machine.python(ROOT / "benchmarks/bad_peers.py", "honest", "--defences", "median", "--tiny", "--jobs", 1)
    assert bench.wait(300) == 0 and bench.result["defence"] == "median"


@pytest.mark.slow
def test_a_process_that_trains_on_other_data_is_left_out_and_told(machine):
    bench = machine.python(ROOT / "benchmarks/bad_processes.py", "other_data", "--steps", 120)
    assert bench.wait(380) == 0 and bench.result["flagged"] == ["third"]
    assert "other gradients from the sequences" in bench.result["it_was_told"]
