"""Any role, with a clock that can be made to jump and, for a peer, a witness of what it really did.

Its arguments are the witness file, and either a swarmpulse command or `loop` and join's keywords as JSON.
"""

import json
import sys
import threading
import time

from witness import Witness

witness, real_time = Witness(sys.argv[1]), time.time
time.time = lambda: real_time() + witness["clock"]

import swarmpulse  # noqa: E402
from swarmpulse.peers.cli.main import main  # noqa: E402
from swarmpulse.peers.loop.controller import LoopController  # noqa: E402
from swarmpulse.peers.loop.resting import working_time  # noqa: E402

Peer = swarmpulse.Peer
report, poll, enter = Peer.report, LoopController.poll, Peer.__enter__


def timed(call, *args, **kwargs):
    """A pause is no wait, and neither is being frozen or ending."""
    began, thaws = working_time(), witness["freezes"]
    result = call(*args, **kwargs)
    if thaws == witness["freezes"] and result != "stop":
        witness["longest_call"] = max(witness["longest_call"], working_time() - began)
    return result


def witnessed_report(peer, **counts):
    witness.add_samples(counts["samples"])
    timed(report, peer, **counts)


def watch_orders(peer):
    last = 0
    while peer.reason is None:
        orders = peer._link.participant.orders
        pause, resume = (getattr(orders.in_force.get(kind), "issued_at", 0) for kind in ("pause", "resume"))
        witness["went_back"] += max(pause, resume) < last or (orders.paused != (pause > resume) and not orders.stop)
        witness["forged"] += any(each.reason == "forged" for each in orders.in_force.values())
        last = max(pause, resume)
        time.sleep(0.02)


def witnessed_enter(peer):
    witness["joined"] = 1
    threading.Thread(target=watch_orders, args=[peer], daemon=True).start()
    return enter(peer)


Peer.report, Peer.__enter__ = witnessed_report, witnessed_enter
LoopController.poll = lambda controller, **options: timed(poll, controller, **options)

if sys.argv[2] == "loop":
    with swarmpulse.join(**json.loads(sys.argv[3])) as joined:
        step = 0
        while not joined.should_stop():
            time.sleep(0.05)
            joined.report(step=(step := step + 1), loss=3.0, samples=4)
    raise SystemExit(joined.exit_code)
if sys.argv[2] == "coordinator":
    from swarmpulse.swarm.rounds.coordinator import keeper as sparse_rounds

    post_facts = sparse_rounds.post_facts

    def witnessed_post(node, facts, returned):
        witness["step_fell"] += facts.head.step < witness["step"]
        witness["step"] = facts.head.step
        post_facts(node, facts, returned)

    sparse_rounds.post_facts = witnessed_post
if sys.argv[2] == "peer":
    from swarmpulse.peers.training import trainer

    trainer._CHECKPOINT_PERIOD = 3  # so that faults hit saves
raise SystemExit(main(sys.argv[2:]))
