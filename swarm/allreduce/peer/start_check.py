"""Keeps a peer of an all-reduce run from training below the run's step unnoticed."""

import time
from contextlib import suppress

from loguru import logger

from swarmpulse.schemas.report import Rewind
from swarmpulse.schemas.status import Standing
from swarmpulse.swarm.allreduce.peer.optimizer import SwarmOptimizer
from swarmpulse.swarm.allreduce.reconciliation import starting_point
from swarmpulse.swarm.control.orders import Halt
from swarmpulse.swarm.runtime.errors import NodeDown
from swarmpulse.swarm.sync.weight_sync import SyncContext

_RETRY_PAUSE = 1.0
_TRIES_BEFORE_WARNING = 2


class StartCheck:
    """Decides whether a peer may start. One that is behind is judged at its first batch, after any checkpoint loads."""

    def __init__(self, context: SyncContext) -> None:
        self.passed = False
        self.rewind: Rewind | None = None
        self.refusal: Halt | None = None
        self._context = context
        self._tries = 0

    def pass_if_up_to_date(self, step: int) -> None:
        """Pass at once if `step` is not behind the run's, as is true of most peers before their first batch."""
        standing = self._ask()
        self.passed = standing is None or step >= (standing.model_step or 0)

    def run(self, optimizer: SwarmOptimizer) -> None:
        """Set `passed` or `refusal`, or else try a download, after which the caller must run the check again."""
        standing = self._ask()
        if standing is None or standing.model_step is None:
            self.passed = True
            return
        own_step = optimizer.local_epoch
        run_step = standing.model_step
        self._tries += 1
        match starting_point(own_step, standing, start_over=self._context.start_over):
            case "train":
                self.passed = True
            case "download":
                if self._tries == _TRIES_BEFORE_WARNING:
                    logger.warning("The run is at step {:,}. This peer trains once it can get those weights.", run_step)
                time.sleep(_RETRY_PAUSE if self._tries > 1 else 0)
                optimizer.load_state_from_peers()
            case "rewind":
                logger.warning(
                    "The run had reached step {:,}, but nobody can send those weights. Training from step {:,}.",
                    run_step,
                    own_step,
                )
                self.rewind = Rewind(run_step=run_step, from_step=own_step)
                self.passed = True
            case "refuse":
                self.rewind = Rewind(run_step=run_step)
                remedy = (
                    "Only clients train, and nobody can dial them. Join again when one has an open port or a relay"
                    if standing.other_trainers
                    else "Join again when a peer that has them is back"
                )
                reason = (
                    f"the run is at step {run_step:,}, but nobody can send its weights. {remedy}, "
                    "or add --start_over to train from step 0"
                )
                self.refusal = Halt("disconnected", reason, lacks_weights=True)

    def _ask(self) -> Standing | None:
        """The coordinator's answer, or else its last summary, as if it held the weights: it may return with a copy."""
        member = self._context.member
        with suppress(NodeDown):
            if (standing := member.ask_standing()) is not None:
                return standing
            if summary := max(member.subscriber.summaries(), key=lambda each: each.status.updated_at, default=None):
                facts = summary.status.model_dump(include={"model_step", "active_peers"})
                waits = not self._context.start_over
                return Standing(peer_id=member.identity.id, sent_at=0.0, contributors=0, holders=int(waits), **facts)
        return None
