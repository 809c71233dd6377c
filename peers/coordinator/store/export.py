"""A run's tables as CSV or JSON Lines."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any, Literal, TextIO

from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.coordinator.store.series_store import SeriesStore
from swarmpulse.peers.coordinator.store.step_record import RecordedStep, StepRecord
from swarmpulse.schemas.history import Event, MetricPoint, Point
from swarmpulse.schemas.status import PeerStatus
from swarmpulse.swarm.metrics.alerts import USER_PREFIX

Table = Literal["history", "peers", "events", "steps", "metrics"]
Format = Literal["csv", "jsonl"]

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def export(store: RunStore, table: Table, form: Format, out: TextIO) -> None:
    columns, rows = _read(store, table)
    if form == "jsonl":
        for row in rows:
            out.write(json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False) + "\n")
        return
    out.write(",".join(columns) + "\n")
    for row in rows:
        out.write(",".join(map(_cell, row)) + "\n")


def _read(store: RunStore, table: Table) -> tuple[Sequence[str], Iterable[Sequence[Any]]]:
    if table == "history":
        series = SeriesStore(store.database)
        changes = series.all_metric_points()
        names = sorted({each.name for each in changes})
        rows = _with_metrics(HistoryStore(store.database).points(), deque(changes), names, series.thinned_until())
        return [*Point._fields, *(USER_PREFIX + name for name in names)], rows
    if table == "metrics":
        return MetricPoint._fields, SeriesStore(store.database).all_metric_points()
    if table == "events":
        events = HistoryStore(store.database).events()
        return list(Event.model_fields), (list(each.model_dump().values()) for each in events)
    if table == "steps":
        return RecordedStep._fields, StepRecord(store.database).steps()
    ranked = enumerate(store.status().peers, 1)
    names = [each.name for each in fields(PeerStatus)]
    return ["rank", *names], ([rank, *(getattr(peer, name) for name in names)] for rank, peer in ranked)


def _with_metrics(
    points: list[Point], changes: deque[MetricPoint], names: list[str], thinned_until: dict[str, float]
) -> Iterator[Sequence[Any]]:
    """History rows with each metric's latest value, or None where later changes may have been thinned out."""
    latest: dict[str, MetricPoint | None] = dict.fromkeys(names)
    for point in points:
        while changes and changes[0].time <= point.time:
            change = changes.popleft()
            latest[change.name] = change
        values = (
            each.value if each and (each.time == point.time or each.time >= thinned_until.get(name, 0)) else None
            for name, each in latest.items()
        )
        yield *point, *values


def _cell(value: object) -> str:
    """A CSV cell. All text is quoted, as some spreadsheets split at semicolons. The csv module would quote None too."""
    if isinstance(value, dict):
        value = [f"{name}={count}" for name, count in value.items()]
    text = " ".join(value) if isinstance(value, list) else value
    if not isinstance(text, str):
        return "" if text is None else str(text)
    return '"' + "'" * bool(_FORMULA.match(text)) + text.replace('"', '""') + '"'
