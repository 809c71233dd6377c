"""Steering a run from another machine, with a key that its owner has authorised."""

from contextlib import closing

from swarmpulse.peers.observer.options import OperatorOptions
from swarmpulse.schemas.steering import Outcome, SentOrder
from swarmpulse.swarm.network.connect import enter, start_node
from swarmpulse.swarm.network.discovery import discover
from swarmpulse.swarm.network.options import NodeOptions
from swarmpulse.swarm.network.subscriber import Subscriber
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.runtime.errors import JoinError
from swarmpulse.swarm.runtime.state_folder import StateFolder, default_root


def steer(options: OperatorOptions, command: str, flags: dict[str, str | bool]) -> Outcome:
    """Sends the coordinator an order. Raises `JoinError` if it may not have arrived, or our key is not authorised."""
    with closing(StateFolder.claim(options.state_dir or default_root() / "operator", "operator")) as folder:
        identity = Credentials(folder).identity(options.identity_path)
        with closing(start_node(folder, NodeOptions(use_ipfs=options.use_ipfs), options.invitation)) as node:
            seeds = enter(node, options.initial_peers, options.join_timeout)
            run = discover(node, seeds, options, remembered=folder.memory.owners, need_owner=True)
            with closing(Subscriber(node, run)) as subscriber:
                subscriber.start()
                contact = subscriber.coordinators[run.owner or ""]
            outcome = node.steer(contact, SentOrder(run_id=run.run_id, command=command, flags=flags))
    if outcome is None:
        raise JoinError(
            f"The coordinator {run.owner} gave no answer: it is down, or its swarmpulse is older. See with "
            "`swarmpulse status` whether the order holds, or give it on the coordinator's machine."
        )
    if not outcome.authorised:
        raise JoinError(
            "This machine's key may not steer the run. To allow it, run this on the coordinator's machine: "
            f"swarmpulse operator {identity.id}"
        )
    return outcome
