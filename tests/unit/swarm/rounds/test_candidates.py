"""Which of a peer's updates is checked."""

import random
from collections import Counter

import pytest

from swarmpulse.swarm.rounds.checks.candidates import Candidates
from swarmpulse.swarm.rounds.checks.trust import Trust
from swarmpulse.swarm.rounds.staleness import MAX_AGE
from swarmpulse.swarm.rounds.updates import WITNESS_SIZE, Update, Witness


def offer(candidates, name, counted, step=0):
    update = Update("", 4, name, None, ((0, 4),), [Witness(0, bytes(WITNESS_SIZE))] * 4)
    candidates.offer("peer", update, step, update.spans, 16, counted)


def test_updates_are_checked_by_their_share_of_the_credit():
    candidates, checked = Candidates(Trust(), random.Random(0)), Counter()
    for _ in range(1000):
        for name, counted in (b"large", 9), (b"small", 1), (b"refused", 0):
            offer(candidates, name, counted)
        checked[candidates.take(0).gradients] += 1
    assert checked == pytest.approx({b"large": 900, b"small": 100}, abs=30)


def test_a_refused_update_is_checked_if_no_other_is_recent():
    candidates = Candidates(Trust())
    offer(candidates, b"old", 4)
    offer(candidates, b"refused", 0, step=MAX_AGE + 1)
    assert candidates.take(MAX_AGE + 1).gradients == b"refused"
