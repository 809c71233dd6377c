"""An always-on entry point and relay. It stores records, and passes decisions, steps and snapshots on."""

import shutil
import threading
from contextlib import ExitStack, closing

from loguru import logger
from pydantic import Field

from swarmpulse.schemas.calls import Offer
from swarmpulse.swarm.network.connect import announce, enter, reenter, start_fixed_node
from swarmpulse.swarm.network.discovery import discover
from swarmpulse.swarm.network.options import NodeOptions, OwnerId
from swarmpulse.swarm.network.subscriber import Subscriber
from swarmpulse.swarm.network.supervisor import Supervisor
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.protocol.run_key import key_for_run, key_problem
from swarmpulse.swarm.runtime.errors import ConfigError, JoinError
from swarmpulse.swarm.runtime.state_folder import StateFolder

_MIRROR_CAPACITY = 4 * 2**30


class BootstrapOptions(NodeOptions):
    """The flags of `swarmpulse bootstrap`."""

    coordinator: OwnerId | None = Field(None, description="with --run_id: offer only this coordinator's run")


def serve(options: BootstrapOptions) -> None:
    """Run a bootstrap node until the process is interrupted."""
    if (options.run_id is None) != (options.coordinator is None) and not (options.initial_peers or options.invitation):
        raise ConfigError(
            "Without --initial_peers to ask, --run_id and --coordinator go together. Give both or neither."
        )
    with ExitStack() as stack:
        folder = stack.enter_context(closing(StateFolder.claim(options.state_dir, "bootstrap")))
        Credentials(folder).identity(options.identity_path)
        invitation = Credentials(folder).invitation(options.invitation, options.initial_peers)
        node, seeds = start_fixed_node(folder, options, invitation)
        stack.callback(node.close)
        if options.initial_peers and not folder.memory.neighbours:
            enter(node, seeds, options.join_timeout)
        folder.remember(initial_peers=seeds)
        Credentials(folder).keep_invitation(invitation, seeds)
        reenter(node, folder, seeds)
        run: Offer | None = None
        try:
            run = discover(node, seeds, options.model_copy(update={"invitation": invitation}))
        except JoinError:
            if options.run_id or options.coordinator:
                raise
        spec = None
        if run is not None and run.owner is not None:
            subscriber = stack.enter_context(closing(Subscriber(node, run)))
            subscriber.start()
            spec = subscriber.orders.spec
            logger.info("Serving run {} of coordinator {}.", run.run_id, run.owner)
        else:
            logger.info(
                "Serving whichever run is started with this node as an initial peer. To have it pass on the steps of "
                "a run with a key, start it again with that run's address as --initial_peers."
            )
        key = key_for_run(spec, Credentials(folder).run_keys(options.run_keys))
        if spec is not None and (problem := key_problem(spec, key)):
            logger.warning("This node passes no steps or data on. {}", problem)
            key = None  # otherwise this node's join line would hand out the wrong key
        node.use_key(key)
        Credentials(folder).keep_run_key(key)
        mirror = BlobStore(folder.path / "mirror")
        stack.callback(mirror.keep_only, set())
        node.serve_blobs(mirror, min(_MIRROR_CAPACITY, shutil.disk_usage(folder.path).free // 2))
        announce(node, use_ipfs=options.use_ipfs)
        stack.callback(Supervisor(node, folder).close)
        threading.Event().wait()
