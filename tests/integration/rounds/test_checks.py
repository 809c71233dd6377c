"""Bad peers among honest ones, on real nodes."""

import pytest

from support import lines_with, wait_until
from support.tasks import chat_task


@pytest.mark.slow
def test_a_run_goes_on_if_the_checking_process_dies(coordinate, volunteer, tmp_path, log):
    coordinator = coordinate(task=chat_task(tmp_path))
    peer = volunteer(coordinator)
    checker = coordinator._refresh._keeper._checker
    wait_until(lambda: checker._process._process).kill()
    wait_until(lambda: lines_with(log, "Updates cannot be recomputed, so for now they are only screened"))
    wait_until(lambda: peer.peer.id in checker.trust.proven)
