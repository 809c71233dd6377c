"""A training loop that only counts, for tests that need a peer in its own process. Takes join's keywords as JSON."""

import json
import sys
import time

import swarmpulse

with swarmpulse.join(host_maddrs="/ip4/127.0.0.1/tcp/0", **json.loads(sys.argv[1])) as peer:
    step = 0
    while not peer.should_stop():
        step += 1
        time.sleep(0.02)
        peer.report(step=step, loss=1 / step, samples=10, tokens=100)
print(json.dumps({"samples": 10 * step, "reason": peer.reason}))
raise SystemExit(peer.exit_code)
