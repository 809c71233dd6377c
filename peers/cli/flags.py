"""Command-line flags, derived from the options models so that each setting is declared once."""

import argparse
import difflib
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, get_origin

from swarmpulse.schemas.text import printable, visible
from swarmpulse.swarm.runtime.errors import ConfigError

if TYPE_CHECKING:
    from swarmpulse.swarm.runtime.options import Options

_ALIASES = {"run_id": ["--experiment_prefix"]}
_METAVARS = {"peers": "ADDR", "maddrs": "ADDR", "dir": "DIR", "path": "FILE", "config": "FILE", "data": "FILE"}
_METAVARS |= dict.fromkeys(("time", "limit", "timeout", "period", "expires"), "TIME") | {"coordinator": "ID"}
_METAVARS |= {"dashboard": "HOST:PORT", "webhook": "URL", "from": "PATH", "repo": "OWNER/NAME", "remove": "NAME"}
_METAVARS |= {
    "alert": "RULE",
    "key": "FILE",
    "validation": "FILE",
    "field": "COLUMN",
    "upload": "MBITS",
    "download": "MBITS",
    "memory": "SIZE",
    "threads": "N",
}
_METAVARS |= dict.fromkeys(("steps", "samples", "tokens", "size", "step", "every", "patience", "epochs"), "N")


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a mistake in one line, as a `ConfigError`, not with the whole usage."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)
        self.flags: list[str] = []

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{printable(message)}. See `{self.prog} --help`.")

    def add_options(self, options: type["Options"]) -> None:
        """Add a flag for each field that has a description. A model's own fields come before inherited ones."""
        declared = [name for owner in options.__mro__ for name in vars(owner).get("__annotations__", {})]
        for name in dict.fromkeys(name for name in declared if name in options.model_fields):
            field = options.model_fields[name]
            if field.description is None:
                continue
            flags = [f"--{name}", *_ALIASES.get(name, [])]
            self.flags += flags
            metavar = _METAVARS.get(name.split("_")[-1], name.split("_")[-1].upper())
            if field.annotation in (bool, bool | None):
                self.add_argument(*flags, action="store_true", help=field.description)
            elif get_origin(field.annotation) is list:
                self.add_argument(*flags, nargs="+", action="extend", metavar=metavar, help=field.description)
            else:
                self.add_argument(*flags, metavar=metavar, help=field.description)

    def refuse(self, extra: str) -> NoReturn:
        from swarmpulse.swarm.protocol.admission import PREFIX

        close = difflib.get_close_matches(extra.split("=")[0], self.flags, n=1) if extra.startswith("-") else []
        extra = "an invitation" if extra.startswith(PREFIX) else extra.split(f"={PREFIX}")[0]  # never echo one
        self.error(f"{extra} is not understood here" + (f"; did you mean {close[0]}" if close else ""))


def with_underscores(arguments: Sequence[str] | None) -> list[str]:
    """The arguments with dashes in flag names made underscores, so that --initial-peers is --initial_peers."""
    result = []
    for argument in sys.argv[1:] if arguments is None else arguments:
        argument = visible(argument) if _is_flag_or_command(argument) else argument
        name, equals, value = argument.partition("=")
        is_flag = name.startswith("--") and " " not in name
        result.append("--" + name[2:].replace("-", "_") + equals + value if is_flag else argument)
    return result


def _is_flag_or_command(argument: str) -> bool:
    """Whether this is a flag or a command, perhaps pasted from a coloured log. Values must be left as they are."""
    return re.fullmatch(r"--[\w-]+|peer|doctor|status", visible(argument)) is not None
