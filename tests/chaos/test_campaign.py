import os
import shutil

from support import ROOT, need


def test_a_short_schedule(machine):
    need(os.geteuid() == 0 and os.path.exists("/dev/net/tun") and shutil.which("ip"), "root, TUN and iproute2")
    campaign = machine.python(ROOT / "tests/chaos/campaign.py", "--faults", 8, "--loops", 2, "--trainers", 0)
    assert campaign.wait(380) == 0
    assert "Seed 1: 8 faults survived." in campaign.out
