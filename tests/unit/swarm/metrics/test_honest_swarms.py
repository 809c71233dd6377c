"""The other half of the guarantee in docs/security.md: honest peers get the plain figures, and no flag."""

import random
from dataclasses import dataclass, field

import pytest

from support import make_decision, make_orders, make_report, make_status, peer_id, status_of
from swarmpulse.schemas.report import RUN_PAUSED, Averaging, Report
from swarmpulse.swarm.control.policy import Policy
from swarmpulse.swarm.control.target_loss import TargetLoss
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.meter import Meter
from swarmpulse.swarm.metrics.progress import aggregate

PERIOD, TURNS, BATCH = 10.0, 60, 8
LOSSES = {
    "steady": lambda rng, turn: rng.gauss(2, 0.05),
    "noisy": lambda rng, turn: rng.lognormvariate(0.5, 0.5),
    "falling": lambda rng, turn: (1 + 9 * 0.9**turn) * rng.uniform(0.7, 1.3),
    "near zero": lambda rng, turn: rng.expovariate(1) if rng.random() < 0.1 else rng.expovariate(1000),
}


@dataclass
class Volunteer:
    """Counts its batches with the product's meter, and takes the swarm's step."""

    batches_per_turn: int
    arrives: int
    one_batch_only: bool
    away: range
    sleeps: bool
    difficulty: float
    meter: Meter = field(default_factory=Meter)
    sequence: int = 0

    def report(self, turn, run_paused, draw_loss):
        """None while it is not there."""
        now = turn * PERIOD
        if turn < self.arrives or (self.sleeps and turn in self.away):
            return None
        state = {"state": "training"}
        if self.one_batch_only and self.meter.batches:
            state = {"state": "left", "ending": "finished"}
        elif run_paused or turn in self.away:
            state = {"state": "paused", "pause_reason": RUN_PAUSED if run_paused else "outside its hours"}
            state["rested"] = not run_paused
            self.meter.forget_pace()
        else:
            count = 1 if self.one_batch_only else self.batches_per_turn
            for batch in range(count):
                self.meter.add(10 * turn, self.difficulty * draw_loss(), BATCH, 64, now - PERIOD * (1 - batch / count))
        self.sequence += 1
        report = Report(
            launch="0" * 16,
            sequence=self.sequence,
            sent_at=now,
            started_at=(self.arrives - 1) * PERIOD,
            period=PERIOD,
            metrics=self.meter.metrics(now),
            samples_total=self.meter.samples_total,
            tokens_total=self.meter.tokens_total,
            tokens_per_second=self.meter.tokens.per_second(now),
            steps_per_second=1.0,
            averaging=Averaging(),
            **state,
        )
        self.meter.close_window()
        return report


def volunteers(rng):
    steady = Volunteer(rng.choice([1, 100]), 1, False, range(0), False, 1.0)
    others = [
        Volunteer(
            batches_per_turn=rng.choice([1, 1, 10, 100]),
            arrives=rng.choice([1, rng.randrange(1, TURNS)]),
            one_batch_only=rng.random() < 0.4,
            away=range(start := rng.randrange(2 * TURNS), start + rng.randint(6, 30)),
            sleeps=rng.random() < 0.5,
            difficulty=rng.uniform(1, 1.45),
        )
        for _ in range(rng.randint(2, 8))
    ]
    return [steady, *others]


