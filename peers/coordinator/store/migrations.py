"""The numbered steps from each released format of a run's database to the present one.

Rows are upgraded as they are read, so that looking at an archived or running older run changes nothing. A database may
hold rows of several formats, so each step leaves a row alone that it has nothing to do with.

- Format 2 has the same rows as format 1. Its further tables are made at their first write.
- Format 3 has one field for a report's metrics, and no `compression` that stands for sparse rounds.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

FORMAT = 3


class _Step(NamedTuple):
    to_format: int
    table: str
    sign: str
    """Text that a row must have for the step to concern it. Most rows then need no parsing."""
    change: Callable[[Any], None]


def _drop_sparse_compression(spec: Any) -> None:
    if spec["task"]["compression"] == "sparse":
        spec["task"]["compression"] = "none"


def _join_metrics(launch: Any) -> None:
    report = launch["report"]
    if more := report.pop("more_metrics", None):
        report["user_metrics"] = report.get("user_metrics", {}) | more


_STEPS = [
    _Step(3, "specs", '"compression":"sparse"', _drop_sparse_compression),
    _Step(3, "launches", '"more_metrics"', _join_metrics),
]


def upgraded(table: str, row: str | bytes) -> str | bytes:
    """A row's JSON in the present format. One that is damaged stays as it is, for its reader to refuse."""
    for step in _STEPS:
        if step.table == table and (step.sign in row if isinstance(row, str) else step.sign.encode() in row):
            with suppress(ValueError, LookupError, TypeError):
                step.change(content := json.loads(row))
                row = json.dumps(content, separators=(",", ":"))
    return row
