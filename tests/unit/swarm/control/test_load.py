import pytest

from support import make_orders, make_report, make_spec, make_status, peer_id, status_of
from swarmpulse.swarm.control.load import crowd_for, load_for
from swarmpulse.swarm.metrics import ledger
from swarmpulse.swarm.metrics.forecast import Forecast
from swarmpulse.swarm.metrics.pace import Pace
from swarmpulse.swarm.metrics.progress import with_orders
from swarmpulse.swarm.protocol.records import SHARDS


@pytest.mark.parametrize("peers", [1, 256, 257, 1000, 5000, 10_000, 65_000])
def test_no_shard_and_no_laptop_gets_busier_as_the_swarm_grows(peers):
    spec = make_spec(crowd=crowd_for(peers, 0))
    assert peers / SHARDS / spec.period <= 16
    assert load_for(spec, volunteer=True).reports / spec.period <= 26
    assert spec.period == 10 or peers > 2048


def test_a_swarm_that_wavers_does_not_keep_changing_its_period():
    crowd, seen = 0, []
    for peers in 200, 1030, 1020, 1030, 600, 500, 20:
        seen.append(crowd := crowd_for(peers, crowd))
    assert seen == [0, 2048, 2048, 2048, 2048, 512, 0]


def test_a_full_ledger_keeps_those_it_has_and_counts_the_rest(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_PEERS", 2)
    store = ledger.Ledger()
    entered = [store.record(peer_id(n % 3), make_report(sequence=n), 0, watching=True) for n in range(4)]
    assert (list(map(bool, entered)), store.turned_away) == ([True, True, False, True], 1)


def test_work_in_bursts_gives_a_steady_rate():
    pace, total, rates = Pace(60), 0, []
    for second in range(2000):
        if second % 100 < 20:
            pace.observe(total := total + 50, second)
        rates.append(pace.per_second(second))
    assert all(rate == pytest.approx(10, rel=0.2) for rate in rates[700:])


def ranged(speeds):
    forecast, orders = Forecast(), make_orders(max_samples=10**5)
    for turn, speed in enumerate(speeds):
        status = forecast.add_to(status_of(make_report(rate=speed, at=60.0 * turn), now=60.0 * turn), orders)
    return with_orders(status, orders, 0)


def test_the_etas_range_is_as_wide_as_the_swarm_has_been_unsteady():
    steady, unsteady = ranged([10.0] * 20), ranged([5.0] * 10 + [20.0] * 10 + [10.0])
    assert [each / steady.eta_seconds for each in steady.eta_range] == pytest.approx([0.95, 1.05])
    assert [each / steady.eta_seconds for each in unsteady.eta_range] == pytest.approx([0.475, 2.1])
    assert with_orders(steady, make_orders(), 0).eta_range is None
    assert Forecast().add_to(make_status(), make_orders()).eta_range is None


def test_one_peer_cannot_fill_the_ledger(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_LAUNCHES_OF_ONE", 2)
    store = ledger.Ledger()
    for launch in range(5):
        store.record(peer_id(1), make_report(launch=launch), 0, watching=True)
    assert (store.turned_away, store.overflowed) == (3, False)
