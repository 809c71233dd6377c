import random

import pytest

from support import make_orders, make_report, make_status, peer_id
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.progress import aggregate


def test_a_restart_adds_to_the_total():
    ledger = Ledger()
    ledger.record(peer_id(1), make_report(total=1000, launch=1), 0, watching=True)
    ledger.record(peer_id(1), make_report(total=500, launch=2, at=1), 1, watching=True)
    status = aggregate(ledger, make_status(), make_orders(), 1)
    assert (status.samples_total, status.active_peers) == (1500, 1)


@pytest.mark.parametrize("seed", range(25))
def test_totals_survive_loss_repetition_reordering_and_restarts(seed):
    rng, deliveries, truth = random.Random(seed), [], 0
    for peer in range(5):
        for launch in range(rng.randint(1, 4)):
            total = 0
            for sequence in range(1, (last := rng.randint(1, 8)) + 1):
                total += rng.randrange(100)
                report = make_report(total=total, tokens_total=3 * total, launch=launch, sequence=sequence)
                deliveries += [(peer_id(peer), report)] * rng.randint(int(sequence == last), 3)
            truth += total
    rng.shuffle(deliveries)
    # Each report reaches one of two coordinators. They restart, and copy each other's rows late and out of order.
    ledgers, saved = [Ledger(), Ledger()], [{}, {}]

    def keep(side, launch):
        if launch:
            saved[side][launch.peer_id, launch.report.launch] = launch

    rows = []
    for now, (peer, report) in enumerate(deliveries):
        side = rng.randrange(2)
        keep(side, launch := ledgers[side].record(peer, report, now, watching=True))
        rows += [launch] if launch else []
        if rng.random() < 0.3 and rows:
            keep(side, ledgers[side].merge(rng.choice(rows)))
        if rng.random() < 0.1:
            ledgers[side] = Ledger(saved[side].values())
    for ledger in ledgers:
        for row in rng.sample(rows, len(rows)):
            ledger.merge(row)
        status = aggregate(ledger, make_status(), make_orders(), 0)
        assert (status.samples_total, status.tokens_total, len(status.peers)) == (truth, 3 * truth, 5)


def states(ledger, now):
    return [account.state(now) for account in ledger]


def test_a_peer_is_lost_after_three_missed_reports_and_a_clean_exit_shows_at_once():
    ledger = Ledger()
    ledger.record(peer_id(1), make_report(), 0, watching=True)
    assert states(ledger, 29) == ["training"]
    assert states(ledger, 35) == ["lost"]
    ledger.record(peer_id(1), make_report(sequence=2, state="left", at=36), 36, watching=True)
    assert states(ledger, 36) == ["left"]


def test_an_old_report_found_after_an_outage_does_not_revive_its_peer():
    ledger = Ledger()
    ledger.record(peer_id(1), make_report(), 0, watching=True)
    ledger.record(peer_id(1), make_report(sequence=2, at=100), 600, watching=False)
    assert states(ledger, 600) == ["lost"]


def test_a_peer_with_a_slow_clock_stays_alive_while_its_reports_change():
    ledger = Ledger()
    for sequence in 1, 2:
        ledger.record(peer_id(1), make_report(sequence=sequence, at=sequence), 5000 + sequence, watching=True)
    assert states(ledger, 5010) == ["training"]


def test_an_earlier_launchs_goodbye_does_not_hide_the_current_one():
    ledger = Ledger()
    ledger.record(peer_id(1), make_report(launch=2, at=10), 10, watching=True)
    ledger.record(peer_id(1), make_report(launch=1, at=9, state="left"), 10.5, watching=True)
    assert states(ledger, 11) == ["training"]
