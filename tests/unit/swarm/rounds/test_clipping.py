"""Who decides how large an update may be."""

import math
import random

from swarmpulse.swarm.rounds.checks.clipping import NormClipper
from swarmpulse.swarm.rounds.staleness import MAX_AGE


def factors(clipper, *norms, step=0):
    return [clipper.factor(peer, norm, 4, step) for peer, norm in norms]


def test_of_two_peers_neither_can_shrink_or_outgrow_the_other():
    assert factors(NormClipper(), *[("honest", 1), ("tiny", 1e-14)] * 9) == [1] * 18
    assert factors(NormClipper(), *[("honest", 1), ("huge", 48)] * 9) == [1, 1.5 / 48] * 9


def test_a_majority_clips_the_one_that_came_first():
    assert factors(NormClipper(), ("huge", 48), ("a", 1), ("b", 1), ("huge", 48))[-1] == 1.5 / 48


def test_peers_that_have_gone_lose_their_say():
    lapsing, forgetting = NormClipper(), NormClipper()
    for clipper in lapsing, forgetting:
        assert factors(clipper, ("a", 1e-9), ("b", 1e-9), ("honest", 1))[-1] < 1e-8
    assert factors(lapsing, ("honest", 1), step=MAX_AGE) < [1e-8]
    assert factors(lapsing, ("honest", 1), step=MAX_AGE + 1) == [1]
    forgetting.forget(["a", "b"])
    assert factors(forgetting, ("honest", 1)) == [1]


def test_a_tiny_peer_cannot_wear_the_other_down_through_its_batch_sizes_or_its_pauses():
    clipper, rng = NormClipper(), random.Random(0)
    clipper.factor("honest", 2, 4, 0)
    for step in range(0, 200 * (MAX_AGE + 1), MAX_AGE + 1):
        clipper.factor("tiny", 1e-14, 4, step)
        samples = rng.choice([1, 4, 16])
        assert clipper.factor("honest", math.sqrt(samples), samples, step) >= 0.25


def test_what_a_majority_has_clipped_stays_clipped_when_two_are_left():
    clipper = NormClipper()
    factors(clipper, ("huge", 48), ("a", 1), ("b", 1), ("huge", 48))
    clipper.forget(["b"])
    assert factors(clipper, ("huge", 48)) == [1.5 / 48]
