"""A status in Prometheus' format. No label names a peer, and the number of series is bounded."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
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
    "loss": ("loss", "The mean training loss, weighted by samples."),
    "eval_loss": ("eval_loss", "The mean evaluation loss."),
    "samples_accepted": ("samples_accepted", "Samples accepted into a sparse run's steps."),
    "passes": ("data_passes", "Epochs over the data that the coordinator distributes."),
    "samples_per_second": ("samples_per_second", "Samples per second, summed over all peers."),
    "tokens_per_second": ("tokens_per_second", "Tokens per second, summed over all peers."),
    "progress": ("progress_ratio", "The run's progress, from 0 to 1."),
    "eta_seconds": ("eta_seconds", "Estimated seconds until the run reaches its nearest target."),
    "deadline": ("deadline_timestamp_seconds", "Unix time at which the run's time limit ends."),
    "updated_at": ("updated_timestamp_seconds", "Unix time at which the coordinator last read peers' reports."),
    "active_peers": ("active_peers", "Number of peers that are reporting."),
    "banned": ("banned_peers", "Number of banned peers."),
    "complete": ("complete", "1 if the last refresh could read the whole DHT, else 0."),
    "coordinator_alive": ("coordinator_up", "1 if the run's coordinator is running, else 0."),
}
_COUNTERS = {"samples_total": "Samples trained on by all peers.", "tokens_total": "Tokens trained on by all peers."}


def exposition(status: RunStatus) -> bytes:
    return generate_latest(_StatusCollector(status))


def _time_shares(status: RunStatus) -> dict[str, float]:
    shares = [
        (peer.computing_share, peer.waiting_share or 0, peer.transferring_share or 0, peer.resting_share or 0)
        for peer in status.peers
        if peer.computing_share is not None and peer.state not in GONE
    ]
    return dict(zip(get_args(Activity), map(fmean, zip(*shares, strict=True)), strict=False))


class _StatusCollector(Collector):
    def __init__(self, status: RunStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        """The run's metric families. A figure that is unknown is left out."""
        status = self._status
        gauge = partial(self._family, GaugeMetricFamily)
        counter = partial(self._family, CounterMetricFamily)
        for field, (name, text) in _GAUGES.items():
            if (value := getattr(status, field)) is not None:
                yield gauge(name, text, None, {"": value})
        for field, text in _COUNTERS.items():
            if (value := getattr(status, field)) is not None:
                yield counter(field, text, None, {"": value})
        run_states = {state: float(state == status.state) for state in get_args(RunState)}
        peers = dict.fromkeys([*get_args(PeerState), "lost"], 0) | Counter(peer.state for peer in status.peers)
        yield gauge("state", "1 for the run's current state, 0 for the others.", "state", run_states)
        yield gauge("peers", "Number of peers in each state.", "state", peers)
        yield gauge("flagged_peers", "Number of peers with each flag.", "flag", status.flagged)
        yield gauge("user_metric", "The median of each custom metric over the peers.", "name", status.user_metrics)
        yield gauge("alert", "1 for each alert rule that is firing.", "rule", dict.fromkeys(status.alerts, 1))
        yield gauge("time_ratio", "The mean share of peers' time in each activity.", "activity", _time_shares(status))
        yield counter("rejected_records", "Number of rejected records, by reason.", "reason", status.rejected)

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
