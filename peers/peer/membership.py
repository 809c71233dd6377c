"""A peer's place in the swarm: its folder, identity and node, and the run that it follows."""

from collections.abc import Callable
from contextlib import ExitStack

from loguru import logger

from swarmpulse.peers.peer.arrival import arrive, find_run
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.schemas.admission import Pass
from swarmpulse.swarm.admission import REFUSALS
from swarmpulse.swarm.clock import SwarmClock
from swarmpulse.swarm.closing import quietly_closing
from swarmpulse.swarm.discovery import flags_for
from swarmpulse.swarm.entry import announce, attach_node, enter, print_join_line
from swarmpulse.swarm.errors import JoinError
from swarmpulse.swarm.folder import StateFolder
from swarmpulse.swarm.follower import Follower
from swarmpulse.swarm.upkeep import Upkeep


class Membership:
    """Everything that it opens goes on `stack`. With `need_spec`, a run without a coordinator cannot be joined."""

    def __init__(self, options: PeerOptions, stack: ExitStack, on_change: Callable[[], None], need_spec: bool) -> None:
        self._options = options
        self.folder = StateFolder.claim(options.state_dir, "peer")
        stack.callback(self.folder.close)
        self.identity = self.folder.identity(options.identity_path)
        self.clock = SwarmClock()
        self.admission: Pass | None = None
        if options.dht is None:
            invitation = self.folder.invitation(options.invitation, options.initial_peers)
            options = options.model_copy(update={"invitation": invitation})
            self.admission = invitation.pass_for(self.identity.id) if invitation else None
            node, self.run, self.seeds = arrive(options, self.folder, self.identity, need_spec)
            self.node = stack.enter_context(quietly_closing(node, "the DHT node"))
            enter(node, self.seeds, options.join_timeout)
            node.add_seeds(options.initial_peers)  # those that are down may come back
        else:
            self.node = node = stack.enter_context(quietly_closing(attach_node(options.dht), "the DHT node"))
            seeds = options.initial_peers or [str(address) for address in node.dht.initial_peers or ()]
            self.seeds = enter(node, seeds, options.join_timeout) if seeds else []
            self.run = find_run(node, self.seeds, options, self.folder, need_spec)
        stack.callback(Upkeep(node, self.folder, on_change).close)
        self.follower = Follower(self.node, self.run, on_change, volunteer=True)
        stack.callback(self.follower.close)
        self.follower.start()
        if need_spec and not self.follower.wait_for(lambda orders: orders.spec, options.join_timeout):
            raise JoinError(
                f"Coordinator {self.run.owner} has published no run {self.run.run_id}. "
                "Check --run_id and --coordinator, and that the coordinator is up."
            )
        self._tell_whom_we_obey()

    def _tell_whom_we_obey(self) -> None:
        run_id, owner = self.run.run_id, self.run.owner
        if owner is None:
            logger.warning(
                "Joined run {} as {}, but found no coordinator. We will report and obey nobody: "
                "name one with --coordinator ID to be stopped by it.",
                run_id,
                self.identity.id,
            )
            return
        logger.info("Joined run {} as {}. Its coordinator is {}.", run_id, self.identity.id, owner)
        if self.follower.orders.spec is None:
            logger.warning("That coordinator has not published this run yet. We will obey it once it does.")
        else:
            self.folder.remember(owners={**self.folder.memory.owners, run_id: owner})

    def shut_out(self) -> str | None:
        """Why our invitation no longer holds, if that is so."""
        spec = self.follower.orders.spec
        if self.admission is None or spec is None:
            return None
        grant = self.admission.grant
        if grant.expires_at is not None and self.clock.now() >= grant.expires_at:
            return REFUSALS["expired"]
        return REFUSALS["revoked"] if grant.id in spec.revoked else None

    def ended_reason(self) -> str | None:
        state, reason = self.follower.orders.run_state(self.clock.now())
        return reason if state in ("stopped", "timed_out") else None

    def announce(self) -> str:
        """Nobody can dial a client, so its line leads to its own initial peers."""
        if self.node.client_mode:
            return print_join_line(self.seeds, *flags_for(self.run), *(["--use_ipfs"] * self._options.use_ipfs))
        return announce(self.node, use_ipfs=self._options.use_ipfs)
