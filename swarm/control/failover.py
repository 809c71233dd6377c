"""Which coordinator decides, and which chain of steps wins."""

from collections.abc import Mapping
from typing import Literal

from swarmpulse.schemas.rounds import CoordinatorMode, Head, RoundState
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.control.orders import Orders

Role = Literal["owner", "unauthorised", "standing_by", "taken_over"]

_MISSED_TURNS = 3
_DELIVERY_TIME = 1.0


def takeover_time(spec: RunSpec) -> float:
    """The seconds of silence after which a coordinator is taken to be down."""
    return _MISSED_TURNS * spec.refresh_period + _DELIVERY_TIME


def role_of(coordinator: str, owner: str | None, spec: RunSpec, owner_silent_for: float) -> Role:
    """A coordinator's role. No election is needed: decisions and ledgers merge in any order, so two may act at once."""
    if coordinator == owner:
        return "owner"
    if coordinator not in spec.standbys:
        return "unauthorised"
    return "taken_over" if owner_silent_for > takeover_time(spec) else "standing_by"


def coordinator_mode(
    orders: Orders, step: int, now: float, *, can_step: bool, has_done_epochs: bool = False
) -> CoordinatorMode:
    """The mode of the coordinator in charge of the best chain. It `can_step` if it takes updates and a peer works."""
    if has_done_epochs:  # peers cannot see this for themselves, so pause until a stop has been ordered
        return "paused" if orders.stop is None else "final"
    if orders.halt(now, step, shared=True) is not None or (orders.stop is not None and not can_step):
        return "final"
    return "paused" if orders.paused else "leading"


def precedence(head: Head) -> tuple[int, int, float, str]:
    """A sort key for chains: the longer wins, except after a rollback. The order is total, so all choose alike."""
    return head.rollback, head.step, head.closed_at, head.digest


def best_chain(states: Mapping[str, RoundState]) -> str | None:
    """The coordinator to get weights from. Among equals, the first."""
    return max(states, key=lambda contact: precedence(states[contact].head), default=None)


def leader(states: Mapping[str, RoundState]) -> str | None:
    """The coordinator to send updates to. Among equals the last: a standby leads only if it cannot hear the owner."""
    in_charge = {contact: state for contact, state in reversed(list(states.items())) if state.mode != "standing_by"}
    return best_chain(in_charge)


def has_room_for_last_step(orders: Orders, step: int) -> bool:
    """Whether a run that ends at `step` may still make a short one of the work that is under way."""
    stop = orders.stop
    goals = [orders.last_step, stop.at_step if stop else None]
    return all(goal is None or step < goal for goal in goals) and not (stop and stop.cause == "diverged")
