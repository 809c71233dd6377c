"""A coordinator's part in sparse rounds: it leads them, or follows the coordinator that does."""

import secrets
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from loguru import logger

from swarmpulse.schemas.chain import Spans
from swarmpulse.schemas.rounds import TAKES_UPDATES, CoordinatorMode, RoundPoll
from swarmpulse.schemas.spec import Rollback
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.failover import coordinator_mode, has_room_for_last_step, leader, precedence
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher, FetchFailed
from swarmpulse.swarm.network.subscriber import coordinators
from swarmpulse.swarm.protocol.addresses import peer_id_in
from swarmpulse.swarm.protocol.blobs import MissingBlob
from swarmpulse.swarm.protocol.standings import ModelFacts
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.chain.files import StepsDamaged, blobs_in, stored_head
from swarmpulse.swarm.rounds.chain.follower import follow
from swarmpulse.swarm.rounds.chain.rollback import roll_back
from swarmpulse.swarm.rounds.chain.salvage import note_damage, salvage
from swarmpulse.swarm.rounds.coordinator.chain_watch import ChainWatch
from swarmpulse.swarm.rounds.coordinator.checker import Checker
from swarmpulse.swarm.rounds.coordinator.checkpoints import ChainCheckpoints
from swarmpulse.swarm.rounds.coordinator.evaluator import Evaluator
from swarmpulse.swarm.rounds.coordinator.figures import RoundFigures
from swarmpulse.swarm.rounds.coordinator.open_step import OpenStep
from swarmpulse.swarm.rounds.coordinator.service import AcceptedWork, Inbox, RoundFacts
from swarmpulse.swarm.rounds.coordinator.service_calls import give_verdict, next_update, post_facts
from swarmpulse.swarm.rounds.coordinator.step_maker import StepMaker
from swarmpulse.swarm.rounds.updates import max_update_size
from swarmpulse.swarm.rounds.watcher import RoundWatcher
from swarmpulse.swarm.runtime.errors import NodeDown, SwarmpulseError, gist
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.kept_models import CHAIN_FOLDER
from swarmpulse.swarm.sync.model_keeper import KeeperContext

_TICK = 0.1
_MOST_MIRRORS = 4
_CLOSING_TIME = 60.0
_TIME_FOR_LAST_UPDATES = 120.0


