"""Whom the screens blame when peers differ."""

import pytest
import torch

from swarmpulse.schemas.checks import CheckHistory
from swarmpulse.swarm.rounds.checks.screen import Screen
from swarmpulse.swarm.rounds.checks.trust import Trust
from swarmpulse.swarm.rounds.codecs.top_k import Entries


def update(scale=1.0):
    return [Entries(torch.arange(2048), scale * torch.randn(2048))]


def faults(trust, *sizes):
    screen = Screen(trust)
    return [screen.fault_of(peer, update(scale), 4, 0) for peer, scale in sizes]


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_majority_tells_which_size_is_wrong(recomputes):
    sizes = [("wild", 1e4), ("a", 1), ("b", 1), ("tiny", 1e-4), ("a", 1), ("wild", 1e4), ("empty", 0)]
    assert faults(Trust(recomputes=recomputes), *sizes) == [None] * 5 + ["outsized", "zeros"]


def test_one_tiny_peer_cannot_have_the_only_other_one_refused():
    assert not any(faults(Trust(), ("honest", 1), ("tiny", 1e-4), ("honest", 1)))
    assert not any(faults(Trust(recomputes=True), ("tiny", 1e-4), ("honest", 1)))
    assert not any(faults(Trust({"tiny": CheckHistory(left_out="noise")}), ("tiny", 1e-4), ("honest", 1)))


def test_a_peers_own_size_protects_it_however_slow_it_is():
    screen = Screen(Trust())
    sent = [("honest", 1, 0), ("tiny", 1e-4, 590), ("honest", 1, 600)]
    assert not any(screen.fault_of(peer, update(scale), 4, at) for peer, scale, at in sent)


def test_of_two_peers_the_one_that_has_changed_is_refused():
    assert faults(Trust(), ("a", 1), ("b", 1), ("b", 1e4), ("b", 1e4), ("a", 1)) == [
        None,
        None,
        *["outsized"] * 2,
        None,
    ]


@pytest.mark.parametrize(("left_out", "fault"), [(None, "copied"), ("noise", None)])
def test_only_a_peer_that_waits_to_be_checked_may_repeat_itself(left_out, fault):
    screen, same = Screen(Trust({"peer": CheckHistory(left_out=left_out)}, recomputes=True)), update()
    assert [screen.fault_of("peer", same, 4, 0) for _ in range(2)] == [None, fault]


def test_two_peers_far_apart_are_in_doubt_until_a_third_comes():
    def doubt(*sizes):
        screen = Screen(Trust())
        for peer, scale in sizes:
            screen.fault_of(peer, update(scale), 4, 0)
        return screen.doubt

    assert doubt(("large", 1e3), ("small", 1)) == doubt(("small", 1), ("large", 1e3)) == ("small", "large")
    assert doubt(("a", 1), ("b", 50)) is doubt(("a", 1), ("b", 1), ("large", 1e3)) is None


def test_peers_are_held_against_each_other_however_long_a_step_takes():
    screen = Screen(Trust())
    sent = [("a", 1, 0), ("b", 1, 0), ("wild", 1e4, 1)]
    assert [screen.fault_of(peer, update(size), 4, 3600 * step, step=step) for peer, size, step in sent][
        -1
    ] == "outsized"


def test_recomputed_sizes_that_fit_nobody_blame_nobody():
    trust = Trust(recomputes=True)
    trust.gradient_norms.append(1e-9)
    assert not any(faults(trust, ("a", 1), ("b", 1), ("a", 1)))
