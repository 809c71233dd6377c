"""Extends a run with more time or a higher target."""

from collections.abc import Mapping

from swarmpulse.schemas.durations import format_duration
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.control.policy import work_done
from swarmpulse.swarm.control.schedule import with_stretched_schedule


def extended(
    orders: Orders, status: RunStatus, targets: Mapping[str, float], more_time: float | None, now: float
) -> tuple[RunSpec, str]:
    """The extended run's spec, and its changes in words. Raises `ValueError` if the run would not go on under it."""
    old = orders.spec
    assert old is not None
    targets = dict(targets)
    if more_time is not None:
        if old.time_limit is None or "time_limit" in targets:
            raise ValueError("--more_time adds to the run's time limit, so it needs one, and no --time_limit beside it")
        # If the run has already timed out, the extra time counts from now.
        targets["time_limit"] = max(old.time_limit, now - old.started_at + old.pre_terminate_time) + more_time
    for name, value in targets.items():
        before = getattr(old, name)
        if before is None:
            raise ValueError(f"The run has no --{name} to extend. To add one, restart the coordinator with it")
        if value >= before if name.endswith("_loss") else value <= before:
            raise ValueError(f"--{name} is {_shown(name, before)} already, and {_shown(name, value)} is no further")
    if not targets and not orders.has_ended(now) and orders.planned_stop is None:
        raise ValueError("The run has not ended. Give --more_time, --max_steps or another target to extend it by")
    new = with_stretched_schedule(old.model_copy(update={**targets, "term": old.term + 1}), old)
    if reason := work_done(new, status):
        raise ValueError(f"The run has {reason}, so it would end again at once. Raise that target further")
    if Orders(new).out_of_time(now):
        raise ValueError("The time limit has passed, so the run would end again at once. Add --more_time 1h, say")
    if new.target_loss is not None and status.loss is not None and status.loss <= new.target_loss and orders.stop:
        raise ValueError(f"The loss is {status.loss:.4g}, so the run would end again at once. Lower --target_loss")
    changes = [f"{name} {_shown(name, value)}" for name, value in targets.items()]
    changes += ["the schedule now ends there"] * (new.schedule_end != old.schedule_end)
    changes += ["reopened"] * orders.has_ended(now) or ["the planned stop is withdrawn"] * bool(orders.planned_stop)
    return new, ", ".join(changes)


def _shown(name: str, value: float) -> str:
    return format_duration(value) if name == "time_limit" else f"{value:,}".removesuffix(".0")