class SparseRounds:
    """The `ModelKeeper` of a sparse run. Its thread owns the chain, so closing a step holds up nothing else."""

    def __init__(self, context: KeeperContext) -> None:
        self._context = context
        self._deliver_only = context.deliver_only
        self._in_charge = context.owns
        self._session = secrets.token_hex(8)
        self._folder = context.folder.path / CHAIN_FOLDER
        self._checkpoints = ChainCheckpoints(context.folder.path, context.timeline, context.database.orders())
        self._evaluator = Evaluator(context)
        self._checker = Checker(context)
        self._figures = RoundFigures(context, self._checker.trust)
        self._maker = StepMaker(context, self._session, self._checker, self._checkpoints)
        self._inherits = context.resumed or not context.owns
        self._failed_rollback: Rollback | None = None
        self._chain: Chain | None = None
        self._closing_since: float | None = None
        self._ended_in_term: int | None = None
        self._pruned_at: str | None = None
        self._anyone_works = True
        self._had_done_epochs = False
        self._load()
        self._has_closed = context.database.orders().stop is not None and not self._maker.credit
        self._watch = ChainWatch(context)
        self._worker = Worker("sparse rounds", self._turn)
        self._watcher = RoundWatcher(context.node, self._others, self._poll, self._worker.nudge)
        self._fetcher = BlobFetcher(context.node, blobs_in(self._folder), lambda: self._worker.closing)
        context.node.serve_blobs(blobs_in(self._folder))
        self._worker.start()

    def before_fold(self, status: RunStatus) -> RunStatus:
        return self._figures.before_fold(status)

    def after_fold(self, status: RunStatus) -> RunStatus:
        return self._figures.after_fold(status, self._evaluator.held_out)

    def review(self, orders: Orders, ledger: Ledger, status: RunStatus, *, in_charge: bool) -> ModelFacts:
        self._in_charge = in_charge
        self._figures.note_rollback(status)
        return ModelFacts()

    def needs_peers(self, orders: Orders) -> bool:
        return True

    def is_busy(self, orders: Orders) -> bool:
        """True until the `final` checkpoint is written and evaluated, and the status shows its step."""
        assert orders.spec is not None
        if not self._in_charge and not self._watcher.states():
            return False  # the owner has gone, or does not take us for a standby
        if self._evaluator.is_busy or self._evaluator.held_out != self._figures.folded_held_out:
            return True
        return self._figures.folded.head is not None and self._figures.folded.final_in_term != orders.spec.term

    def close(self) -> None:
        self._watcher.close()
        self._evaluator.close()
        self._checker.close()
        self._watch.close()
        if self._worker.close(timeout=_CLOSING_TIME) and self._chain is not None:
            self._checkpoint_at_rest(self._chain)
        shutil.rmtree(self._spool, ignore_errors=True)

    @property
    def _spool(self) -> Path:
        return self._folder / "uploads"

    def _others(self) -> list[str]:
        contacts = coordinators(self._context.run, self._context.spec).values()
        return [contact for contact in contacts if contact != self._context.node.id]

    def _poll(self) -> RoundPoll:
        return RoundPoll(holds=self._figures.progress.head)

    def _load(self) -> None:
        context = self._context
        try:
            self._chain = Chain.load(self._folder) if stored_head(self._folder) else None
        except StepsDamaged:
            steps_taken = context.database.model_step()
            self._chain = salvage(context.folder.path, context.identity, steps_taken, has_standbys=bool(self._others()))
        if self._chain is not None:
            self._publish_progress(self._chain)

    def _publish_progress(self, chain: Chain) -> None:
        if chain.link.digest != self._figures.progress.head:
            self._evaluator.follow_rollback(chain.link.step)
        if self._in_charge and self._maker.step is None:
            self._maker.open(chain, None)
        self._figures.show(chain, self._maker.credit)

    def _turn(self) -> float:
        try:
            if self._chain is None:
                self._load()
            self._follow_best_chain()
            self._recover_from_damage()
            self._roll_back()
            return _TICK if self._chain is None else self._serve(self._chain)
        except NodeDown:
            self._inherits = True  # the DHT process has died, and with it the record of who holds which data
            return _TICK
        except FetchFailed:
            return _TICK
        except Exception:
            if self._chain is not None and self._chain.is_ahead_of_disk:
                self._chain = None
            self._maker.invalidate_step()
            raise

    def _recover_from_damage(self) -> None:
        """Recover from damaged steps. The leader starts anew from memory; others reload what is intact, and follow."""
        chain = self._chain
        if chain is None or not self._watch.lacks_steps(chain):
            return
        if not self._in_charge:
            self._chain = None
            return
        self._chain = chain.renewed(self._context.identity, time.time())
        if self._maker.step is not None:
            self._maker.step.move_to(self._chain)
        note_damage(
            self._context.folder.path,
            f"A file of the run's steps was damaged at step {chain.head.step:,}. No step was lost.",
        )

    def _follow_best_chain(self) -> None:
        best = self._watcher.furthest()
        old = self._chain
        if best is None or (old is not None and precedence(best.state.head) <= precedence(old.head)):
            return
        before = old.link.step.step if old else None
        self._maker.invalidate_step()
        self._checker.forget_updates()
        self._chain = None  # if following fails halfway, the chain is reloaded from disk
        try:
            chain = self._chain = follow(old, self._folder, self._fetcher, best.contact, best.state.head)
        except MissingBlob:  # the other coordinator has moved on and pruned the blob
            return
        self._publish_progress(chain)
        self._watcher.ask(best.contact, self._poll())  # the leader publishes the step once we say that we hold it
        if old is not None and chain is not old:
            logger.warning("Another coordinator's chain, at step {:,}, replaces ours at {:,}.", chain.head.step, before)

    def _roll_back(self) -> None:
        context = self._context
        order = context.spec.rollback
        chain = self._chain
        if chain is None or order in (None, self._failed_rollback) or not self._in_charge:
            return
        assert order is not None
        if order.revision <= chain.link.step.rollback or not self._watcher.has_tried_all:
            return
        self._checkpoint_at_rest(chain)  # the abandoned head is kept as the `undone` checkpoint
        try:
            self._chain = roll_back(chain, context.folder.path, order, context.identity, time.time())
        except (SwarmpulseError, OSError) as error:
            self._failed_rollback = order
            logger.warning("The run goes on without the rollback. {}", gist(error))
            with context.database.writing():  # or a later start would carry it out, long after
                if context.owns and context.spec.rollback == order:
                    spec = context.spec.model_copy(update={"rollback": None})
                    context.database.revise(spec, f"the rollback failed. {gist(error)}")
            return
        self._maker.forget()
        chain.journal.clear()
        logger.info("Rolled back from step {:,} to step {:,}.", chain.link.step.step, self._chain.link.step.step)

    def _serve(self, chain: Chain) -> float:
        orders = self._context.database.orders()
        mode = self._mode(chain, orders)
        if not self._in_charge and mode not in TAKES_UPDATES:
            self._maker.forget()
        step = self._maker.open(chain, self._watch.repair.lost) if mode in TAKES_UPDATES else None
        self._checker.review(chain.head, leading=mode == "leading")
        self._figures.show_trust()
        self._figures.show_warnings([*self._watch.warnings, *self._maker.warnings, *self._checker.warnings])
        self._post(chain, orders, mode)
        self._publish_progress(chain)
        if self._in_charge and not self._deliver_only:
            self._evaluator.review(chain, final=mode == "final")
        self._checkpoint_and_prune(chain, orders, mode)
        if step is not None and (step.is_half_closed or (step.is_full and mode == "leading")):
            self._maker.close_step()
            return 0
        inbox = next_update(self._context.node, _TICK if step else 0)
        self._anyone_works = inbox.anyone_works
        self._figures.count_refusals(inbox.refused)
        if inbox.update is not None and step is not None:
            self._judge(step, chain, inbox.update, inbox, closes=mode == "leading")
        elif inbox.update is not None:
            give_verdict(self._context.node, "ended" if mode == "final" else "lost", 0, self._returned_so_far(chain))
        if mode == "closing" and self._has_waited_enough(orders, inbox):
            self._maker.close_step()
            self._has_closed = True
        elif mode == "leading" and inbox.anyone_has_finished and not inbox.work_is_due and inbox.update is None:
            self._maker.close_step()
        return 0 if step else _TICK

    def _has_waited_enough(self, orders: Orders, inbox: Inbox) -> bool:
        """Whether to stop waiting for the work that peers still hold at the end of the run."""
        now = time.time()
        if self._closing_since is None:
            self._closing_since = now
        patience = min(_TIME_FOR_LAST_UPDATES, orders.time_for_final_sync(self._closing_since) / 2)
        return (inbox.update is None and not inbox.work_is_due) or now - self._closing_since >= patience

    def _mode(self, chain: Chain, orders: Orders) -> CoordinatorMode:
        states = self._watcher.states()
        other = states.get(leader(states) or "")
        behind = any(precedence(state.head) > precedence(chain.head) for state in states.values())
        ended_here = orders.spec is not None and self._ended_in_term == orders.spec.term
        ended_there = other is not None and other.mode == "final" and other.head.digest == chain.link.digest
        if orders.stop is not None and not behind and (ended_here or ended_there):
            return "final"
        if not self._in_charge or behind or not self._watcher.has_tried_all or (self._deliver_only and other):
            return "standing_by"
        can_step = self._anyone_works and not self._deliver_only
        is_done = self._maker.has_done_epochs(chain)
        mode = coordinator_mode(orders, chain.head.step, time.time(), can_step=can_step, has_done_epochs=is_done)
        if is_done and not self._had_done_epochs:
            self._publish_progress(chain)
            self._context.refresh_now()
        self._had_done_epochs = is_done
        if mode != "final":
            self._closing_since = None
            self._has_closed = False
        elif not (self._has_closed or is_done) and has_room_for_last_step(orders, chain.head.step):
            return "closing"
        return "standing_by" if self._deliver_only and mode != "final" else mode

    def _post(self, chain: Chain, orders: Orders, mode: CoordinatorMode) -> None:
        assert orders.spec is not None
        seeds = map(peer_id_in, self._context.folder.memory.initial_peers)
        facts = RoundFacts(
            session=self._session,
            head=chain.head,
            attempt=self._maker.attempt,
            mode=mode,
            target=orders.spec.task.target_batch_size,
            max_update_size=max_update_size(chain.info),
            banned=frozenset(orders.spec.banned),
            mirrors=list(dict.fromkeys(seeds))[:_MOST_MIRRORS],
            spool=self._spool,
            proven=self._checker.trust.proven,
            left_out=self._checker.trust.left_out,
            lost=self._watch.repair.lost,
            inherits=self._inherits,
        )
        accepted = AcceptedWork(self._returned_so_far(chain), dict(chain.credit), dict(self._maker.credit or {}))
        post_facts(self._context.node, facts, accepted)

    def _returned_so_far(self, chain: Chain) -> Spans:
        return (self._maker.step or chain).returned

    def _checkpoint_at_rest(self, chain: Chain) -> None:
        self._checkpoints.review(chain, self._maker.rule, self._context.database.orders(), at_rest=True, final=False)

    def _checkpoint_and_prune(self, chain: Chain, orders: Orders, mode: CoordinatorMode) -> None:
        assert orders.spec is not None
        at_rest = mode == "paused" or (mode == "leading" and not self._anyone_works)
        self._checkpoints.review(chain, self._maker.rule, orders, at_rest=at_rest, final=mode == "final")
        self._ended_in_term = orders.spec.term if mode == "final" else None
        self._has_closed |= mode == "final"
        final_in_term = self._ended_in_term if self._checkpoints.final == chain.link.digest else None
        progress = self._figures.progress
        if (final_in_term, self._checkpoints.rollback) != (progress.final_in_term, progress.rollback):
            self._figures.progress = progress._replace(final_in_term=final_in_term, rollback=self._checkpoints.rollback)
            self._context.refresh_now()
        if chain.head.snapshot != self._pruned_at:
            self._pruned_at = chain.head.snapshot
            with suppress(MissingBlob):  # while a blob is missing, we cannot tell which others are still needed
                chain.prune()

    def _judge(self, step: OpenStep, chain: Chain, update: Path, inbox: Inbox, *, closes: bool) -> None:
        verdict = self._maker.judge(step, chain, update, inbox)
        if not verdict.counted:
            self._figures.count_refusals(Counter([verdict.reason]))
        self._publish_progress(chain)  # count the update before its peer can report it as delivered
        give_verdict(self._context.node, verdict.reason, verdict.counted, step.returned)
        if closes and step.is_full:
            self._maker.close_step()
