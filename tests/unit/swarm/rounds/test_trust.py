"""Who is left out of steps, who is proven, and who is checked next."""

import random
from collections import Counter

import pytest

from swarmpulse.schemas.checks import Check, CheckHistories, CheckHistory
from swarmpulse.swarm.rounds.checks.clipping import RecentNorms
from swarmpulse.swarm.rounds.checks.trust import Trust

CHECKS = {
    "honest": lambda rng: Check(rng.random() > 0.005, rng.gauss(25, 20)),
    "points_away": lambda rng: Check(True, rng.gauss(-25, 15)),
    "noise": lambda rng: Check(True, rng.gauss(0, 1)),
    "not_computed": lambda rng: Check(rng.random() < 0.1, rng.gauss(25, 20)),
}


def checks_until(trust, kind, rng, condition, most):
    for _ in range(most):
        trust.checked("peer", CHECKS[kind](rng))
        if condition():
            return True
    return False


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("fault", ["points_away", "noise", "not_computed"])
def test_a_peer_is_left_out_only_while_it_is_bad(fault, seed):
    trust, rng = Trust(recomputes=True), random.Random(seed)
    assert not checks_until(trust, "honest", rng, lambda: trust.left_out, 300) and trust.proven == {"peer"}
    assert checks_until(trust, fault, rng, lambda: trust.left_out, 25)
    assert (trust.left_out, trust.proven) == ({"peer": fault}, set())
    trust = Trust(
        CheckHistories.model_validate_json(CheckHistories(peers=trust.histories).model_dump_json()).peers,
        recomputes=True,
    )
    assert not checks_until(trust, fault, rng, lambda: not trust.left_out, 100)
    assert checks_until(trust, "honest", rng, lambda: not trust.left_out, 40)


@pytest.mark.parametrize("seed", range(10))
def test_an_honest_peer_with_faint_alignments_stays_in(seed):
    trust, rng = Trust(recomputes=True), random.Random(seed)
    for _ in range(300):
        trust.checked("peer", Check(True, rng.gauss(2, 2.5)))
        assert not trust.left_out


@pytest.mark.parametrize(
    "stretch", [[-28.6, -28.2, -28.4, -27.9, -28.8], [-2.7, -3.0, -3.7, -3.1, -3.4, -2.9, -3.3, -4.1, -3.0, -3.5]]
)
def test_a_few_like_results_against_an_honest_peer_do_not_leave_it_out(stretch):
    trust = Trust(recomputes=True)
    for alignment in 9.0, 12.0, *stretch:
        trust.checked("peer", Check(True, alignment))
        assert not trust.left_out


@pytest.mark.parametrize("recomputes", [False, True])
def test_screens_alone_prove_a_peer_and_bring_it_back_only_where_nothing_is_recomputed(recomputes):
    trust = Trust(recomputes=recomputes)
    for fault in ["zeros", None, None] * 8:
        trust.screened("peer", fault, 0)
    assert not trust.left_out and not trust.proven
    for fault in ["zeros"] * 4:
        trust.screened("peer", fault, 0)
    assert trust.left_out == {"peer": "zeros"}
    for _ in range(16):
        trust.screened("peer", None, 0)
    assert (bool(trust.left_out), bool(trust.proven)) == (recomputes, not recomputes)


def test_time_proves_a_slow_peer_but_never_one_that_overclaims():
    trust = Trust()
    trust.screened("slow", None, 0)
    for now in range(200):
        trust.screened("greedy", None, now, overclaims=True)
        trust.review(now)
        assert trust.proven == ({"slow"} if now >= 60 else set())


def test_while_checks_are_interrupted_screens_forgive_only_what_screens_found():
    trust = Trust(recomputes=True)
    for _ in range(4):
        trust.checked("lazy", Check(False, 20.0))
        trust.screened("mended", "zeros", 0)
    trust.interrupted = True
    for peer in ["lazy", "mended"] * 16:
        trust.screened(peer, None, 0)
    trust.review(1000)
    assert (trust.left_out, trust.proven) == ({"lazy": "not_computed"}, set())


def test_newcomers_and_suspects_come_first_and_nobody_is_passed_over():
    trust = Trust(recomputes=True)
    for peer in ["good", "suspect"] * 3:
        trust.checked(peer, Check(True, 20.0))
    trust.checked("suspect", Check(False, 20.0))
    turns = Counter(trust.next_to_check(dict.fromkeys(["good", "suspect", "new"], 0.0)) for _ in range(100))
    assert min(turns["new"], turns["suspect"]) > 3 * turns["good"] > 0


def test_the_memory_of_peers_is_bounded():
    trust = Trust()
    for peer in range(4200):
        trust.screened(str(peer), None, 0)
    assert len(trust.histories) == 4096


def test_recent_norms_allow_for_the_number_of_samples_and_fade():
    norms = RecentNorms()
    for norm in 2.0, 1.0:
        norms.note("peer", norm, 4, 0, 0)
    assert [norms.peaks(samples, 1, 9)["peer"] for samples in (4, 8, 1)] == [2, 4, 1]
    assert norms.peaks(4, 1000, 2) and not norms.peaks(4, 1000, 3)


def test_only_checks_prove_a_peer_where_updates_are_recomputed():
    trust = Trust({"earlier": CheckHistory(proven=True)}, recomputes=True)
    for now, trust.interrupted in enumerate([True] * 100 + [False] * 100):
        trust.screened("new", None, now)
        trust.review(now)
        assert trust.proven == set()
    for _ in range(3):
        trust.checked("new", Check(True, 20.0))
    trust.review(200)
    assert trust.proven == {"new"}
