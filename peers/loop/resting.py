"""A clock that leaves out the time a guard makes the loop sleep, so that no guard mistakes a rest for a long step."""

import time

_time_rested = 0.0


def rest(seconds: float) -> None:
    global _time_rested
    began = time.monotonic()
    time.sleep(seconds)
    _time_rested += time.monotonic() - began  # a busy machine oversleeps


def working_time() -> float:
    return time.monotonic() - _time_rested
