"""The settings that say how a role reaches the swarm."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, PlainValidator, model_validator

from swarmpulse.schemas.base import RunId
from swarmpulse.schemas.text import visible
from swarmpulse.swarm.protocol.addresses import parse_addresses, peer_id_in, port_of
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.identity import public_key_of
from swarmpulse.swarm.protocol.run_key import RunKey, split_keys
from swarmpulse.swarm.runtime.files import read_text
from swarmpulse.swarm.runtime.options import Options, Seconds, UserPath

INITIAL_PEERS_VARIABLE = "SWARMPULSE_INITIAL_PEERS"
INVITATION_VARIABLE = "SWARMPULSE_INVITATION"


def _check_owner(peer_id: str) -> str:
    public_key_of(peer_id)
    return peer_id


def _file_named_by(value: object) -> Path | None:
    name = os.path.expanduser(str(value).removeprefix("@"))
    is_path = isinstance(value, os.PathLike) or str(value).startswith("@") or os.path.isfile(name)
    return Path(name) if is_path else None


def _read_peers(value: object) -> list[str]:
    """Parse peer addresses. A path, or `@path`, stands for the addresses in that file."""
    items = list(value) if isinstance(value, list | tuple | set) else [value]
    for place, item in enumerate(items):
        if path := _file_named_by(item):
            items[place] = re.sub("#.*", "", read_text(path, 2**20))
    return parse_addresses(items, of_peers=True)


def _read_invitation(value: object) -> Invitation:
    """Parse an invitation. A path, or `@path`, names a file that holds it or the whole join line."""
    if isinstance(value, Invitation):
        return value
    path = _file_named_by(value)
    text = read_text(path, 2**20) if path else str(value)
    return Invitation.parse(visible(text).rpartition("--invitation")[2].lstrip("= "))


PeerAddresses = Annotated[list[str], BeforeValidator(_read_peers)]
OwnAddresses = Annotated[list[str], BeforeValidator(partial(parse_addresses, of_peers=False))]
Pasted = BeforeValidator(lambda value: visible(value).strip() if isinstance(value, str) else value)
OwnerId = Annotated[str, AfterValidator(_check_owner), Pasted]


class NetworkOptions(Options):
    """How to reach a run."""

    initial_peers: PeerAddresses = Field(
        [], description=f"multiaddrs of nodes in the swarm, or a file of them (default: ${INITIAL_PEERS_VARIABLE})"
    )
    run_id: Annotated[RunId, Pasted] | None = Field(None, description="the run's name")
    invitation: Annotated[Invitation, PlainValidator(_read_invitation)] | None = Field(
        None, description=f"for an invite-only run, or a file with it (default: ${INVITATION_VARIABLE})"
    )
    state_dir: UserPath | None = Field(None, description="the folder for the identity and all other state")
    use_ipfs: bool = Field(False, description="find nodes through the public IPFS network")
    join_timeout: Seconds = Field(45.0, description="how long to keep trying the initial peers (default: 45s)")
    run_keys: list[InstanceOf[RunKey]] = Field([])
    """The run keys that `parse` splits off the initial peers' addresses."""

    @classmethod
    def parse(cls, given: Mapping[str, Any], name_of: Callable[[str], str] = str) -> Self:
        variables = {
            name: variable
            for name, variable in (("initial_peers", INITIAL_PEERS_VARIABLE), ("invitation", INVITATION_VARIABLE))
            if given.get(name) is None and variable in os.environ and not cls._is_local(given)
        }
        given = {**given, **{name: os.environ[variable] for name, variable in variables.items()}}
        options = super().parse(given, lambda name: variables.get(name) or name_of(name))
        addresses, keys = split_keys(options.initial_peers)
        return options.model_copy(update={"initial_peers": addresses, "run_keys": keys})

    @property
    def pinned_owner(self) -> str | None:
        """`--coordinator`, for the roles that have it."""
        return getattr(self, "coordinator", None)

    @staticmethod
    def _is_local(given: Mapping[str, Any]) -> bool:
        """Whether the given settings make initial peers needless, so that the environment's are ignored."""
        return given.get("dht") is not None

    @model_validator(mode="after")
    def _fits_its_invitation(self) -> Self:
        policy = self.invitation.policy if self.invitation else None
        if policy and (self.run_id not in (None, policy.run_id) or self.pinned_owner not in (None, policy.owner)):
            raise ValueError(f"The invitation is for run {policy.run_id} of coordinator {policy.owner}. Name no other")
        return self

    @model_validator(mode="after")
    def _can_dial(self) -> Self:
        for address in self.initial_peers:
            if address.startswith("/p2p/") and not self.use_ipfs:
                raise ValueError(f"/p2p/{peer_id_in(address)} has no host. Give the whole address, or add --use_ipfs")
        return self


class NodeOptions(NetworkOptions):
    """How to reach a run, and how to be reached by others."""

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
