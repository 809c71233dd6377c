"""Keeps a report within the size that replicas accept, whatever its names and metrics."""

from collections.abc import Iterator

from swarmpulse.schemas.report import Report
from swarmpulse.swarm.protocol.records import MAX_SIZE, Kind

_ALWAYS_KEPT = 8  # custom metrics that are never dropped
_ROOM = MAX_SIZE[Kind.REPORT] - 192  # less the signature, the header and the longest run id


def encode_report(report: Report) -> tuple[bytes, list[str]]:
    """The report's encoded body, and the names of any custom metrics that were dropped to make it fit."""
    for version in _ever_smaller(report):
        body = version.model_dump_json(exclude_defaults=True).encode()
        if len(body) <= _ROOM:
            break
    if version is report:
        return body, []
    return body, [name for name in report.user_metrics or () if name not in (version.user_metrics or ())]


def _ever_smaller(report: Report) -> Iterator[Report]:
    yield report
    rounded = [(name, float(f"{value:.6g}")) for name, value in (report.user_metrics or {}).items()]
    for kept in range(len(rounded), min(len(rounded), _ALWAYS_KEPT) - 1, -1):
        report = report.model_copy(update={"user_metrics": dict(rounded[:kept]) or None})
        yield report
    for field in "usage", "failure", "volunteer":
        report = report.model_copy(update={field: None})
        yield report
