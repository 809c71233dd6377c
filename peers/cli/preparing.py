"""The commands that come before a run. Each takes the flags that were given, and returns the exit code."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from pydantic import Field

from swarmpulse.peers.coordinator.options import load_options
from swarmpulse.peers.planning.config_template import Inputs, render_config
from swarmpulse.peers.training.data.files import split_by_name
from swarmpulse.peers.training.models.local_model import hub_origin, model_folder, refuse_a_folder
from swarmpulse.schemas.base import RunId
from swarmpulse.schemas.task import Word, is_hub_name
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import Options, UserPath, as_flag


class InitOptions(Options):
    model: str | None = Field(
        None, description="a causal language model on the hub, or its folder (default: a tiny new one)"
    )
    init_from: UserPath | None = Field(
        None, description="start from the weights in this folder, which --model describes"
    )
    data: list[UserPath] = Field([], description="your files, folders or globs (default: the built-in text)")
    validation: list[UserPath] = Field([], description="your own held-out files (default: a tenth of the data at most)")
    text_field: Word | None = Field(None, description="the column to learn as plain text, whatever else the rows have")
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
    options = InitOptions.from_flags(flags)
    path = options.config
    if os.path.lexists(path):  # checked before the data is read, which can take long
        raise ConfigError(f"Cannot write {path}: File exists. Name another file with --config.")
    inputs = Inputs(*_model_and_start(options), *_data_and_validation(options), options.text_field)
    from swarmpulse.peers.planning.first_reading import settings_for  # imports PyTorch

    chosen, files = settings_for(inputs)
    try:
        content = render_config(options.run_id, inputs, chosen, path.parent).encode()
        with path.open("xb") as file:
            file.write(content)
    except UnicodeError:
        raise ConfigError("A path in --data is not UTF-8, so a config cannot hold it. Name its folder.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Name another file with --config.") from None
    summary = (
        f"Chose {chosen.epochs} {'epoch' if chosen.epochs == 1 else 'epochs'}: about {chosen.steps:,} steps of "
        f"{chosen.batch_size} sequences, of up to {chosen.sequence_length:,} tokens each."
    )
    print(*files, summary, sep="\n")
    print(f"Wrote {path}. Read it through, and check it with: swarmpulse plan --config {shlex.quote(str(path))}")
    return 0


def _model_and_start(options: InitOptions) -> tuple[str | None, Path | None]:
    """The model's hub name, and the folder of starting weights. A --model folder gives both, if it names its origin."""
    name = options.model
    if name is not None and options.init_from is None and (folder := model_folder(name, Path())):
        if origin := hub_origin(folder):
            return origin, folder.absolute()
        refuse_a_folder(name, Path())
    if name is not None and not is_hub_name(name):
        raise ConfigError(
            f"--model: {name!a:.80} is neither a name on the hub, such as OWNER/NAME, nor a folder with a config.json."
        )
    return name, options.init_from


def _data_and_validation(options: InitOptions) -> tuple[list[Path], list[Path]]:
    """The training and validation paths. A shell expands data/* to single files, so split those by name here."""
    files = [each for each in options.data if each.exists()]
    if len(files) < 2:
        return options.data, options.validation
    splits = split_by_name(files, Path(os.path.commonpath([each.parent for each in files])))
    for file in splits.test + splits.validation * bool(options.validation):
        if file not in options.validation:
            print(printable(f"{file.name}: left alone, by the name of the split"))
    unused = {*splits.validation, *splits.test}
    return [each for each in options.data if each not in unused], options.validation or splits.validation


def plan(flags: dict[str, Any]) -> int:
    options = PlanOptions.from_flags(flags)
    settings = load_options({"config": options.config, "init_from": options.init_from}, as_flag)
    from swarmpulse.peers.planning.plan import make_plan  # imports PyTorch

    found = make_plan(settings, options.data)
    print(json.dumps(found.figures()) if options.as_json else found.describe())
    return 0
