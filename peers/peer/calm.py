"""`report` and `should_stop` for the steps in which nothing is going on, which is nearly all of them.

A training step leaves the processor's caches cold, and then every line costs a microsecond or more. So these two do the
least that is needed, and take the guard's full path once a second, or as soon as there is news.
"""

from time import monotonic
from typing import Any, SupportsFloat, SupportsInt

from swarmpulse.peers.guards.comfort import Comfort
from swarmpulse.peers.guards.guard import Guard
from swarmpulse.peers.guards.train_state import TrainState
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.follower import Follower

CALM = 1.0
_STEPS_BEFORE_CALM = 10  # ranks that connect late have done so by then
_PLAIN_COUNT = 2**59  # below the largest that a report holds


class CalmGuard(Guard):
    _comfort: Comfort
    _follower: Follower
    _calm_orders: Orders | None = None
    _calm_until, _defers, _state_is_watched = 0.0, False, False

    def report(
        self,
        *,
        step: SupportsInt,
        loss: SupportsFloat | None = None,
        samples: SupportsInt = 0,
        tokens: SupportsInt | None = None,
        scaler: Any = None,
    ) -> None:
        """Count one batch, whose mean loss is `loss`. This waits neither for the network nor for a GPU.

        With an enabled gradient `scaler`, a loss that is not finite is an overflow that the scaler skips.
        """
        if (
            self._defers
            and type(loss) is float
            and loss - loss == 0.0
            and type(step) is int
            and type(samples) is int
            and 0 <= step | samples <= _PLAIN_COUNT
            and (tokens is None or (type(tokens) is int and 0 <= tokens <= _PLAIN_COUNT))
            and (now := monotonic()) < self._calm_until
        ):
            self._tally.plain.append((step, loss, samples, tokens, now))
        else:
            super().report(step=step, loss=loss, samples=samples, tokens=tokens, scaler=scaler)
            self._defers = self._defers and self._tally.catch_up()  # a batch that waits for a GPU must not be overtaken

    def should_stop(self) -> bool:
        """Whether to leave the training loop. Every rank must ask, and all get one answer. It waits while paused."""
        if (
            monotonic() < self._calm_until
            and self._follower.orders is self._calm_orders
            and self._cause is None
            and self._tally.diverged_at is None
            and self._comfort.reason is None
        ):
            return False
        self._calm_until, follower = 0.0, self._quiet_follower()
        orders = follower.orders if follower else None  # before we look: later ones must end the calm
        stop = super().should_stop()
        if not stop and follower and self._quiet_follower() and self._no_step_can_stop_us():
            self._follower, self._calm_orders = follower, orders
            self._calm_until, self._defers = monotonic() + CALM, self._tally.catch_up() and not self._state_is_watched
        return stop

    @property
    def train_state(self) -> TrainState:
        self._state_is_watched, self._defers = True, False  # the caller may keep it, so it must stay current
        self._tally.catch_up()
        return self._tally.state

    def _no_step_can_stop_us(self) -> bool:
        alone = self._ranks.size == 1 and self._tally.state.step > _STEPS_BEFORE_CALM
        return alone and self._limit is None and self._comfort.duty_cycle == 1 and not self._checkpoint_request()

    def _quiet_follower(self) -> Follower | None:
        """Where new orders would show, if the present ones can stop us neither soon nor at some step."""
        raise NotImplementedError
