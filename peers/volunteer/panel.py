"""What a volunteer's terminal shows. Text from others goes in as `Text`, so that rich never reads it as markup."""

from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from swarmpulse.peers.peer.standing_poller import place_of, progress_of
from swarmpulse.schemas.durations import format_duration
from swarmpulse.schemas.report import Report
from swarmpulse.schemas.status import Standing
from swarmpulse.swarm.runtime.progress_bar import format_size

_DOING = {"waiting": "waiting for the swarm", "transferring": "transferring", "resting": "resting between batches"}


class PanelState(NamedTuple):
    """A snapshot of everything that the panel shows."""

    news: str
    """The last line of the log."""
    news_age: float
    run_id: str | None = None
    report: Report | None = None
    standing: Standing | None = None
    is_banned: bool = False
    speeds: tuple[float, float] = (0.0, 0.0)
    """Bytes a second, up and down."""
    keys: str = ""


def panel(state: PanelState) -> RenderableType:
    report = state.report
    standing = state.standing
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column()
    facts.add_row("Now", _now(state))
    if standing is not None:
        facts.add_row("The run", Text(progress_of(standing)))
        if standing.progress is not None:
            facts.add_row("", ProgressBar(1.0, standing.progress, width=40))
    if report is not None:
        facts.add_row("You", _credit(state))
        facts.add_row("Machine", Text(_machine(report)))
    if report is not None and report.bytes_sent is not None:
        up, down = (f"{8 * each / 1e6:.2f} Mbit/s" for each in state.speeds)
        sent, received = format_size(report.bytes_sent), format_size(report.bytes_received or 0)
        facts.add_row("Traffic", f"{sent} up ({up}), {received} down ({down})")
    if report is not None and report.state != "syncing":
        facts.add_row("Latest", Text(f"{state.news} ({format_duration(state.news_age)} ago)", "dim"))
    title = Text.assemble(("swarmpulse", "bold"), f" · {state.run_id}" if state.run_id else "")
    return Group(Text(), title, facts, Text(state.keys, "dim"))


def _now(state: PanelState) -> Text:
    report = state.report
    if report is None or report.state in ("syncing", "stopping", "left"):
        return Text.assemble((state.news, "cyan"), (f" {format_duration(state.news_age)}", "dim"))
    if report.state == "paused":
        return Text(f"Paused: {report.pause_reason}", "yellow")
    usage = report.usage
    parts = [f"{report.metrics.samples_per_second:,.4g} samples a second"] if report.metrics else []
    parts += [f"computing {usage.computing:.0%} of the time"] if usage and usage.computing is not None else []
    doing = _DOING.get(usage.activity or "") if usage else None
    return Text.assemble(
        ("Training", "green"), "".join(f", {part}" for part in parts), (f" · {doing}" if doing else "", "dim")
    )


def _credit(state: PanelState) -> Text:
    if state.is_banned:
        return Text("banned by the organiser, so this work is not counted", "red")
    return Text(place_of(state.standing) if state.standing else "not counted by a coordinator yet")


def _machine(report: Report) -> str:
    usage = report.usage
    parts = [report.device or "starting"]
    if usage is not None:
        is_gpu = usage.gpu_memory_bytes is not None
        heat = f"{usage.gpu_temperature:.0f} °C" if usage.gpu_temperature is not None else "temperature unknown"
        parts += [heat, f"{format_size(usage.gpu_memory_bytes or 0)} of GPU memory"] if is_gpu else []
        parts += [f"{format_size(usage.memory_bytes)} of memory"] if usage.memory_bytes else []
    return ", ".join(parts)
