"""A status in Prometheus' format. No label's value comes from a peer, so the number of series is bounded."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from swarmpulse.schemas.report import PeerState
from swarmpulse.schemas.status import RunState, RunStatus

_GAUGES = {
    "step": ("step", "The step that more than half of the training peers have reached."),
    "loss": ("loss", "The sample-weighted mean loss."),
    "eval_loss": ("eval_loss", "The mean evaluation loss."),
    "samples_per_second": ("samples_per_second", "Throughput over all peers."),
    "tokens_per_second": ("tokens_per_second", "Throughput over all peers."),
    "progress": ("progress_ratio", "How far the run has come, from 0 to 1."),
    "eta_seconds": ("eta_seconds", "The time that is left until the nearest target."),
    "deadline": ("deadline_timestamp_seconds", "When the time limit ends."),
    "updated_at": ("updated_timestamp_seconds", "When the coordinator last read the reports."),
    "active_peers": ("active_peers", "Peers that report."),
    "banned": ("banned_peers", "Peers that are banned."),
    "complete": ("complete", "1 if all of the DHT could be read."),
    "coordinator_alive": ("coordinator_up", "1 if a coordinator holds the state folder."),
}
_COUNTERS = {"samples_total": "Samples trained on.", "tokens_total": "Tokens trained on."}


def exposition(status: RunStatus) -> bytes:
    return generate_latest(_Figures(status))


class _Figures(Collector):
    def __init__(self, status: RunStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        """What is unknown has no sample."""
        status = self._status
        for field, (name, text) in _GAUGES.items():
            if (value := getattr(status, field)) is not None:
                yield self._family(GaugeMetricFamily, name, text, None, {"": value})
        for field, text in _COUNTERS.items():
            if (value := getattr(status, field)) is not None:
                yield self._family(CounterMetricFamily, field, text, None, {"": value})
        run_states = {state: float(state == status.state) for state in get_args(RunState)}
        peers = dict.fromkeys([*get_args(PeerState), "lost"], 0) | Counter(peer.state for peer in status.peers)
        yield self._family(GaugeMetricFamily, "state", "1 for the run's state.", "state", run_states)
        yield self._family(GaugeMetricFamily, "peers", "Peers by state.", "state", peers)
        yield self._family(GaugeMetricFamily, "flagged_peers", "Peers by flag.", "flag", status.flagged)
        yield self._family(CounterMetricFamily, "rejected_records", "Bad records by reason.", "reason", status.rejected)

    def _family(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        text: str,
        label: str | None,
        values: Mapping[str, float],
    ) -> Metric:
        family = kind(f"swarmpulse_{name}", text, labels=["run_id", label] if label else ["run_id"])
        for key, value in values.items():
            family.add_metric([self._status.run_id, key] if label else [self._status.run_id], value)
        return family
