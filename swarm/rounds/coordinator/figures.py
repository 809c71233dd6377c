"""Feeds a sparse run's chain into the run's status and its database."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from loguru import logger

from swarmpulse.schemas.base import MAX_SENTENCE
from swarmpulse.schemas.checks import CheckHistories
from swarmpulse.schemas.history import RollbackPoint, StepEntry
from swarmpulse.schemas.report import perplexity_of
from swarmpulse.schemas.status import HeldOut, RunStatus
from swarmpulse.swarm.metrics.credit import with_credit
from swarmpulse.swarm.metrics.work import with_work
from swarmpulse.swarm.protocol.blobs import MissingBlob
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.chain.files import links_back_to
from swarmpulse.swarm.rounds.checks.trust import Trust
from swarmpulse.swarm.rounds.coordinator.service_calls import open_round
from swarmpulse.swarm.rounds.dealing import spans
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.sync.model_keeper import KeeperContext


class Progress(NamedTuple):
    """An immutable view of the run's progress, which the keeper's thread publishes to other threads."""

    accepted: Mapping[str, int]
    refused: Counter[str]
    left_out: Mapping[str, str]
    step: int | None = None
    head: str | None = None
    final_in_term: int | None = None
    """The spec's `term` whose last step has been written as the `final` checkpoint."""
    returned: int = 0
    """How many dealt sequences are in the steps."""
    rollback: int = 0
    """The revision of the last rollback that the checkpoints reflect."""
    in_open_step: Mapping[str, int] | None = None
    """Each peer's samples in the open step, or None unless this coordinator has the open step."""
    warnings: tuple[str, ...] = ()


class RoundFigures:
    """Passes progress from the keeper's thread (`show...`) to the refresh thread, which folds it into the status."""

    def __init__(self, context: KeeperContext, trust: Trust) -> None:
        self.progress = self.folded = self._folding = Progress({}, Counter(), trust.left_out)
        self.folded_held_out: HeldOut | None = None
        self._context = context
        self._trust = trust
        self._taken: Mapping[str, int] | None = context.database.taken()

    def show(self, chain: Chain, in_open_step: Mapping[str, int] | None) -> None:
        in_open_step = None if in_open_step is None else dict(in_open_step)
        if chain.link.digest == self.progress.head:
            self.progress = self.progress._replace(in_open_step=in_open_step)
        else:
            self.progress = self.progress._replace(
                step=chain.link.step.step,
                head=chain.link.digest,
                accepted=dict(chain.credit),
                returned=spans.count(chain.returned),
                in_open_step=in_open_step,
            )
            # The refresh or `ChainWatch` reports these errors, and the next step adds the entries that were missed.
            with suppress(ConfigError, MissingBlob):
                self._add_to_step_log(chain)

    def show_trust(self) -> None:
        trust = self._trust
        if self.progress.left_out is not trust.left_out:
            self.progress = self.progress._replace(left_out=trust.left_out)
            with suppress(ConfigError):
                self._context.database.note_check_histories(CheckHistories(peers=trust.histories))

    def count_refusals(self, reasons: Counter[str]) -> None:
        if reasons["no_room"] and not self.progress.refused["update_no_room"]:
            folder = self._context.folder.path
            logger.warning("There is no room for updates in {}, so no step is taken. Check the free space.", folder)
        if reasons:
            named = Counter({f"update_{reason}": count for reason, count in reasons.items()})
            self.progress = self.progress._replace(refused=self.progress.refused + named)

    def show_warnings(self, warnings: list[str]) -> None:
        self.progress = self.progress._replace(warnings=tuple(warnings))

    def before_fold(self, status: RunStatus) -> RunStatus:
        progress = self._folding = self.progress
        if progress.head != self.folded.head:
            self._context.database.note_accepted(progress.accepted)
        rejected = Counter(status.rejected) + (progress.refused - self.folded.refused)
        step = status.model_step if progress.step is None else progress.step
        return status.model_copy(update={"model_step": step, "rejected": dict(rejected)})

    def after_fold(self, status: RunStatus, held_out: HeldOut | None) -> RunStatus:
        current_round = open_round(self._context.node)
        folded = self.folded = self._folding  # not earlier, since reading the reports may fail
        spec = self._context.spec
        figures: dict[str, object] = {
            "open_round": current_round,
            "passes": spec.passes_after(folded.returned),
            "warnings": [each[:MAX_SENTENCE] for each in folded.warnings],
        }
        if held_out or status.held_out:
            loss = held_out.loss if held_out else None
            perplexity = None if loss is None else perplexity_of(loss)
            figures |= {"held_out": held_out, "eval_loss": loss, "eval_perplexity": perplexity}
        self.folded_held_out = held_out
        status = with_credit(status, spec, folded.accepted, folded.left_out)
        return with_work(status, self._note_taken()).model_copy(update=figures)

    def note_rollback(self, status: RunStatus) -> None:
        """Record a completed rollback in the database. Call it once `status` has been stored."""
        order = self._context.spec.rollback
        database = self._context.database
        if order is None or order.revision != self.folded.rollback:
            return
        if order.revision not in (each.revision for each in database.rollbacks()):
            database.note_rollback(RollbackPoint(status.updated_at, order.to_step, order.revision))

    def _note_taken(self) -> Mapping[str, int] | None:
        """Store each peer's accepted samples as of now, so as to cover all that the latest reports call delivered."""
        progress = self.progress
        taken = None if progress.in_open_step is None else Counter(progress.accepted) + Counter(progress.in_open_step)
        if taken != self._taken:
            self._context.database.note_taken(taken)
            self._taken = taken
        return taken

    def _add_to_step_log(self, chain: Chain) -> None:
        log = self._context.step_log
        links = links_back_to(chain.store, chain.link.digest, chain.first_step)
        entries = [
            StepEntry(
                step.step, digest, chain.store.get(digest), chain.store.get_payload(step.credit) if step.credit else b""
            )
            for digest, step in takewhile(lambda link: not log.holds(link.digest), links)
        ]
        if entries:
            log.add(entries[::-1])
