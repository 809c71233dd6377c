"""The commands that come before a run. Each takes the flags that were given, and returns the exit code."""

import json
import shlex
from pathlib import Path
from typing import Any

from pydantic import Field

from swarmpulse.peers.cli.flags import as_flag
from swarmpulse.peers.coordinator.config_template import first_config
from swarmpulse.peers.coordinator.options import load_options
from swarmpulse.peers.data.files import find_files
from swarmpulse.schemas.base import RunId
from swarmpulse.schemas.task import HubName
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import Options, UserPath


class InitOptions(Options):
    model: HubName | None = Field(None, description="a causal language model on the hub (default: a tiny new one)")
    data: list[UserPath] = Field([], description="your files, folders or globs (default: the built-in text)")
    run_id: RunId = Field("my-run", description="the run's name (default: my-run)")
    config: UserPath = Field(
        Path("run.toml"), description="the file to write (default: run.toml)", validate_default=True
    )


class PlanOptions(Options):
    as_json: bool = False
    config: UserPath = Field(
        Path("run.toml"), description="the run's config (default: run.toml)", validate_default=True
    )
    data: list[UserPath] = Field([], description="a volunteer's files to try, if each brings their own")
    init_from: UserPath | None = Field(None, description="the checkpoint that the run will start from")


def init(flags: dict[str, Any]) -> int:
    options = InitOptions.parse(flags, as_flag)
    find_files(options.data)
    path = options.config
    try:
        content = first_config(options.run_id, options.model, options.data, path.parent).encode()
        with path.open("xb") as file:
            file.write(content)
    except UnicodeError:
        raise ConfigError("A path in --data is not UTF-8, so a config cannot hold it. Name its folder.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Name another file with --config.") from None
    print(f"Wrote {path}. Read it through, and check it with: swarmpulse plan --config {shlex.quote(str(path))}")
    return 0


def plan(flags: dict[str, Any]) -> int:
    options = PlanOptions.parse(flags, as_flag)
    settings = load_options({"config": options.config, "init_from": options.init_from}, as_flag)
    from swarmpulse.peers.coordinator.plan import make_plan  # imports PyTorch

    found = make_plan(settings, options.data)
    print(json.dumps(found.figures()) if options.as_json else found.describe())
    return 0
