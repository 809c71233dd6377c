"""Whose step, and whose weights, count in an all-reduce run."""

import pytest

from support import peer_id
from swarmpulse.schemas.report import CopyOffer
from swarmpulse.schemas.status import Standing
from swarmpulse.swarm.allreduce.final_weights import Mark, final_weights
from swarmpulse.swarm.allreduce.reconciliation import Member, Reconciliation, reconcile, starting_point


@pytest.mark.parametrize(
    ("own", "other", "verdict"),
    [
        (5, Member(6, True), Reconciliation("catch_up", 6)),
        (5, Member(9, False), Reconciliation("proceed", 5)),
        (6, Member(5, True), Reconciliation("proceed", 5)),
        (9, Member(5, True), Reconciliation("abandon", 5)),
    ],
)
def test_a_client_follows_whoever_can_send_weights(own, other, verdict):
    assert reconcile(own, [Member(own, False), other]) == verdict


@pytest.mark.parametrize(
    ("own", "facts", "outcome"),
    [
        (0, {}, "train"),
        (7, {"model_step": 7}, "train"),
        (0, {"model_step": 7}, "refuse"),
        (0, {"model_step": 1}, "refuse"),
        (0, {"model_step": 1, "other_trainers": 1}, "train"),
        (3, {"model_step": 7}, "rewind"),
        (0, {"model_step": 7, "holders": 1}, "download"),
        (0, {"model_step": 7, "kept_copy": CopyOffer(node=peer_id(1), digest="0" * 64, step=3)}, "download"),
    ],
)
def test_where_a_peer_starts(own, facts, outcome):
    run = Standing(peer_id=peer_id(2), sent_at=0.0, contributors=1, active_peers=1, **facts)
    assert starting_point(own, run, start_over=False) == outcome
    assert starting_point(own, run, start_over=True) == outcome.replace("refuse", "rewind")


def test_the_final_weights_are_the_furthest_and_then_the_most_shared():
    alone, shared, early = Mark(5, 1, "ff", True), Mark(5, 3, "01", True), Mark(4, 9, "aa", True)
    assert final_weights(alone, [shared, early]) == final_weights(early, [alone, shared]) == shared
    assert early.priority < alone.priority < shared.priority < 6
    assert final_weights(Mark(9, 1, "bb", False), [shared]) is None
