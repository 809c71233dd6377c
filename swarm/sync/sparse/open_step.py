"""The step that a coordinator is filling: which updates it takes, and how it closes."""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

import torch
from loguru import logger

from swarmpulse.schemas.chain import Spans
from swarmpulse.schemas.checks import FAILED_CHECKS, Fault
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.core import spans
from swarmpulse.swarm.core.clipping import MAX_BATCHES, OUTSIZED_RATIO
from swarmpulse.swarm.core.staleness import MAX_AGE, ORDINARY_AGE, is_fresh_enough
from swarmpulse.swarm.core.trust import Trust, newcomer_share
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.sync.sparse.candidates import Candidates
from swarmpulse.swarm.sync.sparse.chain import Chain
from swarmpulse.swarm.sync.sparse.codec import Entries
from swarmpulse.swarm.sync.sparse.screen import Screen
from swarmpulse.swarm.sync.sparse.step_rule import StepRule
from swarmpulse.swarm.sync.sparse.tensors import are_sound
from swarmpulse.swarm.sync.sparse.updates import Update, unpack_update

_BUFFER_VOTERS = 9


class Arrival(NamedTuple):
    """An update, and what was so when it came."""

    raw: bytes
    now: float
    banned: Container[str] = ()
    others_work: bool = False
    others_hands: Spans = ()


class OpenStep:
    """It follows `chain` through the steps that it closes itself. Make a new one if the chain moves otherwise.

    With `candidates`, only work on dealt sequences counts, and updates are left there to be checked.
    """

    def __init__(
        self, chain: Chain, task: Task, session: str, trust: Trust, candidates: Candidates | None = None
    ) -> None:
        self.returned = chain.returned
        """The dealt sequences that are in this step or an earlier one."""
        self._chain = chain
        self._target = task.target_batch_size
        self._session = session
        self._trust = trust
        self._candidates = candidates
        self._screen = Screen(trust)
        self._rule = StepRule(chain.vector, task.optimizer)
        self._bases = chain.recent_steps(MAX_AGE)
        self._seen: dict[str, set[tuple[str, str]]] = {}  # signers and nonces, by base
        self._votes: list[tuple[int, torch.Tensor]] = []  # samples and buffers
        self._has_told_of_deadlock = False
        self._begin()

    @property
    def is_full(self) -> bool:
        return self._credit.total() >= self._target

    def follow(self, task: Task) -> None:
        """The organiser may have tuned it."""
        self._target = task.target_batch_size
        self._rule.follow(task.optimizer)

    def add(self, arrival: Arrival) -> int:
        """Returns how many samples it counts as. Raises `Rejected`, and then the step has not changed."""
        signer, update = self._authentic(arrival)
        base_step = self._bases[update.base]
        age = self._chain.link.step.step - base_step
        claimed = spans.first(update.spans, len(update.witnesses) if self._candidates else update.samples)
        fresh = spans.without(claimed, spans.union(self.returned, arrival.others_hands))
        blocks = self._screened(signer, update, fresh, arrival)
        counted = min(update.samples, self._room_for(signer, arrival.others_work))
        counted = min(counted, spans.count(fresh)) if self._candidates else counted
        refusal = self._refusal(signer, update, age, counted)
        if self._candidates:
            self._candidates.offer(signer, update, base_step, fresh, self._target, 0 if refusal else counted)
        if refusal:
            raise Rejected(refusal)

        self._rule.clipper.forget(arrival.banned)
        self._rule.clipper.forget(self._trust.left_out)
        self._rule.add(signer, blocks, update.samples, counted)
        self._tell_of_deadlock()
        self._credit[signer] += counted
        self.returned = spans.union(self.returned, spans.first(fresh, counted))
        self._old_samples += counted if age > ORDINARY_AGE else 0
        self._votes = sorted([*self._votes, (counted, update.buffers)], key=lambda vote: -vote[0])[:_BUFFER_VOTERS]
        return counted

    def close(self, signer: Identity, now: float) -> None:
        chain = self._chain
        change = self._rule.close_step(chain.vector, chain.link.step.step)
        chain.close_step(signer, change, _weighted_median(self._votes), self._credit, now, self.returned)
        step = chain.link.step.step
        self._bases = {base: its_step for base, its_step in self._bases.items() if step - its_step <= MAX_AGE}
        self._bases[chain.link.digest] = step
        self._seen = {base: seen for base, seen in self._seen.items() if base in self._bases}
        self._begin()

    def _begin(self) -> None:
        self._credit: Counter[str] = Counter()
        self._old_samples = 0
        self._votes = []
        self._buffers = self._chain.weights().buffers

    def _authentic(self, arrival: Arrival) -> tuple[str, Update]:
        """What is refused here may not be the signer's doing, so it is not held against them."""
        signer, info, update = unpack_update(arrival.raw, self._chain.info)
        if signer in arrival.banned:
            raise Rejected("banned")
        if info.session != self._session or (signer, info.nonce) in self._seen.get(info.base, ()):
            raise Rejected("replayed")
        if info.base not in self._bases:
            raise Rejected("other_weights")
        self._seen.setdefault(info.base, set()).add((signer, info.nonce))
        return signer, update

    def _screened(self, signer: str, update: Update, fresh: Spans, arrival: Arrival) -> list[Entries]:
        now = arrival.now
        try:
            blocks = self._rule.decode(update.gradients)
        except Rejected as error:
            if error.reason == "non_finite":
                self._trust.screened(signer, "non_finite", now)
            raise
        fault: Fault | None
        if not are_sound(update.buffers, self._buffers):
            fault = "non_finite"
        elif self._candidates and not fresh:
            fault = "undealt"
        else:
            fault = self._screen.fault_of(signer, blocks, update.samples, now, arrival.banned)
        self._trust.screened(signer, fault, now, overclaims=update.samples > MAX_BATCHES * self._target)
        if fault:
            raise Rejected(fault)
        return blocks

    def _refusal(self, signer: str, update: Update, age: int, counted: int) -> str | None:
        if signer in self._trust.left_out:
            return FAILED_CHECKS
        if not is_fresh_enough(age, update.samples, self._old_samples, self._target):
            return "stale"
        return None if counted else "newcomer"

    def _tell_of_deadlock(self) -> None:
        if not self._has_told_of_deadlock and (peers := self._rule.clipper.deadlock(self._rule.steps_taken)):
            self._has_told_of_deadlock = True
            logger.warning(
                "The updates of {} are over {} times as large as those of {}, and no third peer has yet shown which "
                "are right. If the loss stops falling, ban the faulty one.",
                peers[1],
                OUTSIZED_RATIO,
                peers[0],
            )

    def _room_for(self, signer: str, others_work: bool) -> int:
        if others_work and signer not in self._trust.proven:
            return max(0, newcomer_share(self._target) - self._credit[signer])
        return MAX_BATCHES * self._target


def _weighted_median(votes: list[tuple[int, torch.Tensor]]) -> torch.Tensor:
    """Of each value. Unlike a mean, it keeps constants and counters exact, and a minority cannot move it far."""
    values, order = torch.stack([buffers for _, buffers in votes]).sort(dim=0)
    below = torch.tensor([samples for samples, _ in votes])[order].cumsum(0)
    return values.gather(0, (2 * below < below[-1]).sum(0, keepdim=True))[0]
