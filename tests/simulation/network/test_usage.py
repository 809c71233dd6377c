"""What real peers say about their time, their machines and their failures, and what the run makes of it."""

import time

import pytest

from support import wait_until
from support.reporting import says
from support.sparse import TASK, Net, row_of


@pytest.mark.parametrize("cap", ["max_upload", "max_download"])
def test_a_cap_holds_and_the_run_names_that_link(coordinate, trainee, cap):
    coordinator = coordinate(task=TASK, model=Net(width=300))
    began = time.monotonic()
    slow = trainee(coordinator, Net(width=300), name="ada", **{cap: 0.1})
    says(coordinator, "the link of ada limits the run")
    wait_until(lambda: slow.step >= 4)
    row = row_of(coordinator, slow)
    moved = row.bytes_sent if cap == "max_upload" else row.bytes_received
    assert 0 < moved < 12_500 * (time.monotonic() - began) + 25_000  # each part is paid for after it
