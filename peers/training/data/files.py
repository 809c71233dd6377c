"""Finding the files that a path, a folder or a glob means, and the split that each is for."""

import glob
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from swarmpulse.peers.training.data.compression import plain_name
from swarmpulse.schemas.task import DataChoice
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError

_PROSE = (".txt", ".md", ".rst", ".text")
_DATA = (*_PROSE, ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")


def format_of(path: Path) -> str:
    """The file's suffix in lower case, ignoring any compression suffix."""
    return plain_name(path).suffix.lower()


class Splits(NamedTuple):
    """Data files by split. The `test` files are never read."""

    train: list[Path]
    validation: list[Path]
    test: list[Path]


def find_splits(patterns: Iterable[Path], validation: Iterable[Path] = ()) -> Splits:
    """The patterns' files by split, each once and in a fixed order. Raises `ConfigError` for a pattern with none.

    A file found by a folder or a glob gets its split from its name. One named outright keeps the split it is given for.
    """
    found = [_splits_of(pattern) for pattern in patterns]
    own = dict.fromkeys(file for pattern in validation for file in _matches(pattern)[1])
    train = dict.fromkeys(file for each in found for file in each.train if file not in own)
    held_out = own or dict.fromkeys(file for each in found for file in each.validation if file not in train)
    others = dict.fromkeys(file for each in found for file in each.validation + each.test)
    if found and not train:
        raise ConfigError("All of the data's files are named in task.data.validation. Leave some to train on.")
    return Splits(list(train), list(held_out), [file for file in others if file not in train and file not in held_out])


def split_by_name(files: list[Path], root: Path) -> Splits:
    """Splits files by the datasets library's keywords. Unlike there, unmarked files and a lone split are trained on.

    A folder's name decides, unless its files name several splits, as in training_data/{train,test}.jsonl.
    """
    if len(files) == 1:
        return Splits(files, [], [])
    own = {file: _split_in(file.name) for file in files}
    of_folder = {file: _split_in(str(file.parent.relative_to(root))) for file in files}
    if "train" not in own.values():  # prose has such words in its titles, as in "blood test.txt"
        own |= dict.fromkeys(file for file in files if format_of(file) in _PROSE and of_folder[file])
    kinds = Counter(folder for folder, _ in {(file.parent, own[file] or "train") for file in files})
    names = {file: (own[file] if kinds[file.parent] > 1 else None) or of_folder[file] or own[file] for file in files}
    if "train" not in names.values():
        names |= dict.fromkeys(file for file in files if format_of(file) in _PROSE)
    splits = Splits(*([file for file in files if (names[file] or "train") == name] for name in Splits._fields))
    if not splits.train and splits.validation and splits.test:
        raise ConfigError(printable(f"{root} has validation and test files, and none to train on. Name the files."))
    return splits if splits.train else Splits(files, [], [])


def _split_in(name: str) -> str | None:
    from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS  # slow to import

    splits = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}
    return next((splits[word] for word in re.split(f"[{NON_WORDS_CHARS}/]", name.lower()) if word in splits), None)


def _splits_of(pattern: Path) -> Splits:
    root, files = _matches(pattern)
    return split_by_name(files, root)


def _matches(pattern: Path) -> tuple[Path, list[Path]]:
    """The longest part of the pattern that exists, taken literally even if it has brackets, and the matching files."""
    root = next(each for each in (pattern, *pattern.parents) if each.exists())
    matches = [""] if root == pattern else glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    found = [file for match in sorted(matches) for file in _files_in(root / match)]
    found = [file for file in found if file == pattern or not _is_about_the_data(file)]
    if not found:
        problem = f"holds no {', '.join(_DATA)} file" if pattern.is_dir() else "is not a file, and matches none"
        raise ConfigError(printable(f"{pattern} {problem}. Check the path."))
    return root, list(dict.fromkeys(found))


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
    is_of_datasets = file.name == "state.json" or (file.name.startswith("cache-") and file.suffix == ".arrow")
    if is_of_datasets and file.with_name("dataset_info.json").exists():  # as `save_to_disk` and `map` leave them
        return True
    return file.name.lower().split(".")[0] in _ABOUT_THE_DATA


def check_data_flag(choice: DataChoice, files: list[Path]) -> None:
    if choice.source == "files" and not files:
        raise ConfigError("This run trains on each volunteer's own text. Name text or JSON Lines files with --data.")
    if choice.source != "files" and files:
        source = choice.name or ("the built-in text" if choice.source == "builtin" else "the organiser's data")
        raise ConfigError(f"This run trains on {source}, so leave out --data.")
