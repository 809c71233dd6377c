"""How work is spread out as the swarm grows. The owner puts its size in the spec, and every node derives the rest."""

from typing import NamedTuple

from swarmpulse.schemas.spec import RunSpec

SMALL_SWARM = 256
_MOST_REPORTS_ON_A_LAPTOP = 1000
_ANSWERS_PER_SECOND = 1000
_LONGEST_SPREAD = 15.0
_CALLS_PER_SECOND = 5  # the most that one node should get of one kind of routine call


def crowd_for(active_peers: int, crowd: int) -> int:
    """The spec's new `crowd`: a power of two >= `active_peers`, or 0 if few. It shrinks late, so it rarely changes."""
    if crowd // 4 < active_peers <= crowd:
        return crowd
    return 0 if active_peers <= SMALL_SWARM else 1 << (active_peers - 1).bit_length()


class Load(NamedTuple):
    """Limits on a node's load and on how often peers call it. The defaults are for a server in a small swarm."""

    reports: int | None = None
    """How many peers' reports a node holds."""
    listeners: int = 128
    """To how many clients a node passes decisions, and to how many nodes that pass them on."""
    min_interval: float = 0.0
    """The least seconds between two routine calls that all peers make to the same few nodes."""
    spread: float = 0.0
    """Over how many seconds all peers answer one decision."""


def load_for(spec: RunSpec | None, *, volunteer: bool) -> Load:
    crowd = spec.crowd if spec else 0
    load = Load(min_interval=crowd / _CALLS_PER_SECOND, spread=min(_LONGEST_SPREAD, crowd / _ANSWERS_PER_SECOND))
    if not volunteer:
        return load
    # A little over one of the 16 shards. Without a spec there may be no coordinator to take the rest.
    reports = min(max(SMALL_SWARM, crowd // 12), _MOST_REPORTS_ON_A_LAPTOP) if spec else _MOST_REPORTS_ON_A_LAPTOP
    return load._replace(reports=reports, listeners=16)
