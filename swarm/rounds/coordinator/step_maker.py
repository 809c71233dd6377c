"""The leading coordinator's work on the open step: taking updates into it, and closing it."""

import time
from collections.abc import Mapping
from pathlib import Path

from loguru import logger

from swarmpulse.schemas.task import SETTINGS, Setting
from swarmpulse.swarm.control.schedule import optimizer_after
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.coordinator.checker import Checker
from swarmpulse.swarm.rounds.coordinator.checkpoints import ChainCheckpoints
from swarmpulse.swarm.rounds.coordinator.open_step import Arrival, OpenStep, Verdict
from swarmpulse.swarm.rounds.coordinator.service import Inbox
from swarmpulse.swarm.rounds.dealing import spans
from swarmpulse.swarm.rounds.dealing.dealer import LostShards
from swarmpulse.swarm.rounds.optimizers.step_rule import StepRule
from swarmpulse.swarm.sync.model_keeper import KeeperContext


class StepMaker:
    """Owns the `OpenStep`, and rebuilds it from the journal when in doubt. The optimizer's state survives that."""

    def __init__(self, context: KeeperContext, session: str, checker: Checker, checkpoints: ChainCheckpoints) -> None:
        self.step: OpenStep | None = None
        self.rule: StepRule | None = None
        self.attempt = 0
        self._context = context
        self._session = session
        self._checker = checker
        self._checkpoints = checkpoints
        self._norm_warning: str | None = None
        self._trained = 0, 0  # steps, and the dealt sequences in them
        self._fallbacks: dict[Setting, float] = {}  # frameworks' defaults, for what no script has chosen by step 1

    @property
    def credit(self) -> Mapping[str, int] | None:
        return self.step.credit if self.step else None

    @property
    def warnings(self) -> list[str]:
        return [self._norm_warning] if self._norm_warning else []

    def open(self, chain: Chain, lost: LostShards | None) -> OpenStep:
        """The open step, rebuilt if need be, with the spec's current settings. Call it at every turn of the keeper."""
        spec = self._context.spec
        checker = self._checker
        if self.step is None:
            self.rule = self.rule or self._checkpoints.restore_rule(chain, spec.optimizer)
            self.step = OpenStep(chain, spec.task, self._session, checker.trust, checker.candidates, self.rule)
            self.attempt += 1
        self._trained = chain.link.step.step, spans.count(chain.returned)
        self._follow(self.step)
        if lost is not None:
            self.step.skip(lost)
        return self.step

    def invalidate_step(self) -> None:
        """Have the open step rebuilt: after an error, or when something else has moved the chain."""
        self.step = None

    def forget(self) -> None:
        """Drop the open step and the optimizer's state: after a rollback, or when another coordinator leads."""
        self.step = self.rule = self._norm_warning = None
        self._checker.forget_updates()

    def judge(self, step: OpenStep, chain: Chain, update: Path, inbox: Inbox) -> Verdict:
        banned = self._context.spec.banned
        try:
            verdict = step.add(
                Arrival(update.read_bytes(), time.time(), banned, inbox.others_work, inbox.assigned_to_others)
            )
        except Rejected as error:
            verdict = Verdict(0, error.reason)
        if step.norm_warning not in (None, self._norm_warning):
            logger.warning("{}", step.norm_warning)
        self._norm_warning = step.norm_warning
        if verdict.wish is not None and chain.link.step.step == 0 and self._context.owns:
            wish = verdict.wish
            values = {name: value for name in SETTINGS if (value := getattr(wish, name)) is not None}
            self._fallbacks = {name: values[name] for name in values if name in wish.defaults} | self._fallbacks
            self._adopt({name: values[name] for name in values if name not in wish.defaults})
        return verdict

    def close_step(self) -> None:
        """Close the open step, if it has any samples."""
        if self.step is not None and (self.step.credit or self.step.is_half_closed):
            self._adopt(self._fallbacks)
            self._fallbacks = {}
            self._follow(self.step)
            self.step.close(self._context.identity, time.time())

    def has_done_epochs(self, chain: Chain) -> bool:
        spec = self._context.spec
        return spec.has_done_epochs(spec.passes_after(spans.count(chain.returned)))

    def _follow(self, step: OpenStep) -> None:
        spec = self._context.spec
        step.follow(spec.task.target_batch_size, optimizer_after(spec, *self._trained))

    def _adopt(self, values: Mapping[Setting, float]) -> None:
        """Write a script's optimizer settings into the spec, for those that nobody has decided yet."""
        if not values:
            return
        database = self._context.database
        with database.writing():
            spec = database.spec()
            if adopted := {
                name: values[name] for name, each in spec.left_open.items() if each is None and name in values
            }:
                change = " and ".join(f"{name} {value:g}" for name, value in adopted.items())
                spec = spec.model_copy(update={"left_open": spec.left_open | adopted})
                database.revise(spec, f"took {change} from a peer's script")
                logger.info("The task sets none, so the run takes {} from a peer's script.", change)
