"""Settings that every role shares. A field is at once a flag, a keyword argument and a key of the config file."""

import difflib
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self, cast, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
)
from pydantic_core import ErrorDetails

from swarmpulse.schemas.durations import MINUTES, SECONDS, parse_duration
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError

_LONGEST_ERROR = 900
Duration = float | str | timedelta
Seconds = Annotated[float, BeforeValidator(partial(parse_duration, bare_unit=SECONDS))]
Minutes = Annotated[float, BeforeValidator(partial(parse_duration, bare_unit=MINUTES))]
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]


class Options(BaseModel):
    """Settings that come as flags, keywords or a config file. `parse` raises `ConfigError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, given: Mapping[str, Any], name_of: Callable[[str], str] = str) -> Self:
        """Validate `given`, where None means "not given". `name_of` spells a setting as its user wrote it."""
        try:
            return cls.model_validate({key: value for key, value in given.items() if value is not None}, extra="forbid")
        except ValidationError as error:
            raise ConfigError(printable(_explain(cls, error.errors()[0], name_of)[:_LONGEST_ERROR])) from None

    @classmethod
    def from_flags(cls, given: Mapping[str, Any]) -> Self:
        """`parse`, with errors that name each setting as a flag."""
        return cls.parse(given, as_flag)


def as_flag(setting: str) -> str:
    return f"--{setting}"


def _explain(options: type[BaseModel], error: ErrorDetails, name_of: Callable[[str], str]) -> str:
    path = [part for part in error["loc"] if isinstance(part, str)]
    setting = name_of(".".join(path))
    if error["type"] == "extra_forbidden":
        known = list(_section(options, path[:-1]).model_fields)
        return f"{setting} is not a setting. {suggest(path[-1], known)}"
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
        return f"{setting}: {problem}" if path else problem
    if error["type"] == "string_pattern_mismatch":
        slash = " (and one slash in a hub name; never a path)" if "/" in error["ctx"]["pattern"] else ""
        return f"{setting}: {error['input']!r:.80} must be short, of letters, digits, '.', '_' and '-'{slash}"
    if error["type"] == "missing":
        return f"{setting} is required"
    return f"{setting}: {error['input']!r:.80} does not fit. {error['msg']}"


def suggest(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def _section(model: type[BaseModel], path: list[str]) -> type[BaseModel]:
    for name in path:
        annotation = model.model_fields[name].annotation
        model = cast(type[BaseModel], (get_args(annotation) or [annotation])[0])  # a section may be optional
    return model
