"""The commands that only look at a run. Each takes the flags that were given, and returns the exit code."""

import io
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from itertools import zip_longest
from typing import Any

from pydantic import Field

from swarmpulse.peers.coordinator.store.export import Format, Table, export
from swarmpulse.peers.coordinator.store.run_store import RunStore, RunStoreOptions
from swarmpulse.peers.observer.options import ObserverOptions
from swarmpulse.schemas.base import RunId
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.listening import OFF, Endpoint, endpoint_of, listen, url_of
from swarmpulse.swarm.runtime.options import Options, UserPath

_TABLE_ROWS = 50
_MOST_RUNS = 8
_WATCH_PERIOD = 1.0


class StatusOptions(ObserverOptions):
    as_json: bool = False
    watch: bool = Field(False, description="keep showing it until the run ends")

    @staticmethod
    def _is_local(given: Mapping[str, Any]) -> bool:
        return "state_dir" in given


class ExportOptions(RunStoreOptions):
    format: Format = Field("csv", description="csv (the default) or jsonl")
    table: Table = Field("history", description="history (the default), metrics, peers, events or steps")


class DashboardOptions(Options):
    state_dir: list[UserPath] = Field([], max_length=_MOST_RUNS, description="state folders; their curves are overlaid")
    run_id: list[RunId] = Field([], max_length=_MOST_RUNS, description="runs whose state is in the default place")
    dashboard: Endpoint | None = Field(None, description="where to serve it (default: 127.0.0.1:8765)")


def export_table(flags: dict[str, Any]) -> int:
    options = ExportOptions.from_flags(flags)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with options.open() as store:
        export(store, options.table, options.format, sys.stdout)
    return 0


def dashboard(flags: dict[str, Any]) -> int:
    from swarmpulse.peers.dashboard.app import serve

    options = DashboardOptions.from_flags(flags)
    if options.dashboard == OFF:
        raise ConfigError("--dashboard off leaves this command nothing to do. Give HOST:PORT.")
    with ExitStack() as stack:
        wanted = list(zip_longest(options.state_dir, options.run_id)) or [(None, None)]
        stores = [stack.enter_context(closing(RunStore(folder, run_id))) for folder, run_id in wanted]
        listener = stack.enter_context(listen(options.dashboard))
        print(f"The dashboard is at {url_of(endpoint_of(listener))}", flush=True)
        serve(stores, listener)
    return 0


def status(flags: dict[str, Any]) -> int:
    options = StatusOptions.from_flags(flags)
    if options.initial_peers and options.state_dir:
        raise ConfigError("Give either --state_dir, to read the coordinator's folder, or --initial_peers, not both.")
    with ExitStack() as stack:
        look: Callable[[], RunStatus]
        if options.initial_peers:
            from swarmpulse.peers.observer.observer import observe

            look = stack.enter_context(observe(options)).status
        else:
            look = stack.enter_context(closing(RunStore(options.state_dir, options.run_id))).status
        show: Callable[[RunStatus], None] = _print_json if options.as_json else _print_table
        if options.watch and not options.as_json:
            from swarmpulse.peers.observer.display import watching

            show = stack.enter_context(watching())
        show(current := look())
        while options.watch and (
            current.state in ("running", "paused") or (current.active_peers and current.coordinator_alive)
        ):
            time.sleep(_WATCH_PERIOD)
            show(current := look())
    return 0


def _print_json(current: RunStatus) -> None:
    print(current.model_dump_json(), flush=True)


def _print_table(current: RunStatus) -> None:
    from rich.console import Console

    from swarmpulse.peers.observer.display import panel

    Console().print(panel(current, _TABLE_ROWS))
