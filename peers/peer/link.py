"""One rank's connection to the swarm: rank 0 has the participant, and tells the others what they need."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from swarmpulse.peers.loop.controller import LoopController
from swarmpulse.peers.loop.link import Instructions, LoopState, SwarmLink
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.peers.peer.participant import Participant
from swarmpulse.peers.peer.reporter import Reporter
from swarmpulse.peers.peer.shared_model import SharedModel
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.control.orders import Halt
from swarmpulse.swarm.runtime.errors import JoinError, SwarmpulseError, gist
from swarmpulse.swarm.runtime.files import explaining_a_full_disk


@dataclass(frozen=True)
class Joined:
    """What every rank learns from the join. On ranks that Lightning launches, it is empty until training starts."""

    id: str = ""
    run_id: str = ""
    state_dir: Path = Path()
    addresses: tuple[str, ...] = ()
    join_line: str | None = None
    spec: RunSpec | None = None
    already_ended: str | None = None


class PeerLink(SwarmLink):
    """The link of a peer's controller. Creating it joins the run, and raises on every rank if that fails."""

    def __init__(
        self, options: PeerOptions, controller: LoopController, on_join: Callable[[Joined], None], *, volunteer: bool
    ) -> None:
        self.participant: Participant | None = None
        self.model: SharedModel | None = None
        self.reporter = Reporter(controller.tally, options.name)
        self._controller = controller
        self._on_join = on_join
        self._network = controller.resources.enter_context(ExitStack())
        ranks = controller.ranks
        joined = ranks.share(self._join(options, volunteer) if ranks.rank == 0 else Joined())
        if isinstance(joined, SwarmpulseError):
            raise joined
        self._take(joined)

    def instructions(self) -> Instructions:
        participant = self.participant
        return participant.instructions() if participant else Instructions()

    def update(self, loop: LoopState) -> None:
        if self.participant is not None:
            self.participant.update(loop)

    def meet_ranks(self) -> None:
        """Leave only rank 0 a peer. Under srun, each task has joined by itself, not knowing that it is a rank."""
        ranks = self._controller.ranks
        if ranks.rank != 0:
            self.leave(None, lambda: True)
            self._network.close()
            self.participant = None
        shared = ranks.share(self.joined)
        if ranks.rank != 0:
            self._take(shared)

    def wind_up(self, cut_short: Callable[[], bool]) -> None:
        if self.participant is not None:
            self.participant.wind_up(cut_short)
        if self.model is not None:
            self.model.driver.after_step()

    def run_out(self, cut_short: Callable[[], bool]) -> Halt | None:
        step = self.model.optimizer.local_epoch if self.model else None
        self.wind_up(cut_short)
        return self.participant.failure_of_work(was_untrained=step == 0) if self.participant else None

    def finish(self, halt: Halt) -> None:
        if self.participant is not None:
            self.participant.finish(halt)
        if halt.shared and self.model is not None and self.model.broadcast is not None:
            self.model.broadcast.sync(self.model.optimizer.local_epoch, buffers_too=True)

    def leave(self, halt: Halt | None, cut_short: Callable[[], bool]) -> None:
        if self.participant is not None:
            self.participant.leave(halt, cut_short)

    def _join(self, options: PeerOptions, volunteer: bool) -> Joined | SwarmpulseError:
        """Join the run on rank 0. A failure is returned, so that it can be raised on every rank."""
        try:
            with explaining_a_full_disk():
                participant = Participant(options, self._controller, self.reporter, self._network, volunteer)
            self.participant = participant
            member = participant.member
            return Joined(
                id=member.identity.id,
                run_id=member.run.run_id,
                state_dir=member.folder.path,
                addresses=tuple(member.node.join_addresses()),
                join_line=participant.join_line,
                spec=member.orders.spec,
                already_ended=participant.already_ended,
            )
        except SwarmpulseError as error:
            return error
        except Exception as error:
            if self._controller.ranks.size == 1:
                raise
            return JoinError(f"Rank 0 could not join: {type(error).__name__}: {gist(error)}")

    def _take(self, joined: Joined) -> None:
        self.joined = joined
        self._on_join(joined)
        self._controller.tally.state.max_steps = joined.spec.max_steps if joined.spec else None
        ended = None
        if joined.already_ended is not None:
            ended = Halt("already_ended", f"the run had already ended: {joined.already_ended}")
            logger.bind(lasting=True).info("There is nothing to do, because {}.", ended.reason)
        self._controller.begin(ended)
