"""A run's status on a terminal. Text from peers goes in as `Text`, so that rich never reads it as markup."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from swarmpulse.schemas.durations import format_duration
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.work import causes_in_words
from swarmpulse.swarm.metrics.leaderboard import leaderboard

_UNKNOWN = "-"
_LIVE_ROWS = 12
_FRESH = 5.0
_LINE_PERIOD = 2.0
_IDLE_LINE_PERIOD = 60.0
_STYLES = {"running": "green", "training": "green", "paused": "yellow", "lost": "red", "left": "dim"}


def _figure(value: float | None, form: str) -> str:
    if value is None:
        return _UNKNOWN
    return format(value, ".3g" if abs(value) >= 1e15 else form)


def _rate(value: float | None) -> str:
    return _figure(value, ",.0f" if value and value >= 100 else ".3g")


def _eta(status: RunStatus) -> str:
    if status.eta_seconds is None:
        return _UNKNOWN
    span = f" ({' to '.join(map(format_duration, status.eta_range))})" if status.eta_range else ""
    return format_duration(status.eta_seconds) + span


def _figures(status: RunStatus) -> list[tuple[str, str]]:
    return [
        ("peers", str(status.active_peers)),
        ("step", _figure(status.step, ",")),
        ("loss", _figure(status.loss, ".4f")),
        ("samples/s", _rate(status.samples_per_second)),
        ("samples", "~" * status.totals_estimated + _figure(status.credit, ",")),
        *([("pending", _figure(status.samples_pending, ","))] if status.samples_pending else []),
        *([("eval loss", _figure(status.eval_loss, ".4f"))] if status.eval_loss is not None else []),
        *([("perplexity", _rate(status.eval_perplexity))] if status.eval_perplexity and status.tokens_total else []),
        *([("passes", _figure(status.passes, ",.2f"))] if status.passes else []),
        *((name, _figure(value, ".4g")) for name, value in status.user_metrics.items()),
    ]


def _notes(status: RunStatus) -> list[str]:
    notes = [*(f"alert: {name}" for name in status.alerts), *status.warnings]
    if status.samples_dropped:
        notes.append(f"dropped samples: {causes_in_words(status.samples_dropped)}")
    if status.state in ("running", "paused"):
        if not status.coordinator_alive:
            age = time.time() - status.updated_at
            notes.append(
                "no coordinator is up" + (f"; these figures are {format_duration(age)} old" if age > _FRESH else "")
            )
        if status.deadline and status.eta_seconds and status.updated_at + status.eta_seconds > status.deadline:
            notes.append("at this pace the time limit comes before the target")
        if status.stop_at_step is not None:
            notes.append(f"stops at step {status.stop_at_step:,}")
    if status.duplicate_coordinator and status.coordinator_alive:
        notes.append("two coordinators run with one key, so these figures may be wrong; end one of them")
    if status.flagged:
        notes.append("flagged peers: " + ", ".join(f"{n} {flag}" for flag, n in sorted(status.flagged.items())))
    if status.banned:
        notes.append(f"{status.banned} banned")
    if not status.complete:
        notes.append("part of the DHT could not be read, so peers may be missing")
    if status.rejected:
        notes.append("rejected records: " + ", ".join(f"{n} {reason}" for reason, n in sorted(status.rejected.items())))
    return notes


def line(status: RunStatus) -> str:
    figures = [*_figures(status), ("progress", _figure(status.progress, ".0%")), ("ETA", _eta(status))]
    state = f"{status.state} ({status.reason})" if status.reason else status.state
    return " | ".join([state, *(f"{name} {value}" for name, value in figures), *_notes(status)])


def panel(status: RunStatus, max_rows: int) -> RenderableType:
    title = Text.assemble((status.run_id, "bold"), "  ", (status.state, _STYLES.get(status.state, "bold")))
    if status.reason:
        title.append(f": {status.reason}")
    elif status.deadline:
        title.append(f"  time limit in {format_duration(status.deadline - time.time())}", "dim")
    figures = Text("   ").join(Text.assemble((f"{name} ", "dim"), (value, "bold")) for name, value in _figures(status))
    parts: list[RenderableType] = [title, figures]
    if status.progress is not None:
        bar = Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(1.0, status.progress, width=44), f"{status.progress:.0%}", f"ETA {_eta(status)}")
        parts.append(bar)
    if status.bottleneck and (status.coordinator_alive or time.time() - status.updated_at < _FRESH):
        parts.append(Text(status.bottleneck))
    parts += [Text(note, "yellow") for note in _notes(status)]
    nobody = "No peer that is not banned has reported." if status.banned else "No peer has reported yet."
    parts.append(_peer_table(status, max_rows) if status.peers else Text(nobody, "dim"))
    return Group(*parts)


def _share(part: float) -> str:
    return f"{part:.0%}" if part >= 0.095 or not part else f"{100 * part:.2g}%"


def _peer_table(status: RunStatus, max_rows: int) -> Table:
    rows = leaderboard(status.peers)
    hidden = len(rows) - max_rows
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=f"and {hidden:,} more" if hidden > 0 else None)
    table.add_column("peer", max_width=24, no_wrap=True)
    table.add_column("state")
    for heading in "step", "loss", "samples/s", "samples", "share":
        table.add_column(heading, justify="right")
    for row in rows[:max_rows]:
        peer = row.lead
        is_known = status.samples_accepted is None or row.machines[0].samples_accepted is not None
        others = f" +{len(row.machines) - 1}" if len(row.machines) > 1 else ""
        reason = peer.pause_reason or peer.failure
        table.add_row(
            Text(row.machines[0].label + others),
            Text(
                " ".join([peer.state, *([f"({reason})"] if reason else []), *row.flags]),
                "yellow" if row.flags else _STYLES.get(peer.state, ""),
            ),
            _figure(peer.step, ","),
            _figure(peer.loss, ".4f"),
            _rate(row.samples_per_second),
            _figure(row.credit if is_known else None, ","),
            _share(row.credit / status.credit) if status.credit and is_known else _UNKNOWN,
        )
    return table


@contextmanager
def watching() -> Iterator[Callable[[RunStatus], None]]:
    """A function that shows each status: in place on a terminal, and otherwise as a line whenever it has changed."""
    console = Console()
    if console.is_terminal:
        with Live(console=console, auto_refresh=False, redirect_stderr=Console(stderr=True).is_terminal) as live:
            yield lambda status: live.update(panel(status, _LIVE_ROWS), refresh=True)
        return
    printed = ""
    printed_at = -_IDLE_LINE_PERIOD
    latest = ""

    def show(status: RunStatus) -> None:
        nonlocal printed, printed_at, latest
        latest = line(status)
        if time.monotonic() - printed_at >= (_IDLE_LINE_PERIOD if latest == printed else _LINE_PERIOD):
            printed = latest
            printed_at = time.monotonic()
            print(time.strftime("%H:%M:%S"), latest, flush=True)

    yield show
    if latest != printed:
        print(time.strftime("%H:%M:%S"), latest, flush=True)
