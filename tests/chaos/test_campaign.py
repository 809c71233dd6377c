import os
import shutil

import pytest

from support import ROOT, need


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("method", "loops", "trainers"), [("allreduce", 2, 0), ("sparse", 0, 2)])
def test_a_short_schedule(machine, method, loops, trainers):
    need(os.geteuid() == 0 and os.path.exists("/dev/net/tun") and shutil.which("ip"), "root, TUN and iproute2")
    flags = ["--faults", 8, "--method", method, "--loops", loops, "--trainers", trainers]
    campaign = machine.python(ROOT / "tests/chaos/campaign.py", *flags)
    assert campaign.wait(580) == 0
    assert "Seed 1: 8 faults survived." in campaign.out
