import pytest

from support import make_decision, make_orders, make_report, make_status, peer_id, status_of
from swarmpulse.schemas.report import RUN_PAUSED
from swarmpulse.schemas.status import HeldOut
from swarmpulse.swarm.control.ack_tracker import AckTracker
from swarmpulse.swarm.control.policy import Policy, decide
from swarmpulse.swarm.metrics.credit import with_failed_checks


def causes(statuses, decision=None, **spec):
    policy, orders = Policy(), make_orders(decision, **spec)
    return [verdict and verdict[0] for verdict in (policy.review(orders, status) for status in statuses)]


@pytest.mark.parametrize(
    ("target", "figure"), [("max_steps", "step"), ("max_samples", "samples_total"), ("max_tokens", "tokens_total")]
)
def test_a_target_stops_the_run_when_it_is_reached(target, figure):
    assert causes([make_status(**{figure: done}) for done in (199, 200)], **{target: 200}) == [None, "target"]


def test_the_timeout_comes_before_the_deadline():
    statuses = [make_status(at) for at in (89.9, 90)]
    assert causes(statuses, time_limit=100.0, pre_terminate_time=10.0) == [None, "timeout"]


def losses(*values):
    return [make_status(10.0 * turn, loss=loss, samples_total=turn) for turn, loss in enumerate(values)]


def test_one_lucky_batch_does_not_reach_the_target_loss():
    assert not any(causes(losses(-1e9, 3.0, 3.0, 3.0, 3.0, 0.1, 3.0, 3.0), target_loss=1.0))
    assert causes(losses(3.0, 3.0, 3.0, 0.9, 0.9, 0.9), target_loss=1.0) == [None] * 5 + ["target"]


def test_a_lucky_batch_is_not_counted_again_while_it_is_repeated():
    repeated = [make_status(10.0 * turn, loss=0.1, samples_total=8) for turn in range(20)]
    assert not any(causes(repeated, target_loss=1.0))


def test_a_heavy_minority_does_not_reach_the_target_loss():
    def turn(at):
        honest = make_report(loss=2.0, total=at, at=at)
        return status_of(honest, honest, make_report(loss=0.1, samples=9000, at=at), now=at)

    assert turn(0).loss == pytest.approx(1.8)
    assert not any(causes(map(turn, range(0, 100, 10)), target_loss=1.9))


def idle(*times, **fields):
    return [make_status(at, **{"step": 5} | fields) for at in times]


def test_a_run_stalls_when_nothing_advances():
    assert causes(idle(0, 10, 20, 30), stall_timeout=30.0) == [None, None, None, "stalled"]
    assert not any(causes(idle(0, 10, 20) + idle(30, 40, 50, samples_total=1), stall_timeout=30.0))


def test_batches_that_go_into_no_step_do_not_hide_a_stall():
    def statuses(left_out):
        for at in 0, 10, 20, 30:
            status = status_of(make_report(step=3, total=100 + at))
            yield with_failed_checks(status, left_out and [status.peers[0].id]).model_copy(update={"updated_at": at})

    assert causes(statuses(True), stall_timeout=30.0) == [None, None, None, "stalled"]
    assert not any(causes(statuses(False), stall_timeout=30.0))


def test_our_own_sleep_or_outage_makes_nobody_stalled():
    assert not any(causes(idle(0, 10, 20, 3620, 3630), stall_timeout=30.0))
    assert not any(causes(idle(*range(0, 100, 10), complete=False), stall_timeout=30.0))


def test_a_run_that_has_not_begun_or_is_paused_is_not_stalled():
    assert not any(causes(idle(*range(0, 100, 10), step=None), stall_timeout=30.0))
    assert not any(causes(idle(*range(0, 100, 10)), make_decision(action="pause"), stall_timeout=30.0))


def test_a_stopped_run_is_not_stopped_again():
    assert causes([make_status(step=9)], make_decision(), max_steps=5) == [None]


@pytest.mark.parametrize(
    ("cause", "status", "max_steps", "at_step"),
    [
        ("organiser", make_status(step=40), None, 42),
        ("organiser", make_status(step=40, steps_per_second=0.5), None, 47),
        ("target", make_status(step=200), 200, 200),
        ("organiser", make_status(), None, None),
        ("timeout", make_status(step=40), None, None),
        ("stalled", make_status(step=40), None, None),
    ],
)
def test_the_agreed_step(cause, status, max_steps, at_step):
    assert decide(make_orders(max_steps=max_steps), status, peer_id(1), "stop", cause, "why", 0).at_step == at_step


def test_stale_figures_give_no_agreed_step():
    assert decide(make_orders(), make_status(step=40), peer_id(1), "stop", "organiser", "why", 3600).at_step is None


MARK = make_decision().mark


def test_the_roll_call_is_bounded_and_names_the_silent():
    call = AckTracker(make_decision(), 30, status_of(make_report(), make_report(), make_report(state="left")), now=0)
    reports = make_report(follows=MARK, state="left"), make_report(name="mute"), make_report(state="left")
    call.update(status_of(*reports), make_orders())
    assert not call.closes(29) and not call.peers_are_done(29)
    assert call.closes(30) and call.peers_are_done(30) and not call.closes(31)
    assert str(call).startswith("1 of 2 peers acknowledged the stop; no answer from mute (12D3KooW")


def test_peers_on_their_way_to_the_agreed_step_are_waited_for_but_not_for_ever():
    call = AckTracker(make_decision(at_step=9), 30, status_of(make_report(follows=MARK)), now=0)
    assert call.closes(1)
    assert not call.peers_are_done(600)
    assert call.peers_are_done(1000)


