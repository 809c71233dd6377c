"""Finding the files that a path, a folder or a glob means."""

import glob
from collections.abc import Iterable
from pathlib import Path

from loguru import logger

from swarmpulse.peers.data.compression import plain_name
from swarmpulse.schemas.task import DataChoice
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError

_DATA = (".txt", ".md", ".rst", ".text", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def format_of(path: Path) -> str:
    """The suffix under any compression's."""
    return plain_name(path).suffix.lower()


def find_files(patterns: Iterable[Path]) -> list[Path]:
    """Each once, in a fixed order. Raises `ConfigError` for a pattern that finds none."""
    files = []
    for pattern in patterns:
        # The folders that exist are no part of the glob, whatever brackets their names have.
        root = next(each for each in (pattern, *pattern.parents) if each.exists())
        matches = [""] if root == pattern else glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
        found = [file for match in sorted(matches) for file in _files_in(root / match)]
        found = [file for file in found if file == pattern or not _is_about_the_data(file)]
        if not found:
            problem = f"holds no {', '.join(_DATA)} file" if pattern.is_dir() else "is not a file, and matches none"
            raise ConfigError(printable(f"{pattern} {problem}. Check the path."))
        files += found
    return list(dict.fromkeys(files))


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() else []
    visible = [path / name for name in sorted(glob.glob("**/*", root_dir=path, recursive=True))]
    files = [each for each in visible if each.is_file() and not _is_about_the_data(each)]
    if others := [each.name for each in files if format_of(each) not in _DATA]:
        logger.warning(
            "{:,} files in {} are left out for their suffix, such as {}. Name one to have it read as text.",
            len(others),
            path,
            printable(others[0]),
        )
    return [each for each in files if format_of(each) in _DATA]


def _is_about_the_data(file: Path) -> bool:
    return file.name.lower().split(".")[0] in _ABOUT_THE_DATA


def check_data_flag(choice: DataChoice, files: list[Path]) -> None:
    if choice.source == "files" and not files:
        raise ConfigError("This run trains on each volunteer's own text. Name text or JSON Lines files with --data.")
    if choice.source != "files" and files:
        source = choice.name or ("the built-in text" if choice.source == "builtin" else "the organiser's data")
        raise ConfigError(f"This run trains on {source}, so leave out --data.")
