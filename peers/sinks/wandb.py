from pathlib import Path

import wandb

from swarmpulse.peers.sinks.outlet import Reading
from swarmpulse.schemas.spec import RunSpec


class WeightsAndBiases:
    def __init__(self, project: str, spec: RunSpec, folder: Path) -> None:
        # By default it uploads the command line and the console, where an invitation or a webhook's URL may stand.
        settings = wandb.Settings(
            console="off", x_disable_meta=True, x_disable_stats=True, disable_git=True, save_code=False, login_timeout=1
        )
        self._run = wandb.init(
            project=project,
            name=spec.run_id,
            id=f"swarmpulse-{spec.instance}",
            resume="allow",
            reinit="create_new",
            dir=folder,
            settings=settings,
        )
        # As W&B's own step, one that falls back, as it does when peers leave, would be dropped.
        self._run.define_metric("*", step_metric="step")

    def log(self, reading: Reading) -> None:
        if reading.status.step is not None:
            self._run.log(reading.figures())

    def close(self) -> None:
        self._run.finish()
