"""After an owner's backup is restored, merges the specs and decisions that it lost with those it has made since."""

from collections.abc import Sequence
from typing import Any

from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.control.orders import Orders

_BOOKKEEPING = {"revision", "revised_at", "change"}


def made_at(spec: RunSpec) -> float:
    return spec.revised_at or spec.started_at


def merged_spec(history: Sequence[RunSpec], found: RunSpec, now: float) -> RunSpec | None:
    """The spec to append to `history` (oldest first): `found` with our later changes replayed. None if no change."""
    ours = history[-1]
    if found in history or found.instance != ours.instance:
        return None
    base = next((each for each in reversed(history) if made_at(each) <= made_at(found)), None)
    merged = found.model_copy(update=_replayed(base, ours, found) if base else {})
    if _content(merged) == _content(found) and found.revision > ours.revision:
        return found
    if _content(merged) == _content(ours) and found.revision < ours.revision:
        return None
    if _content(merged) == _content(ours) == _content(found):
        return None
    highest = merged.model_copy(update={"revision": max(ours.revision, found.revision)})
    return highest.revised("merged with a revision that this folder had lost", now)


def _content(spec: RunSpec) -> dict[str, Any]:
    return spec.model_dump(exclude=_BOOKKEEPING)


def _replayed(base: RunSpec, ours: RunSpec, found: RunSpec) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name in RunSpec.model_fields.keys() - _BOOKKEEPING:
        before, after, theirs = (getattr(each, name) for each in (base, ours, found))
        if after == before:
            continue
        if isinstance(after, list):
            kept = [each for each in theirs if each in after or each not in before]
            changes[name] = list(dict.fromkeys([*kept, *(each for each in after if each not in before)]))
        else:
            changes[name] = theirs + after - before if name == "term" else after
    return changes


def decisions_to_repeat(
    before: Orders, after: Orders, found: Sequence[Decision], lost_until: float, now: float
) -> list[Decision]:
    """The organiser's decisions made since the loss, renumbered, if peers would take them for older than `found`."""
    assert after.spec is not None
    highest = max((each.number for each in found), default=0)
    outdated = [
        each
        for each in sorted(before.in_force.values(), key=lambda each: each.issued_at)
        if each.cause == "organiser" and each.issued_at > lost_until
        if each.term < after.spec.term or each.number <= highest
    ]
    renewal = {"term": after.spec.term, "revision": after.spec.revision}
    return [
        each.model_copy(update=renewal | {"number": after.last_number + count, "issued_at": now + count / 1000})
        for count, each in enumerate([] if after.stop else outdated, 1)
    ]
