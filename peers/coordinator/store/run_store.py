"""Finding a run's state folder, and reading it without the network."""

import time
from contextlib import closing
from pathlib import Path

from pydantic import Field

from swarmpulse.peers.coordinator.store.database import FILE_NAME, Database
from swarmpulse.schemas.base import RunId
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.methods import method_of
from swarmpulse.swarm.metrics.bottleneck import with_bottleneck
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.progress import aggregate, with_orders
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import Options, UserPath
from swarmpulse.swarm.runtime.state_folder import StateFolder, default_root


def default_folder(run_id: str) -> Path:
    return default_root() / "runs" / run_id


def default_runs() -> list[Path]:
    return sorted(path.parent for path in (default_root() / "runs").glob(f"*/{FILE_NAME}"))


class RunStore:
    """An existing run's folder and database. Given no folder or run ID, it opens the only run in the default place."""

    def __init__(self, state_dir: Path | None, run_id: str | None) -> None:
        path = state_dir or (default_folder(run_id) if run_id else _only_run())
        if not (path / FILE_NAME).is_file():
            raise _no_run_in(path)
        self.folder = StateFolder(path)
        self.database = Database(path)
        self.ledger = Ledger()
        self._row = 0
        self._folded: RunStatus | None = None
        self._folded_from: tuple[Orders, RunStatus | None] | None = None
        spec = self.database.orders().spec
        if spec is None or run_id not in (None, spec.run_id):
            self.close()
            raise _no_run_in(path) if spec is None else other_run_in(path, spec.run_id)

    def status(self) -> RunStatus:
        """The status of the coordinator's last refresh, under the current orders. It reads only what has changed."""
        with self.database.reading():
            orders = self.database.orders()
            stored = self.database.last_status()
            if self._folded is None or (orders, stored) != self._folded_from:
                launches, self._row = self.database.launches_after(self._row)
                self.ledger.merge_all(launches)
                self._folded = refold(self.ledger, self.database)
                self._folded_from = orders, stored
        status = with_orders(self._folded, orders, time.time())
        return with_bottleneck(status.model_copy(update={"coordinator_alive": self.folder.in_use()}), orders.spec)

    def close(self) -> None:
        self.database.close()


class RunStoreOptions(Options):
    """Which run a command is about."""

    state_dir: UserPath | None = Field(None, description="the coordinator's state folder")
    run_id: RunId | None = Field(None, description="the run, if its state is in the default place")

    def open(self) -> closing[RunStore]:
        return closing(RunStore(self.state_dir, self.run_id))


def refold(ledger: Ledger, database: Database) -> RunStatus:
    """Rebuild the last stored status, with its peers, from the ledger."""
    spec = database.spec()
    stored = database.last_status() or RunStatus(run_id=spec.run_id, updated_at=spec.started_at)
    status = aggregate(ledger, stored, database.orders(), stored.updated_at)
    return method_of(spec.task).with_stored_work(status, database)


def other_run_in(path: Path, run_id: str) -> ConfigError:
    return ConfigError(f"{path} holds the run {run_id}. Use that --run_id, or another --state_dir.")


def _no_run_in(path: Path) -> ConfigError:
    return ConfigError(f"There is no run in {path}. Give the coordinator's --state_dir.")


def _only_run() -> Path:
    runs = default_runs()
    if len(runs) == 1:
        return runs[0]
    choice = f", or --run_id with one of: {', '.join(run.name for run in runs)}" if runs else ""
    raise ConfigError(f"Which run? Give the coordinator's --state_dir{choice}.")
