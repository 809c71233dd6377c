"""A run's other coordinators.

All of them read the peers' reports themselves. They also copy each other's ledgers, for the peers who left while one
was away. Ledgers and decisions both merge in any order, so there is no election: a standby only holds back its own
decisions while the owner answers.
"""

import math
import queue
import secrets
import time
from contextlib import ExitStack
from functools import partial

from loguru import logger

from swarmpulse.peers.coordinator.founding import Seat
from swarmpulse.schemas.ledger import PAGE_SIZE, Bookmark, Launch
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.follower import Follower, coordinators
from swarmpulse.swarm.records import encode
from swarmpulse.swarm.worker import Worker

_MISSED_TURNS = 3
_DELIVERY_TIME = 1.0
_MAX_BACKLOG = 400  # pages that wait for our turn


class Colleagues:
    def __init__(self, seat: Seat) -> None:
        self._seat, self._books = seat, secrets.token_hex(8)
        self._follower: Follower | None = None
        self._copiers: dict[str, Worker] = {}
        self._bookmarks: dict[str, Bookmark] = {}
        self._heard_at: dict[str, float] = {}
        self._pages: queue.Queue[list[Launch]] = queue.Queue(_MAX_BACKLOG)
        self._stack, self._answer = ExitStack(), b""
        self._fit_until = 0.0
        self._role: str | None = None

    def meet(self, spec: RunSpec) -> None:
        """Keep in touch with whomever the spec names. A lone owner starts nothing."""
        seat = self._seat
        if self._follower is None and (spec.standbys or not seat.owns):
            self._follower = Follower(seat.node, seat.run, self._adopt_orders)
            self._stack.callback(self._follower.close)
            self._follower.start()
            self._adopt_orders()
            self._start(Worker("ledger desk", self._answer_next))
        for signer in self._others(spec).keys() - self._copiers.keys():
            self._heard_at[signer] = time.monotonic()
            self._copiers[signer] = self._start(Worker("ledger copy", partial(self._copy_from, signer)))

    def launches(self) -> list[Launch]:
        """What the others have sent since the last call."""
        return [launch for _ in range(self._pages.qsize()) for launch in self._pages.get_nowait()]

    def note_turn(self, spec: RunSpec) -> None:
        """We have just done our job. If we stop saying so, as with a full disk, a standby takes over."""
        self._fit_until = time.monotonic() + self._patience(spec) + spec.report_period

    def may_decide(self, spec: RunSpec) -> bool:
        seat = self._seat
        if seat.owns:
            return True
        if seat.identity.id not in spec.standbys:
            self._heard_at[seat.run.owner or ""] = time.monotonic()  # it does not answer us yet, and that is no failure
            role = f"Peers do not obey this standby yet. Have the owner run: swarmpulse standby {seat.identity.id}"
        elif self._answers(seat.run.owner, spec):
            role = "Standing by. The owner is up and takes the decisions."
        else:
            role = "The owner does not answer, so this standby now takes the decisions."
        if role != self._role:
            self._role = role
            logger.log("INFO" if role.startswith("Standing by") else "WARNING", role)
        return seat.identity.id in spec.standbys and not self._answers(seat.run.owner, spec)

    def are_split(self, spec: RunSpec) -> bool:
        return not all(self._answers(signer, spec) for signer in self._others(spec))

    def close(self) -> None:
        self._stack.close()

    def _others(self, spec: RunSpec | None) -> dict[str, str]:
        found = coordinators(self._seat.run, spec)
        return {signer: contact for signer, contact in found.items() if signer != self._seat.identity.id}

    def _patience(self, spec: RunSpec) -> float:
        return _MISSED_TURNS * spec.refresh_period + _DELIVERY_TIME

    def _answers(self, signer: str | None, spec: RunSpec) -> bool:
        return time.monotonic() - self._heard_at.get(signer or "", math.inf) <= self._patience(spec)

    def _start(self, worker: Worker) -> Worker:
        worker.start()
        self._stack.callback(worker.close)
        return worker

    def _adopt_orders(self) -> None:
        assert self._follower is not None
        orders, database = self._follower.orders, self._seat.database
        if orders.spec is not None and orders.spec.instance == getattr(database.orders().spec, "instance", None):
            with database.writing():
                database.add_spec(orders.spec)
                database.add_decisions(orders.standing.values())

    def _copy_from(self, signer: str) -> float:
        seat = self._seat
        spec = seat.database.orders().spec
        assert spec is not None
        contact = self._others(spec).get(signer)
        if contact is None or self._pages.full():
            return spec.refresh_period
        if (page := seat.node.ask_ledger(contact, self._bookmarks.get(signer, Bookmark()))) is None:
            return spec.refresh_period
        if page.deciding:
            self._heard_at[signer] = time.monotonic()
        if page.decisions:
            seat.database.add_decisions(each for each in page.decisions if each.instance == spec.instance)
        self._pages.put(page.launches)
        self._bookmarks[signer] = page.bookmark
        return 0 if PAGE_SIZE in (len(page.launches), len(page.decisions)) else spec.refresh_period

    def _answer_next(self) -> float:
        answer, self._answer = self._answer, b""
        if (question := self._seat.node.next_question(answer)) is not None:
            mark = Bookmark.model_validate_json(question)
            page = self._seat.database.page_after(mark if mark.books == self._books else Bookmark(books=self._books))
            self._answer = encode(page.model_copy(update={"deciding": time.monotonic() < self._fit_until}))
        return 0