@pytest.mark.parametrize("losses", LOSSES)
@pytest.mark.parametrize("seed", range(15))
def test_an_honest_swarm_gets_the_plain_figures_and_no_flag(seed, losses):
    rng, ledger, status, last = random.Random(seed), Ledger(), make_status(), {}
    swarm, pause = volunteers(rng), range(start := rng.randrange(5, TURNS), start + 5)
    compared = 0
    for turn in range(1, TURNS + 1):
        now, before, woken = turn * PERIOD, status, False
        for number, each in enumerate(swarm):
            if report := each.report(turn, turn in pause, lambda turn=turn: LOSSES[losses](rng, turn)):
                woken |= number in last and last[number].sent_at < now - PERIOD
                ledger.record(peer_id(number), report, now, watching=True)
                last[number] = report
        status = aggregate(ledger, status, make_orders(make_decision(action="pause") if turn in pause else None), now)

        assert status.flagged == {}
        assert before.samples_total <= status.samples_total == sum(each.meter.samples_total for each in swarm)
        assert status.tokens_total == sum(each.meter.tokens_total or 0 for each in swarm)
        training = [each.metrics for each in last.values() if each.state == "training" and now - each.sent_at <= 31]
        if turn in pause:
            assert status.step >= before.step
        elif not woken:  # a sleeper's first report mixes old work with new, and does not vote
            weighted = sum(each.mean_loss * each.samples_accumulated for each in training)
            assert status.loss == pytest.approx(weighted / sum(each.samples_accumulated for each in training))
            assert status.step == sorted(each.step for each in training)[(len(training) - 1) // 2]
            assert (status.samples_per_second or 0) == pytest.approx(sum(each.samples_per_second for each in training))
            compared += 1
    assert compared > TURNS / 2


def played(*turns, orders=None):
    """The status after each turn, in which peer number n sends the nth report, if any."""
    ledger, status, statuses = Ledger(), make_status(), []
    for turn, reports in enumerate(turns, 1):
        for number, fields in enumerate(reports):
            if fields is not None:
                report = make_report(**{"at": turn * PERIOD, "sequence": turn, "total": 100 * turn} | fields)
                ledger.record(peer_id(number), report, turn * PERIOD, watching=True)
        is_last = turn == len(turns)
        statuses.append(
            status := aggregate(ledger, status, orders if orders and is_last else make_orders(), turn * PERIOD)
        )
    return statuses


def test_visitors_who_leave_after_one_batch_do_not_set_the_pace():
    visitor = make_report(samples=8, rate=0.0, state="left")
    status = status_of(make_report(564, total=18_296, rate=900.0, at=20, started_at=0.0), visitor, visitor, now=20)
    assert (status.samples_total, status.flagged) == (18_312, {})
    assert Policy().review(make_orders(max_samples=18_000), status)[0] == "target"


def test_visitors_do_not_shield_a_liar_from_one_steady_peer():
    visitor = make_report(samples=8, rate=0.0, state="left")
    status = status_of(make_report(), make_report(total=10**12, rate=1e9), visitor, visitor)
    assert (status.samples_total, status.flagged["counter_jumped"]) == (26, 1)


def test_a_veteran_is_no_outlier_among_latecomers_who_count_their_own_steps():
    assert status_of(make_report(50_000), make_report(1), make_report(2)).flagged == {}


HALTS = {
    "pause": {"state": "paused", "pause_reason": RUN_PAUSED},
    "stop": {"state": "stopping"},
    "end": {"state": "left"},
}


@pytest.mark.parametrize("halt", HALTS)
@pytest.mark.parametrize("absence", ["own hours", "sleep"])
def test_a_peer_that_has_rested_does_not_bring_back_its_old_figures(halt, absence):
    old, new = {"step": 1, "loss": 6.0, "total": 8}, {"step": 564, "loss": 2.0}
    resting = (
        old | {"state": "paused", "pause_reason": "outside its hours", "rested": True}
        if absence == "own hours"
        else None
    )
    back = old | HALTS[halt] | ({"sequence": 2} if absence == "sleep" else {})
    decision = make_decision(action="pause" if halt == "pause" else "stop", issued_at=95.0)
    turns = [old, new], *[[resting, new]] * 8, [back, new | HALTS[halt]]
    status = played(*turns, orders=make_orders(decision))[-1]
    assert (status.step, status.loss) == (564, 2.0)


def test_a_reader_that_missed_the_rest_is_told_of_it():
    status = status_of(make_report(1, 6.0, rested=True, **HALTS["pause"]), make_report(564, **HALTS["pause"]))
    assert (status.step, status.loss) == (564, 2.0)


def test_visitors_who_left_just_before_the_end_do_not_set_the_last_figures():
    visitor, steady = {"step": 1, "loss": 6.0, "state": "left"}, {"step": 564}
    status = played([steady], [steady, visitor, visitor], [steady | {"state": "left"}])[-1]
    assert (status.step, status.loss) == (564, 2.0)


UNEQUAL = [{"loss": 2.0}, {"loss": 2.05}, {"loss": 2.9}]


def test_losses_that_differ_give_their_plain_mean():
    assert all((each.loss, each.flagged) == (pytest.approx(6.95 / 3), {}) for each in played(*[UNEQUAL] * 20))


def test_a_high_loss_is_flagged_only_once_it_has_lasted_and_never_for_a_latecomer():
    statuses = played(*[[{"step": 90}, {"step": 90}, {"step": 90, "loss": 8.0}]] * 7, [{"step": 90}] * 3)
    assert [(each.loss, bool(each.flagged)) for each in statuses] == [(4, False)] * 5 + [(2, True)] * 2 + [(2, False)]
    late = played(*[[{"step": 90}, {"step": 90}, {"step": 9, "loss": 8.0}]] * 9)[-1]
    assert (late.loss, "loss_outlier" in late.flagged) == (4, False)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "gone", [None, {"state": "left"}, {"state": "paused", "pause_reason": "on battery", "rested": True}]
)
@pytest.mark.parametrize("target", [2.02, 2.25])
def test_a_change_in_who_is_awake_reaches_no_target_but_learning_does(target, gone, restart):
    statuses = played(*[UNEQUAL] * 8, *[[UNEQUAL[0], gone, gone]] * 200, *[[{"loss": 1.7}, gone, gone]] * 3)
    policy, orders = Policy(), make_orders(target_loss=target)
    verdicts = [policy.review(orders, status) for status in statuses[:100]]
    policy = Policy(TargetLoss(policy.loss.profiles)) if restart else policy
    verdicts += [policy.review(orders, status) for status in statuses[100:]]
    assert not any(verdicts[:-1]) and verdicts[-1][0] == "target"


def test_a_ban_frees_the_target_from_an_absent_peer():
    statuses, policy = played(*[UNEQUAL] * 8, *[[*UNEQUAL[:2], None]] * 20), Policy()
    assert not any(policy.review(make_orders(target_loss=2.1), status) for status in statuses[:-3])
    banned = make_orders(target_loss=2.1, banned=[peer_id(2)])
    assert [policy.review(banned, status) for status in statuses[-3:]][-1]
