"""swarmpulse beside hivemind's stock recipe and beside the floor. It takes about ten minutes on two cores.

python benchmarks/run.py [--json] [--plot FILE] [--tiny]
"""

import argparse
import contextlib
import json
import sys
from statistics import median
from typing import Any

from loguru import logger
from rich import box
from rich.console import Console
from rich.table import Table

TARGETS = {
    "refresh_vs_stock": (">=", 12),
    "refresh_vs_floor": ("<=", 1.5),
    "idle_refresh_vs_floor": ("<=", 0.15),
    "growth_10x": ("<=", 11),
    "publish_bytes_vs_stock": (">=", 700),
    "training_slowdown": ("<=", 1.01),
    "stop_p99_seconds_1000": ("<=", 1),
    "coordinator_mb_10000": ("<=", 150),
    "eta_error": ("<=", 0.10),
}


def measure(tiny: bool) -> dict[str, Any]:
    # Not at the top: each process that a benchmark spawns imports this file.
    import calls
    import eta
    import refresh
    import startup
    import stock
    import stopping
    import training

    sizes, rounds = ([3, 30], 1) if tiny else ([10, 100, 1000, 10_000], 3)
    steps = {
        "refresh": lambda: refresh.measure(sizes, rounds),
        "stock": lambda: stock.measure(sizes[:-1], rounds),
        "training": lambda: training.measure(*((1, 0.2) if tiny else (3, 8))),
        "stop": lambda: stopping.measure(sizes[-2]),
        "calls": lambda: calls.measure(20 if tiny else 600),
        "eta": lambda: eta.measure(1 if tiny else 5, eta.TRACES[:1] if tiny else eta.TRACES),
        **({} if tiny else {"startup": startup.measure}),
    }
    details = {}
    with contextlib.redirect_stdout(sys.stderr):  # the join lines
        for name, step in steps.items():
            print(f"Measuring {name}...")
            details[name] = step()
    middle, large = (details["refresh"][size] for size in sizes[-2:])
    theirs, delays = details["stock"][sizes[-2]], details.pop("stop")
    return {
        "refresh_vs_stock": theirs["read"] / middle["refresh"],
        "refresh_vs_floor": large["refresh"] / large["floor"],
        "idle_refresh_vs_floor": large["idle"] / large["floor"],
        "growth_10x": large["refresh"] / middle["refresh"],
        "publish_bytes_vs_stock": theirs["bytes"] / middle["bytes"],
        "training_slowdown": details["training"]["slowdown"],
        "stop_p99_seconds_1000": delays[len(delays) * 99 // 100],
        "coordinator_mb_10000": max(large["megabytes"]),
        "eta_error": median(trace["ours"] for trace in details["eta"].values()),
        "sizes": sizes,
        "details": details,
    }


def show(results: dict[str, Any]) -> None:
    table = Table("figure", "result", "target", "", box=box.SIMPLE_HEAD)
    for key, (relation, target) in TARGETS.items():
        met = results[key] >= target if relation == ">=" else results[key] <= target
        table.add_row(key, f"{results[key]:.4g}", f"{relation} {target}", "met" if met else "MISSED")
    console = Console()
    console.print(table)
    for name, detail in results["details"].items():
        console.print(f"{name}: {rounded(detail)}", markup=False, highlight=False)


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    return float(f"{value:.3g}") if isinstance(value, float) else value


def plot(details: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    cpu, wire = figure.subplots(1, 2)
    for axes, source, key, label, style in [
        (cpu, "stock", "read", "stock recipe", "o-C3"),
        (cpu, "refresh", "refresh", "swarmpulse", "o-C0"),
        (cpu, "refresh", "floor", "verification alone", ":C7"),
        (cpu, "refresh", "idle", "swarmpulse, nothing changed", "o--C9"),
        (wire, "stock", "bytes", "stock recipe", "o-C3"),
        (wire, "refresh", "bytes", "swarmpulse", "o-C0"),
    ]:
        axes.loglog(list(details[source]), [each[key] for each in details[source].values()], style, label=label)
    for axes, title in (cpu, "CPU seconds to read every peer"), (wire, "Bytes to publish one report"):
        axes.set(title=title, xlabel="peers")
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object as the last line")
    parser.add_argument("--plot", metavar="FILE", help="draw cost against peers")
    parser.add_argument("--tiny", action="store_true", help="only check that it works; the figures mean nothing")
    args = parser.parse_args()
    logger.remove()
    found = measure(args.tiny)
    show(found)
    if args.plot:
        plot(found["details"], args.plot)
    if args.json:
        print(json.dumps(found))
