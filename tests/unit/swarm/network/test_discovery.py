import pytest

from support import peer_id
from swarmpulse import JoinError
from swarmpulse.schemas.calls import Offer
from swarmpulse.swarm.network.discovery import choose

OWNER, OTHER = peer_id(1), peer_id(2)
REAL, RIVAL = Offer(run_id="run", owner=OWNER), Offer(run_id="run", owner=OTHER)


def chosen(*offers, run_id=None, owner=None, remembered=(), seeds=()):
    return choose(set(offers), run_id, owner, dict(remembered), set(seeds))


def test_one_answer_is_taken_and_an_owner_outranks_none():
    assert chosen(REAL) == chosen(REAL, Offer(run_id="run")) == REAL


def test_no_answer_leaves_only_what_was_named_or_remembered():
    assert chosen() is None
    assert chosen(run_id="run") == Offer(run_id="run")
    assert chosen(run_id="run", remembered={"run": OWNER}) == REAL


def test_two_answers_are_listed_and_a_flag_picks_one():
    with pytest.raises(JoinError) as error:
        chosen(REAL, RIVAL)
    assert f"--coordinator {OWNER}" in str(error.value) and f"--coordinator {OTHER}" in str(error.value)
    assert chosen(REAL, RIVAL, owner=OWNER) == REAL


def test_an_unknown_run_id_shows_those_on_offer():
    with pytest.raises(JoinError, match=r"no run typo.*--run_id run"):
        chosen(REAL, run_id="typo")


def test_hearsay_cannot_replace_a_remembered_owner():
    assert chosen(REAL, RIVAL, remembered={"run": OWNER}) == REAL
    with pytest.raises(JoinError, match=f"another coordinator, {OWNER}"):
        chosen(RIVAL, remembered={"run": OWNER})
    assert chosen(RIVAL, remembered={"run": OWNER}, seeds=[OTHER]) == RIVAL
