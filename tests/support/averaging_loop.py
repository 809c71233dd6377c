"""A small averaging peer for tests. Takes a JSON object: join's keywords, and `fault`."""

import json
import sys
import time
from pathlib import Path

import torch

import swarmpulse
from swarmpulse.peers.loop import sensors, throttle
from swarmpulse.swarm.protocol.fingerprint import fingerprint

options = json.loads(sys.argv[1])
fault = options.pop("fault", None)
model = torch.nn.Linear(4, 1)
if fault == "battery":
    sensors.on_battery, throttle.CHECK_PERIOD = Path("unplugged").exists, 0.05
    options["train_on_battery"] = False
with swarmpulse.join(host_maddrs="/ip4/127.0.0.1/tcp/0", **options) as peer:
    optimizer = peer.optimizer(model, lambda params: torch.optim.SGD(params, lr=0.05), batch_size_per_step=4)
    batch = 0
    while not peer.should_stop():
        batch += 1
        time.sleep(0.05)
        points = torch.randn(4, 4)
        loss = (model(points) - points.sum(dim=1, keepdim=True)).square().mean()
        loss.backward()
        if fault == "always_nan" or (fault == "sometimes_nan" and batch % 2):
            model.weight.grad[0, 0] = float("nan")
        before = optimizer.local_epoch
        optimizer.step()
        optimizer.zero_grad()
        peer.report(step=optimizer.local_epoch, loss=loss, samples=4)
        if optimizer.local_epoch == before + 1:
            group = None if peer.spec.task.coordinator_steps else optimizer.group_size
            print(f"group of {group}", *["shared step"] * (group != 1), flush=True)
        if fault == "slip" and optimizer.group_size == 2:
            # As after a download during the others' round. hivemind's check has passed.
            optimizer.state_averager.local_epoch -= 1
            optimizer._should_load_state_from_peers, fault = lambda: False, None
            print("slipped", flush=True)
        if fault == "slow":
            time.sleep(3)
        if fault == "drift":
            model.bias.detach().add_(0.001)
        if fault == "raise" and optimizer.local_epoch:
            raise RuntimeError("a bug in the loop")
finite = all(bool(each.isfinite().all()) for each in model.parameters())
print(json.dumps({"step": optimizer.local_epoch, "weights": fingerprint(model.parameters()), "finite": finite}))
raise SystemExit(peer.exit_code)
