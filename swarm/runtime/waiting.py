"""Waiting for a condition, up to a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def wait_until(condition: Callable[[], Result], timeout: float, period: float = 0.05) -> Result:
    """Ask `condition` every `period` seconds. Returns its first true result, or its last once `timeout` has passed."""
    deadline = time.monotonic() + timeout
    while not (result := condition()) and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(period, left))
    return result
