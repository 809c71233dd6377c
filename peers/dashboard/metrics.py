"""A status in Prometheus' format. No label names a peer, and the number of series is bounded."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from swarmpulse.schemas.report import Activity, PeerState
from swarmpulse.schemas.status import RunState, RunStatus
from swarmpulse.swarm.metrics.progress import GONE

_GAUGES = {
    "step": ("step", "The step that more than half of the training peers have reached."),
    "loss": ("loss", "The sample-weighted mean loss."),
    "eval_loss": ("eval_loss", "The mean evaluation loss."),
    "samples_accepted": ("samples_accepted", "Samples in a sparse run's steps."),
    "passes": ("data_passes", "Passes over the data that the coordinator deals."),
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


def _time_shares(status: RunStatus) -> dict[str, float]:
    shares = [
        (peer.computing_share, peer.waiting_share or 0, peer.transferring_share or 0, peer.resting_share or 0)
        for peer in status.peers
        if peer.computing_share is not None and peer.state not in GONE
    ]
    return dict(zip(get_args(Activity), map(fmean, zip(*shares, strict=True)), strict=False))


class _Figures(Collector):
    def __init__(self, status: RunStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        """The run's metric families. A figure that is unknown is left out."""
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
        yield self._family(GaugeMetricFamily, "user_metric", "The peers' own, as medians.", "name", status.user_metrics)
        yield self._family(GaugeMetricFamily, "alert", "1 while it lasts.", "rule", dict.fromkeys(status.alerts, 1))
        yield self._family(GaugeMetricFamily, "time_ratio", "Of the peers' time.", "activity", _time_shares(status))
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
