"""Settings that every role shares. A field is at once a flag, a keyword argument and a key of the config file."""

import difflib
import os
import re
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
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from swarmpulse.schemas.base import RunId
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.addresses import parse_addresses, port_of
from swarmpulse.swarm.admission import Invitation
from swarmpulse.swarm.core.durations import MINUTES, SECONDS, parse_duration
from swarmpulse.swarm.errors import ConfigError
from swarmpulse.swarm.files import read_text
from swarmpulse.swarm.identity import public_key_of


def _check_owner(peer_id: str) -> str:
    public_key_of(peer_id)
    return peer_id


def _read_peers(value: object) -> list[str]:
    """A path, or `@path`, stands for the addresses in that file."""
    items = list(value) if isinstance(value, list | tuple | set) else [value]
    for place, item in enumerate(items):
        name = os.path.expanduser(str(item).removeprefix("@"))
        if isinstance(item, os.PathLike) or str(item).startswith("@") or os.path.isfile(name):
            items[place] = re.sub("#.*", "", read_text(Path(name), 2**20))
    return parse_addresses(items, of_peers=True)


def _read_invitation(value: object) -> Invitation:
    """A path, or `@path`, stands for the invitation in that file, which may hold the whole join line."""
    if isinstance(value, Invitation):
        return value
    text = str(value)
    name = os.path.expanduser(text.removeprefix("@"))
    if isinstance(value, os.PathLike) or text.startswith("@") or os.path.isfile(name):
        text = read_text(Path(name), 2**20)
    return Invitation.parse(text.rpartition("--invitation")[2].lstrip("= "))


_LONGEST_ERROR = 900
INITIAL_PEERS_VARIABLE = "SWARMPULSE_INITIAL_PEERS"
INVITATION_VARIABLE = "SWARMPULSE_INVITATION"
Duration = float | str | timedelta
Seconds = Annotated[float, BeforeValidator(partial(parse_duration, bare_unit=SECONDS))]
Minutes = Annotated[float, BeforeValidator(partial(parse_duration, bare_unit=MINUTES))]
PeerAddresses = Annotated[list[str], BeforeValidator(_read_peers)]
OwnAddresses = Annotated[list[str], BeforeValidator(partial(parse_addresses, of_peers=False))]
OwnerId = Annotated[str, AfterValidator(_check_owner)]
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, given: Mapping[str, Any], name_of: Callable[[str], str] = str) -> Self:
        """None means "not given". `name_of` spells a setting as its user wrote it."""
        try:
            return cls.model_validate({key: value for key, value in given.items() if value is not None}, extra="forbid")
        except ValidationError as error:
            raise ConfigError(printable(_explain(cls, error.errors()[0], name_of)[:_LONGEST_ERROR])) from None


class NetworkOptions(Options):
    initial_peers: PeerAddresses = Field(
        [], description=f"multiaddrs of nodes in the swarm, or a file of them (default: ${INITIAL_PEERS_VARIABLE})"
    )
    run_id: RunId | None = Field(None, description="the run's name")
    invitation: Annotated[Invitation, PlainValidator(_read_invitation)] | None = Field(
        None, description=f"for an invite-only run, or a file with it (default: ${INVITATION_VARIABLE})"
    )
    state_dir: UserPath | None = Field(None, description="the folder for the identity and all other state")
    use_ipfs: bool = Field(False, description="find nodes through the public IPFS network")
    join_timeout: Seconds = Field(45.0, description="how long to keep trying the initial peers (default: 45s)")

    @classmethod
    def parse(cls, given: Mapping[str, Any], name_of: Callable[[str], str] = str) -> Self:
        variables = {
            name: variable
            for name, variable in (("initial_peers", INITIAL_PEERS_VARIABLE), ("invitation", INVITATION_VARIABLE))
            if given.get(name) is None and variable in os.environ and not cls._is_local(given)
        }
        given = {**given, **{name: os.environ[variable] for name, variable in variables.items()}}
        return super().parse(given, lambda name: variables.get(name) or name_of(name))

    @property
    def pinned_owner(self) -> str | None:
        """`--coordinator`, for the roles that have it."""
        return getattr(self, "coordinator", None)

    @staticmethod
    def _is_local(given: Mapping[str, Any]) -> bool:
        """Whether what was given leaves no use for initial peers."""
        return given.get("dht") is not None

    @model_validator(mode="after")
    def _fits_its_invitation(self) -> Self:
        door = self.invitation.door if self.invitation else None
        if door and (self.run_id not in (None, door.run_id) or self.pinned_owner not in (None, door.owner)):
            raise ValueError(f"The invitation is for run {door.run_id} of coordinator {door.owner}. Name no other")
        return self

    @model_validator(mode="after")
    def _can_dial(self) -> Self:
        for address in self.initial_peers:
            if address.startswith("/p2p/") and not self.use_ipfs:
                raise ValueError(f"{address} has no host. Give the whole address, or add --use_ipfs")
        return self


class NodeOptions(NetworkOptions):
    host_maddrs: OwnAddresses = Field([], description="where to listen (default: /ip4/0.0.0.0/tcp/0)")
    announce_maddrs: OwnAddresses = Field([], description="where others reach this machine, if that differs")
    identity_path: UserPath | None = Field(None, description="the key file (default: in the state folder)")
    use_auto_relay: bool = Field(False, description="become reachable through relays when behind NAT")
    nat_port_map: bool = Field(False, description="ask the router to open a port")

    @model_validator(mode="after")
    def _announces_real_ports(self) -> Self:
        for address in self.announce_maddrs:
            if not port_of(address):
                raise ValueError(f"--announce_maddrs {address} needs the real port at which others reach this machine")
        return self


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