@pytest.mark.parametrize("follows", [None, MARK])
def test_a_peer_that_is_banned_meanwhile_is_not_waited_for(follows):
    call = AckTracker(make_decision(at_step=9), 30, status_of(make_report(), make_report(follows=follows)), now=0)
    orders = make_orders(banned=[peer_id(1)])
    call.update(status_of(make_report(follows=MARK, state="left"), make_report(follows=MARK), orders=orders), orders)
    assert call.closes(1) and call.peers_are_done(1)
    assert str(call) == "1 of 1 peers acknowledged the stop"


def test_peers_that_only_seem_lost_after_our_restart_get_their_time():
    call = AckTracker(make_decision(), 30, status_of(make_report()), now=0)
    call.update(status_of(make_report(), now=600), make_orders())
    assert not call.closes(1)


@pytest.mark.parametrize(
    ("diverged", "healthy", "cause"), [(1, 0, None), (1, 2, None), (2, 2, None), (2, 1, "diverged"), (3, 0, "diverged")]
)
def test_the_run_stops_only_when_most_peers_have_diverged(diverged, healthy, cause):
    status = status_of(*[make_report(state="left", ending="diverged")] * diverged, *[make_report()] * healthy)
    assert causes([status]) == [cause]


def test_peers_that_diverged_before_an_extension_do_not_end_the_run_again():
    status = status_of(*[make_report(state="left", ending="diverged")] * 2, now=60)
    assert causes([status], make_decision(action="extend", issued_at=50.0)) == [None]


def test_a_planned_stop_waits_for_its_step():
    plan = make_decision(action="stop_at", at_step=50)
    assert causes([make_status(step=49), make_status(step=50)], plan) == [None, "organiser"]


def test_a_coordinator_that_is_split_from_the_peers_does_not_call_them_stalled():
    policy, orders = Policy(), make_orders(stall_timeout=30.0)
    assert not any(policy.review(orders, status, split=True) for status in idle(*range(0, 100, 10)))


def test_the_first_to_report_cannot_end_the_run_while_most_are_starting():
    def turn(at):
        return status_of(make_report(10**15, at=at), *[make_report(metrics=None, state="syncing", at=at)] * 8, now=at)

    assert causes(map(turn, [0, 290, 300]), max_steps=100) == [None, None, "target"]


def test_a_heavy_liar_does_not_reach_the_target_loss_while_the_others_are_paused():
    def turn(at):
        honest = make_report(loss=2.0, state="paused", pause_reason=RUN_PAUSED, at=at)
        return status_of(*[honest] * 8, make_report(loss=1.0, samples=10**9, total=10 + at, at=at), now=at)

    assert turn(0).loss < 1.85 and not any(causes(map(turn, range(0, 100, 10)), target_loss=1.85))


def test_an_extension_forgets_the_losses_that_ended_the_run():
    policy, statuses = Policy(), losses(1.2, 0.9, 0.9, 0.9, 1.1)
    assert [policy.review(make_orders(target_loss=1.0), each) for each in statuses][-1]
    assert policy.review(make_orders(target_loss=0.95, term=1), statuses[-1]) is None


def test_the_later_of_two_decisions_taken_apart_stands_and_a_slow_clock_does_not_void_a_resume():
    apart = [make_decision(action="resume", number=2, issued_at=20.0), make_decision(action="pause", issued_at=500.0)]
    orders = make_orders(*apart)
    assert orders.paused
    resume = decide(orders, make_status(), peer_id(1), "resume", "organiser", "go on", now=100.0)
    assert resume.number == 3 and not orders.with_decisions([resume]).paused


def acknowledged(decision, latest=None, **report):
    call = AckTracker(decision, 30, status_of(make_report()), now=0)
    call.update(status_of(make_report(**report)), make_orders(latest, term=latest.term if latest else 0))
    return len(call.answered), len(call.silent)


def test_only_obedience_counts_as_an_acknowledgement():
    stop, pause = make_decision(issued_at=9.0), make_decision(action="pause", issued_at=8.0)
    extension = make_decision(action="extend", number=2, term=1)
    assert acknowledged(stop, obeyed=1, follows=stop.mark) == (1, 0)
    assert acknowledged(stop, extension, obeyed=2, follows=extension.mark) == (0, 1)
    assert acknowledged(pause, obeyed=1, follows=pause.mark) == (0, 1)
    assert acknowledged(pause, obeyed=1, follows=pause.mark, state="paused") == (1, 0)
    assert acknowledged(pause, extension, obeyed=2, follows=extension.mark) == (1, 0)
    assert acknowledged(make_decision(action="checkpoint"), state="left", ending="failed") == (0, 0)
    assert acknowledged(stop, state="left", ending="failed") == (0, 0)
    assert acknowledged(stop, state="left", ending="failed", obeyed=1, follows=stop.mark) == (1, 0)


def test_held_out_loss_ends_a_run_at_its_target_or_when_patience_ends():
    def verdict(policy, *losses, **spec):
        held_out = HeldOut(step=0, loss=3.0, best_step=0, best_loss=3.0)
        for step, loss in enumerate(losses, 1):
            held_out = held_out.followed_by(step, loss)
        return policy.review(make_orders(**spec), make_status(held_out=held_out))

    assert verdict(Policy(), 2.1, target_eval_loss=2.0) is None
    assert verdict(Policy(), 1.9, target_eval_loss=2.0) == ("target", "reached a held-out loss of 1.9")
    assert verdict(policy := Policy(), 3.1, 2.0, 2.5, patience=2) is None
    assert verdict(policy, 3.1, 2.0, 2.5, 2.1, patience=2)[1] == "the held-out loss has not improved since step 2"
    assert verdict(policy, 3.1, 2.0, 2.5, 2.1, patience=2, term=1) is None
    assert verdict(policy, 3.1, 2.0, 2.5, 2.1, 2.1, 2.1, patience=2, term=1) is not None
