"""The guarantee in docs/security.md, as a property of whole runs in which up to a third of the peers lie."""

import random

import pytest

from support import make_decision, make_orders, make_report, make_status, peer_id, status_of
from swarmpulse.schemas.base import MAX_COUNT
from swarmpulse.schemas.report import Averaging, Sketch
from swarmpulse.swarm.allreduce.weight_sources import sources
from swarmpulse.swarm.control.policy import Policy
from swarmpulse.swarm.metrics.health import keep_sketch
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.progress import aggregate

PERIOD, TURNS, RATIO = 10.0, 30, 200


def honest_report(rng, rate, turn):
    work = round(rate * PERIOD)
    step, loss, at = 100 + turn + rng.randrange(3), rng.uniform(1.9, 2.1), turn * PERIOD
    fields = {"tokens_total": 8 * work * turn, "tokens_per_second": 8 * rate, "started_at": 0.0}
    return make_report(step, loss, work, total=work * turn, rate=rate, at=at, sequence=turn, **fields)


def absurd_report(rng, turn):
    """The values that break the stock monitor."""
    total = rng.choice([10**15 * turn, 10**15 // turn, 1000 // turn])
    return make_report(10**15, -1e9, 10**12, total=total, rate=1e12, at=turn * PERIOD, sequence=turn)


def any_report(rng, turn):
    """Each field is drawn by itself from all magnitudes, the believable ones included."""

    def count():
        return min(MAX_COUNT, int(10 ** rng.uniform(0, rng.choice([4, 7, 18]))) - 1)

    loss = rng.choice([rng.uniform(0, 4), -float(count()), float(count())])
    fields = {"tokens_total": count(), "tokens_per_second": float(count()), "launch": rng.choice([1, 1, turn])}
    fields |= {"at": rng.choice([turn * PERIOD, rng.uniform(0, 1e6)]), "period": rng.choice([0.05, PERIOD, 300.0])}
    fields |= {"state": rng.choice(["training"] * 4 + ["left"]), "ending": rng.choice([None, "diverged"])}
    return make_report(count(), loss, count(), total=count(), rate=float(count()), sequence=turn, **fields)


def runs(seed, lie):
    """Each turn's status, honest reports and stop. The targets lie just beyond what the honest peers reach."""
    rng, ledger, status, policy = random.Random(seed), Ledger(), make_status(), Policy()
    rates = [rng.uniform(10, 30) for _ in range(rng.randint(2, 14))]
    liars = range(len(rates), len(rates) + rng.randint(1, len(rates) // 2))
    orders = make_orders(max_steps=100 + TURNS + 3, target_loss=1.89)
    for turn in range(1, TURNS + 1):
        honest, now = [honest_report(rng, rate, turn) for rate in rates], turn * PERIOD
        for number, report in [*enumerate(honest), *((liar, lie(rng, turn)) for liar in liars)]:
            ledger.record(peer_id(number), report, now, watching=True)
        status = aggregate(ledger, status, orders, now)
        yield status, honest, {peer_id(liar) for liar in liars}, policy.review(orders, status)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_a_third_report_the_figures_stay_within_the_stated_bounds(seed):
    for status, honest, liars, stop in runs(seed, any_report):
        steps, losses = [each.metrics.step for each in honest], [each.metrics.mean_loss for each in honest]
        rates = [each.metrics.samples_per_second for each in honest]
        slack = max(2 * (max(losses) - min(losses)), 0.1 * max(losses))
        assert min(steps) <= status.step <= max(steps)
        assert min(losses) - slack <= status.loss <= max(losses) + slack
        assert 0.999 * sum(rates) <= status.samples_per_second <= 1.001 * sum(rates) + len(liars) * RATIO * max(rates)
        work = sum(each.samples_total for each in honest)
        most = RATIO * max(rates) * (status.updated_at + 6 * PERIOD)
        assert work <= status.samples_total <= work + len(liars) * most
        assert stop is None
        assert not any(peer.flags for peer in status.peers if peer.id not in liars and len(honest) > 5)


@pytest.mark.parametrize("seed", range(20))
def test_absurd_values_are_flagged_and_left_out(seed):
    for turn, (status, honest, liars, stop) in enumerate(runs(seed, absurd_report), 1):
        truth = status_of(*honest, now=status.updated_at)
        assert truth.step <= status.step <= max(each.metrics.step for each in honest) and stop is None
        assert status.samples_per_second == pytest.approx(truth.samples_per_second)
        assert status.loss == pytest.approx(truth.loss)
        for peer in status.peers:
            assert {"step_outlier", "loss_outlier", "speed_outlier"} <= set(peer.flags) or peer.id not in liars
        if turn > 3:  # a believable first count is found out once it runs backwards or jumps
            assert status.samples_total == truth.samples_total


def test_an_honest_peer_a_hundred_times_faster_keeps_all_its_credit():
    rng, ledger = random.Random(0), Ledger()
    for turn in range(1, TURNS):
        for number, rate in enumerate([10, 10, 10, 1000]):
            ledger.record(peer_id(number), honest_report(rng, rate, turn), turn * PERIOD, watching=True)
        status = aggregate(ledger, make_status(), make_orders(), turn * PERIOD)
        assert (status.samples_total, status.samples_per_second, status.flagged) == (10300 * turn, 1030, {})


def test_a_higher_ratio_gives_a_doubted_peer_its_credit_back():
    reports = [honest_report(random.Random(0), rate, 20) for rate in (10, 10, 10_000)]
    assert status_of(*reports, now=200).samples_total == 4000
    assert status_of(*reports, now=200, orders=make_orders(max_speed_ratio=2000.0)).samples_total == 2_004_000


def test_a_ban_takes_a_peer_out_of_every_figure():
    reports = make_report(5, loss=1.0), make_report(3, loss=3.0, total=15)
    status = status_of(*reports, orders=make_orders(banned=[peer_id(1)]))
    assert status == status_of(reports[0]).model_copy(update={"banned": 1})


def flagged(*reports):
    return {peer.id: peer.flags for peer in status_of(*reports).peers if peer.flags}


def test_stragglers_and_failed_rounds_are_flagged():
    fine, failing = Averaging(), Averaging(failing=True, failed_rounds=3)
    reports = [make_report(100, averaging=each) for each in (fine, fine, failing, fine)]
    assert flagged(*reports, make_report(90, averaging=fine), make_report(90), make_report(40)) == {
        peer_id(2): ["averaging_failed"],
        peer_id(4): ["straggler"],
        peer_id(6): ["straggler"],
    }


@pytest.mark.parametrize(("pace", "stragglers"), [(None, []), (5.0, []), (0.1, ["straggler"])])
def test_a_report_that_is_merely_older_than_the_coordinators_step_is_no_straggler(pace, stragglers):
    ledger = Ledger()
    ledger.record(peer_id(0), make_report(1, averaging=Averaging(), steps_per_second=pace), 0.0, watching=False)
    status = aggregate(ledger, make_status(model_step=20), make_orders(task={"sync": {"method": "sparse"}}), 0.0)
    assert status.peers[0].flags == stragglers


def test_weights_are_compared_at_a_step_that_peers_have_in_common():
    def report(last_step, error):
        sketches = []
        for step in range(1, last_step + 1):
            sketches = keep_sketch(sketches, Sketch(step=step, norm=10.0, values=(step + error, 0.0, 0.0, 0.0)))
        return make_report(last_step, averaging=Averaging(sketches=sketches))

    assert flagged(report(17, 0), report(18, 1e-5), report(19, 0)) == {}
    assert flagged(report(17, 0), report(18, 0.5), report(19, 0)) == {peer_id(1): ["weights_differ"]}


def test_a_ban_also_takes_back_the_figures_that_ended_the_run():
    ledger, stop = Ledger(), make_decision(cause="target")
    for number, step in enumerate([5, 5, 10**18]):
        ledger.record(peer_id(number), make_report(step, state="left"), 0, watching=True)
    ended = make_status(step=10**18, eval_loss=-1e9)
    status = aggregate(ledger, ended, make_orders(stop, banned=[peer_id(2)]), 0)
    assert (status.step, status.eval_loss) == (5, None)


def test_the_final_weights_are_those_of_most_peers_also_when_they_have_left():
    def chosen(*peers):
        ledger = Ledger()
        for number, (state, weights) in enumerate(peers):
            averaging = Averaging(contact=peer_id(number), final=weights * 16)
            ledger.record(peer_id(number), make_report(state=state, averaging=averaging), 0, watching=True)
        return [
            each.final[0] for each in sources(ledger, aggregate(ledger, make_status(), make_orders(), 0), final=True)
        ]

    assert chosen(("stopping", "b"), ("stopping", "a"), ("left", "a"), ("left", "a")) == ["a"]
    assert chosen(("stopping", "b"), ("left", "a"), ("left", "a")) == []
