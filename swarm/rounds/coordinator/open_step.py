"""The step that a coordinator is filling: which updates it takes, and how it closes."""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

import torch

from swarmpulse.schemas.chain import Spans
from swarmpulse.schemas.checks import FAILED_CHECKS, Fault
from swarmpulse.schemas.stored import TakenUpdate
from swarmpulse.schemas.task import OptimizerChoice, OptimizerWish, Task
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.chain.tensors import are_sound
from swarmpulse.swarm.rounds.checks.candidates import Candidates
from swarmpulse.swarm.rounds.checks.clipping import MAX_BATCHES, OUTSIZED_RATIO
from swarmpulse.swarm.rounds.checks.screen import Screen
from swarmpulse.swarm.rounds.checks.trust import Trust, newcomer_share
from swarmpulse.swarm.rounds.codecs.codec import Part
from swarmpulse.swarm.rounds.dealing import spans
from swarmpulse.swarm.rounds.dealing.dealer import LostShards
from swarmpulse.swarm.rounds.optimizers.step_rule import StepRule
from swarmpulse.swarm.rounds.staleness import MAX_AGE, ORDINARY_AGE, is_fresh_enough
from swarmpulse.swarm.rounds.updates import Update, unpack_update

_BUFFER_VOTERS = 9


class Arrival(NamedTuple):
    """An update's raw bytes, with the circumstances in which it arrived."""

    raw: bytes
    now: float
    banned: Container[str] = ()
    others_work: bool = False
    assigned_to_others: Spans = ()


class Verdict(NamedTuple):
    """How many samples of an update have been taken. `reason` is `accepted` if all have, or else the cause."""

    counted: int
    reason: str
    wish: OptimizerWish | None = None


