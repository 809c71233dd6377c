"""The commands that come after a run. Each takes the flags that were given, and returns the exit code."""

import json
import shutil
import sys
from typing import Any, Literal

from pydantic import Field
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from swarmpulse.peers.coordinator.store.run_store import RunStoreOptions
from swarmpulse.peers.local_folders import LocalFolder, find_idle_folder, list_folders, remove_folder
from swarmpulse.schemas.task import HubName
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import Options, UserPath
from swarmpulse.swarm.runtime.progress_bar import format_size


class PublishOptions(RunStoreOptions):
    output: UserPath | None = Field(None, description="a new folder for the model")
    repo: HubName | None = Field(None, description="upload it to this repository on the Hugging Face hub")
    public: bool = Field(False, description="make a new repository public (default: private)")
    checkpoint: Literal["latest", "final", "best"] | None = Field(
        None, description="best, latest or final (default: best if the run was evaluated, or else latest)"
    )
    provisional: bool = Field(
        False, description="with --repo: leave adapters unmerged, and let the next upload delete these weights"
    )


class RunsOptions(Options):
    as_json: bool = False
    state_dir: UserPath | None = Field(
        None, description="a state folder, or a folder of them (default: the usual place)"
    )
    remove: str | None = Field(None, description="delete this one, with its key and its checkpoints")
    yes: bool = Field(False, description="with --remove: do not ask")


def publish(flags: dict[str, Any]) -> int:
    options = PublishOptions.from_flags(flags)
    output = options.output
    if output is None and options.repo is None:
        raise ConfigError("Say where to: --output DIR, --repo OWNER/NAME, or both.")
    if options.provisional and output is not None:
        raise ConfigError("--provisional is for uploads. Leave it out, or leave out --output.")
    from swarmpulse.peers.publishing.release import default_checkpoint, make_output_folder, release
    from swarmpulse.peers.publishing.upload import upload

    with options.open() as store:
        scratch = make_output_folder(output) if output else store.folder.path
        link = options.checkpoint or default_checkpoint(store)
        with release(store, link, scratch, merged=not options.provisional) as (folder, step):
            if output is not None:
                for file in list(folder.iterdir()):
                    shutil.move(file, output)
                folder = output
                print(f"Wrote the model of step {step:,} to {output}")
            if options.repo is not None:
                address = upload(
                    folder,
                    options.repo,
                    f"Step {step}",
                    store.database,
                    public=options.public,
                    provisional=options.provisional,
                )
                print(f"Uploaded the model of step {step:,} to {address}")
    return 0


def runs(flags: dict[str, Any]) -> int:
    options = RunsOptions.from_flags(flags)
    folders = list_folders(options.state_dir)
    if options.remove is not None:
        removed = find_idle_folder(folders, options.remove)
        if not options.yes and not _is_confirmed(removed):
            print("Nothing was removed.")
            return 1
        remove_folder(find_idle_folder(folders, options.remove).path)  # it may have been started meanwhile
        print(printable(f"Removed {removed.path}, which held {format_size(removed.size_bytes)}."))
    elif options.as_json:
        print(json.dumps([each._asdict() for each in folders], default=str))
    elif not folders:
        print("No run or peer is here. For one that had its own --state_dir, give that.")
    else:
        table = Table("name", "role", "state", "result", "size", box=box.SIMPLE_HEAD, pad_edge=False)
        table.columns[0].overflow = "fold"
        for each in folders:
            cells = each.name, each.role, each.state, each.result, format_size(each.size_bytes)
            table.add_row(*(Text(printable(cell)) for cell in cells))
        Console().print(table)
    return 0


def _is_confirmed(folder: LocalFolder) -> bool:
    deed = printable(f"This deletes {folder.path} for good, with its key and its model ({folder.result}).")
    if not sys.stdin.isatty():
        raise ConfigError(f"{deed} Add --yes if you mean that.")
    try:
        return input(f"{deed} Go on? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
