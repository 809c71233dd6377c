import random
from contextlib import closing

import pytest

from support import make_report, make_status, status_of
from swarmpulse.peers.coordinator.store import history_store as history_store
from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.schemas.history import Event, Point
from swarmpulse.swarm.metrics.history import changes_between, events_of, thin


def point(time, loss=2.0, speed=10.0, total=0):
    return Point(float(time), time, loss, None, speed, None, 3, total, None)


@pytest.mark.parametrize("seed", range(10))
def test_thinning_keeps_both_ends_and_every_extreme(seed):
    rng = random.Random(seed)
    points = [point(time, rng.gauss(2, 0.1), rng.choice([None, rng.uniform(9, 11)])) for time in range(5000)]
    spikes = [point(rng.randrange(1000), loss=50.0), point(rng.randrange(2000, 3000), speed=0.1)]
    for spike in spikes:
        points[spike.step] = spike
    kept = thin(points, 50)
    assert {points[0], points[-1], *spikes} <= set(kept) <= set(points)
    assert len(kept) <= 9 * 50 + 1 and kept == sorted(kept)


def events_between(before, after):
    return events_of(changes_between(before, after), after.updated_at)


def test_the_database_stops_growing_and_keeps_old_spikes_and_recent_detail(tmp_path):
    rng, sizes = random.Random(0), []
    with closing(Database(tmp_path)) as database:
        store = history_store.HistoryStore(database)
        store.add_points([spike := point(0, loss=99.0), point(1, total=10**20)])
        for batch in range(1, 13):
            store.add_points(point(10_000 * batch + time, rng.random(), rng.random()) for time in range(10_000))
            store.add_events([Event(time=0.0, kind="joined", text="x joined")] * 1000)
            sizes.append(database.query("PRAGMA page_count")[0][0])
        points = store.points()
        assert len(points) <= history_store.MAX_POINTS and len(store.events(10**6)) == history_store.MAX_EVENTS
        assert spike in points and [each.step for each in points[-10_000:]] == list(range(120_000, 130_000))
        assert sizes[-1] < 1.2 * sizes[5]


def test_peers_to_whom_the_same_happens_share_an_event():
    crowd = status_of(*[make_report(name=name) for name in "abcde"])
    assert events_between(make_status(), crowd)[0].text.endswith(" and 2 more joined")
    later = status_of(
        make_report(name="a", state="left", ending="diverged", at=100),
        make_report(name="b"),
        *(make_report(name=name, loss=loss, at=100) for name, loss in zip("cde", (2.0, 2.0, 1e9), strict=True)),
        now=100,
    )
    assert {each.text for each in events_between(crowd, later)} == {
        "a left (diverged)",
        "b stopped reporting",
        "e got the flag loss_outlier",
    }
    assert events_between(later, later.model_copy(deep=True)) == []
