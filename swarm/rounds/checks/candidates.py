"""The updates that wait for a spot check, and the choice among them."""

import random
from itertools import islice
from typing import NamedTuple

from swarmpulse.schemas.chain import Spans
from swarmpulse.swarm.rounds.checks.trust import Trust
from swarmpulse.swarm.rounds.dealing import spans
from swarmpulse.swarm.rounds.staleness import MAX_AGE
from swarmpulse.swarm.rounds.updates import Update

_CHECKS_OF_ONE = 3
_OLDEST = 2 * MAX_AGE  # steps of age up to which work is checked. A coordinator keeps twice as many steps
_MOST_BYTES = 2**25
_MOST_PEERS = 256


class SpotCheck(NamedTuple):
    """One sequence of an update, with all that it takes to check it."""

    peer: str
    position: int
    step: int
    """The step whose weights the peer says it used."""
    signs: bytes
    gradients: bytes


class _Candidate(NamedTuple):
    samples: list[SpotCheck]
    share_of_step: float
    size: int
    base_step: int
    stands_for: int
    """The samples that its peer has been credited with since its last check."""


class Candidates:
    """A size-limited pool of updates to check, one for each peer. Draws are random, so no peer can predict them."""

    def __init__(self, trust: Trust, rng: random.Random | None = None) -> None:
        self._trust = trust
        self._rng = rng or random.SystemRandom()
        self._waiting: dict[str, _Candidate] = {}

    def offer(
        self, peer: str, update: Update, base_step: int, fresh: Spans, target_batch_size: int, counted: int
    ) -> None:
        """Reservoir-sample `update` as the peer's candidate. `fresh` are its creditable positions, each with a witness.

        The draw is weighted by `counted` samples, so a small honest update does not hide a large bad one. A candidate
        over `MAX_AGE` steps old is always replaced, since its weights will soon be gone.
        """
        waiting = self._waiting
        held = waiting.get(peer)
        stands_for = counted
        if held and held.stands_for and base_step - held.base_step <= MAX_AGE:
            stands_for += held.stands_for
            if self._rng.randrange(stands_for) >= counted:
                waiting[peer] = held._replace(stands_for=stands_for)
                return
        count = spans.count(fresh)
        samples = []
        for index in self._rng.sample(range(count), min(count, _CHECKS_OF_ONE)):
            position = next(islice(spans.positions(fresh), index, None))
            witness = update.witnesses[spans.count(spans.common(update.spans, ((0, position),)))]
            samples.append(SpotCheck(peer, position, base_step + witness.age, witness.signs, update.gradients))
        waiting[peer] = _Candidate(samples, count / target_batch_size, len(update.gradients), base_step, stands_for)
        while len(waiting) > 1 and (
            len(waiting) > _MOST_PEERS or sum(each.size for each in waiting.values()) > _MOST_BYTES
        ):
            del waiting[self._least_needed()]

    def take(self, head_step: int) -> SpotCheck | None:
        self._waiting = {
            peer: each
            for peer, each in self._waiting.items()
            if each.samples and head_step - each.samples[-1].step <= _OLDEST
        }
        if not self._waiting:
            return None
        peer = self._trust.next_to_check({peer: each.share_of_step for peer, each in self._waiting.items()})
        self._waiting[peer] = self._waiting[peer]._replace(stands_for=0)
        return self._waiting[peer].samples.pop()

    def clear(self) -> None:
        self._waiting = {}

    def _least_needed(self) -> str:
        """The peer to evict. The draw favours the less urgent, but leaves every peer a chance of being checked."""
        weights = [1 / self._trust.urgency(peer, each.share_of_step) for peer, each in self._waiting.items()]
        return self._rng.choices(list(self._waiting), weights)[0]
