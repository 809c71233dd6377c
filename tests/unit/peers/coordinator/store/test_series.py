import io
import json
from contextlib import closing

import pytest

from support import make_spec, make_status, peer_id
from swarmpulse import ConfigError
from swarmpulse.peers.coordinator.series_recorder import PEERS_IN_A_TURN, SeriesRecorder
from swarmpulse.peers.coordinator.store import history_store, series_store
from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.peers.coordinator.store.export import export
from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.coordinator.store.series_store import SeriesStore
from swarmpulse.schemas.history import Event, MetricPoint, PeerPoint, Point
from swarmpulse.schemas.status import PeerStatus
from swarmpulse.swarm.metrics.history import changes_between


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path)) as database:
        database.add_spec(make_spec())
        yield database


def test_a_metric_stays_within_its_bound_and_keeps_its_spike(database):
    store = SeriesStore(database)
    for first in range(0, 30_000, 3000):
        store.add_metrics(
            [MetricPoint(n, n, "accuracy", 99 if n == 1234 else n % 7) for n in range(first, first + 3000)]
        )
    points = store.metric_points("accuracy")
    assert len(points) <= series_store.MAX_METRIC_POINTS and (1234, 1234, "accuracy", 99) in points
    assert [each.time for each in points[-2000:]] == list(range(28_000, 30_000))


def test_ever_new_names_push_out_neither_a_long_curve_nor_a_present_one(database):
    recorder = SeriesRecorder(database)
    for turn in range(200):
        old = {"accuracy": float(turn)} if turn < 50 else {}
        recorder.record(make_status(float(turn), user_metrics={f"junk{turn}": 1.0} | old))
    names = SeriesStore(database).latest_metrics()
    assert len(names) == series_store.MAX_METRICS and {"accuracy", "junk199"} <= names.keys()


def test_peers_take_turns_and_their_curves_stay_within_one_bound(database, monkeypatch):
    monkeypatch.setattr(series_store, "MAX_PEER_POINTS", 1000)
    recorder, store = SeriesRecorder(database), SeriesStore(database)
    for turn in range(1, 201):
        peers = [
            PeerStatus(id=peer_id(n), state="training", last_report_at=turn, samples_total=turn) for n in range(100)
        ]
        recorder.record(make_status(float(turn), peers=peers))
    curves = [store.peer_points(peer_id(n)) for n in range(100)]
    assert sum(map(len, curves)) <= 1000 and all(each[0].time < 5 for each in curves)
    assert min(each[-1].samples for each in curves) == 201 - 100 // PEERS_IN_A_TURN


def test_a_peers_old_days_get_coarser_and_keep_their_spike_and_its_absence(database, monkeypatch):
    monkeypatch.setattr(series_store, "MAX_PEER_POINTS", 400)
    recorder = SeriesRecorder(database)
    for turn in range(1, 3001):
        state, heard = ("lost", 1000) if 1000 < turn < 1500 else ("training", turn)
        peer = PeerStatus(id=peer_id(0), state=state, last_report_at=heard, loss=9.0 if turn == 333 else 2.0)
        recorder.record(make_status(float(turn), peers=[peer]))
    curve = SeriesStore(database).peer_points(peer_id(0))
    assert all(sum(first < each.time <= first + 500 for each in curve) >= 5 for first in (0, 500, 1500, 2000))
    assert [(each.time, each.loss) for each in curve if each.loss != 2] == [(333, 9), (1000.001, None)]


def test_each_peer_has_its_own_events_whatever_it_is_called(database):
    peers = [PeerStatus(id=peer_id(n), name="ada", state="training", flags=["straggler"] * (n == 4)) for n in range(5)]
    SeriesRecorder(database).record_changes(changes_between(make_status(), make_status(peers=peers)), 1.0)
    deeds = [[each.text for each in SeriesStore(database).peer_events(peer_id(n))] for n in (0, 4)]
    assert deeds == [["joined"], ["joined", "got the flag straggler"]]


def test_an_export_has_no_value_that_a_metric_did_not_have(database, tmp_path):
    HistoryStore(database).add_points(points(range(9000)))
    for first in range(0, 9000, 1000):
        SeriesStore(database).add_metrics([MetricPoint(n, 1, "m", n) for n in range(first, first + 1000)])
    with closing(RunStore(tmp_path, None)) as store:
        export(store, "history", "jsonl", out := io.StringIO())
    rows = list(map(json.loads, out.getvalue().splitlines()))
    assert all(row["user/m"] in (None, row["time"]) for row in rows) and None not in [
        row["user/m"] for row in rows[-2000:]
    ]


def test_a_newer_format_is_refused(database):
    SeriesStore(database).add_peer_points({"a": PeerPoint(0, 0, 0, 0, 0, 0, 0)})
    database.note("series_format", 99)
    with pytest.raises(ConfigError, match="Upgrade swarmpulse"):
        SeriesStore(database)


def points(times):
    return [Point(at, 1, 2.0, None, None, None, 1, 1, None) for at in times]


def test_real_outages_outlast_thinning_which_makes_no_others(database):
    store = HistoryStore(database)
    for first in range(0, 500_000, 100_000):
        store.add_points(
            points(at for at in range(first, first + 100_000, 5) if not 1000 < at < 1100 and not 499_000 < at < 499_900)
        )
    assert len(store.points()) < history_store.MAX_POINTS
    assert store.outages() == [(1000, 1100), (499_000, 499_900)]


def test_a_history_that_version_1_has_thinned_shows_the_outages_that_ended_in_a_start(database):
    times = [*range(0, 50_000, 500), *range(90_000, 100_000, 500), *range(100_000, 160_000, 5)]
    database.write("INSERT INTO history VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", points(times))
    store = HistoryStore(database)
    store.add_events([Event(time=89_999, kind="coordinator", text="the coordinator resumed the run")])
    assert store.outages() == [(49_500, 89_999)]
    store.add_points(points([160_000]))
    assert store.outages() == [(49_500, 89_999)]


def test_comings_and_goings_push_no_flag_out_of_the_timeline(database):
    store = HistoryStore(database)
    store.add_events([Event(time=0, kind="flagged", text="first")])
    store.add_events([Event(time=1, kind="joined", text="later")] * (history_store.MAX_EVENTS + 10))
    assert len(store.events()) == history_store.MAX_EVENTS + 1 and store.events()[0].text == "first"
