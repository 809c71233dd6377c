from support import make_decision, make_orders, make_spec, peer_id
from swarmpulse.swarm.control.recovery import decisions_to_repeat, merged_spec

FIRST = make_spec(max_steps=10)
EXTENDED = FIRST.model_copy(update={"max_steps": 20, "term": 1}).revised("extended", 5.0)


def test_a_lost_revision_is_taken_as_it_is_and_a_known_or_foreign_one_is_no_news():
    assert merged_spec([FIRST], EXTENDED, 9.0) == EXTENDED
    assert merged_spec([FIRST, EXTENDED], FIRST, 9.0) is None
    assert merged_spec([FIRST], EXTENDED.model_copy(update={"instance": "f" * 16}), 9.0) is None


def test_what_was_changed_after_the_restore_is_kept_and_outranks_both():
    lost = EXTENDED.model_copy(update={"banned": [peer_id(1)]})
    ours = FIRST.model_copy(update={"banned": [peer_id(2)]}).revised("banned", 8.0)
    merged = merged_spec([FIRST, ours], lost, 9.0)
    assert (merged.revision, merged.term, merged.max_steps, merged.banned) == (3, 1, 20, [peer_id(1), peer_id(2)])


def test_only_a_decision_that_came_after_all_that_was_lost_is_repeated():
    extension = make_decision(action="extend", term=1, revision=2, issued_at=5.0)
    for issued_at, expected in (8.0, [("stop", 1, 2)]), (3.0, []):
        before = make_orders(make_decision(issued_at=issued_at))
        after = make_orders(extension, term=1, revision=2)
        repeated = decisions_to_repeat(before, after, [extension], 5.0, 9.0)
        assert [(each.action, each.term, each.number) for each in repeated] == expected
