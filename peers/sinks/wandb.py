from pathlib import Path

import wandb

from swarmpulse.peers.sinks.worker import SinkUpdate
from swarmpulse.schemas.spec import RunSpec


class WeightsAndBiases:
    """A sink that logs to a Weights & Biases project."""

    def __init__(self, project: str, spec: RunSpec, folder: Path) -> None:
        # By default it uploads the command line and the console, where an invitation or a webhook's URL may stand.
        settings = wandb.Settings(
            console="off", x_disable_meta=True, x_disable_stats=True, disable_git=True, save_code=False, login_timeout=1
        )
        team, _, name = project.rpartition("/")
        self._run = wandb.init(
            entity=team or None,
            project=name,
            name=spec.run_id,
            id=f"swarmpulse-{spec.instance}",
            resume="allow",
            reinit="create_new",
            dir=folder,
            settings=settings,
        )
        # The step is logged as a metric: it can fall when peers leave, and W&B drops rows if its own step does.
        self._run.define_metric("*", step_metric="step")

    def log(self, update: SinkUpdate) -> None:
        if update.status.step is not None:
            self._run.log(update.figures())

    def close(self) -> None:
        self._run.finish()