class OpenStep:
    """Judges updates, adds them up, and closes step after step on `chain`.

    Make a new one after an error, or if anything else moves the chain. It replays the chain's journal, and with the
    same `rule` loses nothing. With `candidates`, only dealt sequences count, and updates are offered for spot checks.
    """

    def __init__(
        self,
        chain: Chain,
        task: Task,
        session: str,
        trust: Trust,
        candidates: Candidates | None = None,
        rule: StepRule | None = None,
    ) -> None:
        self.returned = chain.returned
        """The dealt sequences that are in this step or an earlier one."""
        self.credit: Counter[str] = Counter()
        """Each peer's samples in this step."""
        self._chain = chain
        self._target = task.target_batch_size
        self._session = session
        self._trust = trust
        self._candidates = candidates
        self._screen = Screen(trust)
        self._rule = rule or StepRule(chain.info.parameters, task.optimizer)
        self._bases = chain.recent_steps(MAX_AGE)
        self._seen: dict[str, set[tuple[str, str]]] = {}  # signers and nonces, by base
        self._votes: list[tuple[int, torch.Tensor]] = []  # samples and buffers
        self._old_samples = 0
        self._rule.begin(chain.link.step.weights)
        for taken, raw in chain.journal.after(chain.link.step):
            signer, info, update = unpack_update(raw, chain.info)
            self._seen.setdefault(info.base, set()).add((signer, info.nonce))
            if not self.is_half_closed:  # a half-closed step's change includes this update already
                self._rule.add_scaled(self._rule.decode(update.gradients), taken.scale, taken.counted)
            self._count(signer, update, taken)

    @property
    def is_full(self) -> bool:
        return self.credit.total() >= self._target

    @property
    def is_half_closed(self) -> bool:
        """Whether the step's change was computed but not written. It must then be closed before it takes an update."""
        return self._rule.change is not None

    @property
    def norm_warning(self) -> str | None:
        if (peers := self._screen.doubt) is None:
            return None
        return (
            f"The updates of {peers[1]} are over {OUTSIZED_RATIO} times as large as those of {peers[0]}, and nothing "
            "has shown yet which are right. If the loss stops falling, ban the faulty one."
        )

    def follow(self, target_batch_size: int, choice: OptimizerChoice) -> None:
        """Adopt the current batch size and optimizer settings, which the organiser may have tuned."""
        self._target = target_batch_size
        self._rule.choice = choice

    def move_to(self, chain: Chain) -> None:
        """Switch to another chain with the same weights. Work on the old chain's steps still counts."""
        self._chain = chain
        self._bases[chain.link.digest] = chain.link.step.step

    def skip(self, lost: LostShards) -> None:
        """Count the lost shards' positions as returned, once later positions have been."""
        below = ((0, self.returned[-1][1]),) if self.returned else ()
        gaps = spans.without(below, self.returned)
        self.returned = spans.union(self.returned, spans.common(gaps, lost.around(gaps)))

    def add(self, arrival: Arrival) -> Verdict:
        """Judge an update, and add it to the step. Raises `Rejected`, and then the step has not changed."""
        signer, update = self._authentic(arrival)
        head = self._chain.link.step
        base_step = self._bases[update.base]
        age = head.step - base_step
        claimed = spans.first(update.spans, len(update.witnesses) if self._candidates else update.samples)
        fresh = spans.without(claimed, spans.union(self.returned, arrival.assigned_to_others))
        parts = self._screened(signer, update, fresh, arrival)
        limits = {"accepted": update.samples, "too_many": MAX_BATCHES * self._target}
        if self._candidates:
            limits["dealt_again"] = spans.count(fresh)
        if arrival.others_work and signer not in self._trust.proven:
            limits["newcomer"] = max(0, newcomer_share(self._target) - self.credit[signer])
        reason = min(limits, key=limits.__getitem__)
        counted = limits[reason]
        refusal = self._refusal(signer, update, age, counted)
        if self._candidates:
            self._candidates.offer(signer, update, base_step, fresh, self._target, 0 if refusal else counted)
        if refusal:
            raise Rejected(refusal)

        for without_a_say in arrival.banned, self._trust.left_out, self._screen.outliers:
            self._rule.clipper.forget(without_a_say)
        taken = TakenUpdate(
            step=head.step,
            weights=head.weights,
            counted=counted,
            scale=self._rule.add(signer, parts, update.samples, counted),
            returned=spans.first(fresh, counted),
            is_old=age > ORDINARY_AGE,
        )
        self._chain.journal.add(taken, arrival.raw)
        self._count(signer, update, taken)
        return Verdict(counted, reason, update.wish)

    def close(self, signer: Identity, now: float) -> None:
        """Step the optimizer, append the step to the chain, and open the next. The step need not be full."""
        chain = self._chain
        rule = self._rule
        if rule.change is None:
            weights, rule.published = rule.published, None  # after an error here, `begin` drops the remainder
            rule.change = rule.close_step(
                chain.vector, chain.link.step.step, min(1, self.credit.total() / self._target)
            )
            rule.published = weights
        buffers = _weighted_median(self._votes) if self._votes else chain.buffers
        chain.close_step(signer, rule.change, buffers, self.credit, now, self.returned)
        rule.published, rule.change = chain.link.step.weights, None
        step = chain.link.step.step
        self._bases = {base: its_step for base, its_step in self._bases.items() if step - its_step <= MAX_AGE}
        self._bases[chain.link.digest] = step
        self._seen = {base: seen for base, seen in self._seen.items() if base in self._bases}
        self.credit = Counter()
        self._old_samples = 0
        self._votes = []
        chain.journal.clear()

    def _count(self, signer: str, update: Update, taken: TakenUpdate) -> None:
        self.credit[signer] += taken.counted
        self.returned = spans.union(self.returned, taken.returned)
        self._old_samples += taken.counted * taken.is_old
        votes = [*self._votes, (taken.counted, update.buffers)]
        self._votes = sorted(votes, key=lambda vote: -vote[0])[:_BUFFER_VOTERS]

    def _authentic(self, arrival: Arrival) -> tuple[str, Update]:
        """Unpack and authenticate an update. A refusal here may not be the signer's fault, so it costs no trust."""
        signer, info, update = unpack_update(arrival.raw, self._chain.info)
        if signer in arrival.banned:
            raise Rejected("banned")
        if info.session != self._session or (signer, info.nonce) in self._seen.get(info.base, ()):
            raise Rejected("replayed")
        if info.base not in self._bases:
            raise Rejected("other_weights")
        self._seen.setdefault(info.base, set()).add((signer, info.nonce))
        return signer, update

    def _screened(self, signer: str, update: Update, fresh: Spans, arrival: Arrival) -> list[Part]:
        now = arrival.now
        try:
            parts = self._rule.decode(update.gradients)
        except Rejected as error:
            if error.reason == "non_finite":
                self._trust.screened(signer, "non_finite", now)
            raise
        fault: Fault | None
        if not are_sound(update.buffers, self._chain.buffers):
            fault = "non_finite"
        elif self._candidates and not fresh:
            fault = "undealt"
        else:
            fault = self._screen.fault_of(
                signer, parts, update.samples, now, arrival.banned, self._chain.link.step.step
            )
        self._trust.screened(signer, fault, now, overclaims=update.samples > MAX_BATCHES * self._target)
        if fault:
            raise Rejected(fault)
        return parts

    def _refusal(self, signer: str, update: Update, age: int, counted: int) -> str | None:
        if signer in self._trust.left_out:
            return FAILED_CHECKS
        if not is_fresh_enough(age, update.samples, self._old_samples, self._target):
            return "stale"
        return None if counted else "newcomer"


def _weighted_median(votes: list[tuple[int, torch.Tensor]]) -> torch.Tensor:
    """The buffers' element-wise median by samples. Unlike a mean, it keeps counters exact and resists a minority."""
    values, order = torch.stack([buffers for _, buffers in votes]).sort(dim=0)
    below = torch.tensor([samples for samples, _ in votes])[order].cumsum(0)
    return values.gather(0, (2 * below < below[-1]).sum(0, keepdim=True))[0]
