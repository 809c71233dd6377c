"""A run with custom metrics, an alert, an operator and a peer's curve must open for ever."""

import json
from contextlib import closing
from pathlib import Path

from safetensors import safe_open

from support import wait_until
from support.formats import unpack
from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.coordinator.store.series_store import SeriesStore
from swarmpulse.swarm.protocol.volunteers import is_genuine

SERIES = Path(__file__).parent / "v2/series"
FACTS = json.loads((SERIES / "facts.json").read_text())


def test_its_curves_alerts_and_last_report_open_whole(tmp_path):
    with closing(RunStore(unpack(SERIES, tmp_path / "run"), None)) as store:
        series = SeriesStore(store.database)
        (peer,) = store.status().peers
        assert list(map(list, series.metric_points("m11"))) == FACTS["metric"]
        assert list(map(list, series.peer_points(peer.id))) == FACTS["peer_points"]
        assert (store.database.alerts(), store.database.spec().operators) == ({"m11 > 1": 1}, [FACTS["operator"]])
        assert (len(peer.user_metrics), peer.connection, peer.computing_share) == (12, "direct", 1)
        assert peer.failure == "training raised RuntimeError: it broke"
        assert [each.kind for each in series.peer_events(peer.id)] == ["joined", "failed"]
        assert is_genuine(store.ledger.latest_report(peer.id).volunteer, peer.id)


def test_a_stock_trainers_optimizer_state_names_its_version_and_layout():
    with safe_open(SERIES / "optimizer.safetensors", "pt") as file:
        layout = json.loads(file.metadata()["hivemind_layout"])
        assert file.metadata()["version"] == "1"
        assert {f"tensor_{each['index']}" for each in layout if each["type"] == "tensor"} == set(file.keys())


def test_a_database_of_version_1_gets_the_new_tables_and_keeps_its_history(tmp_path, coordinate, join):
    with closing(RunStore(unpack(SERIES.parents[1] / "v1", tmp_path / "run"), None)) as store:
        old = HistoryStore(store.database).points()
        series = SeriesStore(store.database)
        assert series.latest_metrics() == {} and not store.database.has_table("metrics")
        coordinator = coordinate(report_period=None, refresh_period=None)
        coordinator.extend(max_steps=10**6, more_time="1h")
        peer = join(coordinator, invitation=coordinator.invite("bo"))
        peer.report_metrics({"fresh": 0.5})
        peer.report(step=10, samples=1)
        wait_until(lambda: "fresh" in series.latest_metrics() and series.peer_points(peer.id))
        assert HistoryStore(store.database).points()[: len(old)] == old
