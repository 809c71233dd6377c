import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from swarmpulse.peers.sinks.worker import Sink, SinkWorker
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.runtime.options import Options, UserPath

_WEBHOOK_PATIENCE = 120.0


def _needs(module: str, extra: str, value: object) -> object:
    if find_spec(module) is None:
        raise ValueError(f'it needs {module}. In a clone of swarmpulse, run: pip install ".[{extra}]"')
    return value


def _check_project(project: str) -> str:
    if not re.fullmatch(r"([^/\\#?%:]{1,128}/)?[^/\\#?%:]{1,128}", project):
        raise ValueError(f"{project!r:.80} is not a project. Write NAME or TEAM/NAME, without any of \\#?%:")
    return project


def _check_url(url: str) -> str:
    """Validates a webhook's URL. Errors do not quote it, since whoever has the URL can post there."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if usable and "@" in parts.netloc:
        raise ValueError("it holds a user name or password, which cannot be sent. Use a URL with a token in its path")
    if not (usable and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError("it is not a URL. Copy the whole one, like https://hooks.slack.com/services/...")
    return url


class SinkOptions(Options):
    """Which sinks a coordinator feeds."""

    tensorboard_dir: Annotated[UserPath, AfterValidator(partial(_needs, "tensorboardX", "tensorboard"))] | None = Field(
        None, description="write TensorBoard logs to this folder"
    )
    wandb_project: (
        Annotated[str, AfterValidator(_check_project), AfterValidator(partial(_needs, "wandb", "wandb"))] | None
    ) = Field(None, description="log to this Weights & Biases project, NAME or TEAM/NAME")
    webhook: Annotated[str, AfterValidator(_check_url)] | None = Field(
        None, repr=False, description="a Slack or Discord URL to tell of alerts, and when the run ends or stalls"
    )

    def open_sinks(self, spec: RunSpec, folder: Path) -> list[SinkWorker]:
        def tensorboard() -> Sink:
            from swarmpulse.peers.sinks.tensorboard import TensorBoard

            return TensorBoard(Path(self.tensorboard_dir or ""))

        def wandb() -> Sink:
            from swarmpulse.peers.sinks.wandb import WeightsAndBiases

            return WeightsAndBiases(self.wandb_project or "", spec, folder)

        def webhook() -> Sink:
            from swarmpulse.peers.sinks.webhook import Webhook

            return Webhook(self.webhook or "")

        wanted = [
            ("TensorBoard", self.tensorboard_dir, tensorboard, 0.0),
            ("Weights & Biases", self.wandb_project, wandb, 0.0),
            ("The webhook", self.webhook, webhook, _WEBHOOK_PATIENCE),
        ]
        return [SinkWorker(name, open_sink, patience) for name, setting, open_sink, patience in wanted if setting]
