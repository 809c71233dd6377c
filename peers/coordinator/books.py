"""Finding a run's state folder, and reading it without the network."""

import time
from contextlib import closing
from pathlib import Path

from pydantic import Field

from swarmpulse.peers.coordinator.database import FILE_NAME, Database
from swarmpulse.peers.coordinator.organiser import Organiser
from swarmpulse.schemas.base import RunId
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.core.ledger import Ledger
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.core.progress import fold, with_orders
from swarmpulse.swarm.errors import ConfigError
from swarmpulse.swarm.folder import StateFolder, default_root
from swarmpulse.swarm.options import Options, UserPath


def default_folder(run_id: str) -> Path:
    return default_root() / "runs" / run_id


class Books(Organiser):
    """An existing run. With neither a folder nor a run id, it is the only one in the default place."""

    def __init__(self, state_dir: Path | None, run_id: str | None) -> None:
        path = state_dir or (default_folder(run_id) if run_id else _only_run())
        if not (path / FILE_NAME).is_file():
            raise _no_run_in(path)
        self._folder = self.folder = StateFolder(path)
        self._database = self.database = Database(path)
        self._ledger, self._row = Ledger(), 0
        self._folded: RunStatus | None = None
        self._folded_from: tuple[Orders, RunStatus | None] | None = None
        spec = self.database.orders().spec
        if spec is None or run_id not in (None, spec.run_id):
            self.close()
            raise _no_run_in(path) if spec is None else other_run_in(path, spec.run_id)

    def status(self) -> RunStatus:
        """The figures of the coordinator's last turn, under the orders of now. It reads only what has changed."""
        with self.database.reading():
            orders, stored = self.database.orders(), self.database.last_status()
            if self._folded is None or (orders, stored) != self._folded_from:
                launches, self._row = self.database.launches_after(self._row)
                self._ledger.merge_all(launches)
                self._folded, self._folded_from = refold(self._ledger, stored, orders), (orders, stored)
        status = with_orders(self._folded, orders, time.time())
        return status.model_copy(update={"coordinator_alive": self.folder.in_use()})

    def close(self) -> None:
        self.database.close()


class BooksOptions(Options):
    state_dir: UserPath | None = Field(None, description="the coordinator's state folder")
    run_id: RunId | None = Field(None, description="the run, if its state is in the default place")

    def open(self) -> closing[Books]:
        return closing(Books(self.state_dir, self.run_id))


def refold(ledger: Ledger, stored: RunStatus | None, orders: Orders) -> RunStatus:
    assert orders.spec is not None
    status = stored or RunStatus(run_id=orders.spec.run_id, updated_at=orders.spec.started_at)
    return fold(ledger, status, orders, status.updated_at)


def other_run_in(path: Path, run_id: str) -> ConfigError:
    return ConfigError(f"{path} holds the run {run_id}. Use that --run_id, or another --state_dir.")


def _no_run_in(path: Path) -> ConfigError:
    return ConfigError(f"There is no run in {path}. Give the coordinator's --state_dir.")


def _only_run() -> Path:
    runs = sorted(path.parent for path in (default_root() / "runs").glob(f"*/{FILE_NAME}"))
    if len(runs) == 1:
        return runs[0]
    choice = f", or --run_id with one of: {', '.join(run.name for run in runs)}" if runs else ""
    raise ConfigError(f"Which run? Give the coordinator's --state_dir{choice}.")
