"""Sets of positions, kept as sorted spans that neither touch nor overlap."""

from collections.abc import Iterable, Iterator

from swarmpulse.schemas.chain import Spans


def union(*sets: Iterable[tuple[int, int]]) -> Spans:
    """Merge sets of spans. They may be unsorted or overlap, so this also normalizes spans from another peer."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(span for spans in sets for span in spans if span[0] < span[1]):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)


def without(spans: Spans, others: Spans) -> Spans:
    rest = []
    index = 0
    for start, stop in spans:
        while index < len(others) and others[index][0] < stop:
            low, high = others[index]
            if low > start:
                rest.append((start, low))
            start = max(start, high)
            if high > stop:
                break
            index += 1
        if start < stop:
            rest.append((start, stop))
    return tuple(rest)


def common(spans: Spans, others: Spans) -> Spans:
    return without(spans, without(spans, others))


def first(spans: Spans, number: int) -> Spans:
    """The lowest `number` positions, or all if there are fewer."""
    taken = []
    for start, stop in spans:
        if number > 0:
            taken.append((start, min(stop, start + number)))
        number -= stop - start
    return tuple(taken)


def count(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def positions(spans: Spans) -> Iterator[int]:
    return (position for span in spans for position in range(*span))
