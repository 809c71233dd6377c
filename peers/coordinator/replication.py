"""Replication between a run's owner and its standbys.

All of them read the peers' reports themselves. They also copy each other's ledgers, for the peers who left while one
was away. Ledgers and decisions both merge in any order, so there is no election: a standby only holds back its own
decisions while the owner answers.
"""

import math
import queue
import secrets
import time
from contextlib import ExitStack, suppress
from functools import partial

from loguru import logger

from swarmpulse.peers.coordinator.startup.context import RunContext
from swarmpulse.schemas.calls import LEDGER
from swarmpulse.schemas.ledger import PAGE_SIZE, Bookmark, Launch
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.control.failover import Role, role_of, takeover_time
from swarmpulse.swarm.network.subscriber import Subscriber, coordinators, order_keys
from swarmpulse.swarm.protocol.records import Rejected, encode, verify
from swarmpulse.swarm.protocol.specs import open_spec
from swarmpulse.swarm.runtime.worker import Worker

_NEWS: dict[Role, str] = {
    "unauthorised": "Peers do not obey this standby yet. Have the owner run: swarmpulse standby {}",
    "standing_by": "Standing by. The owner is up and takes the decisions.",
    "taken_over": "The owner does not answer, so this standby now takes the decisions.",
}
_MAX_BACKLOG = 400  # pages that wait for our turn


class Replication:
    """Copies the other coordinators' ledgers and orders in the background, and says whether we are in charge."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._epoch = secrets.token_hex(8)
        self._subscriber: Subscriber | None = None
        self._copiers: dict[str, Worker] = {}
        self._bookmarks: dict[str, Bookmark] = {}
        self._heard_at: dict[str, float] = {}
        self._pages: queue.Queue[list[Launch]] = queue.Queue(_MAX_BACKLOG)
        self._stack = ExitStack()
        self._healthy_until = 0.0
        self._role: Role = "owner"

    def start_copying(self, spec: RunSpec) -> None:
        """Start copying from each other coordinator that the spec names. A lone owner starts nothing."""
        if self._subscriber is None and (spec.standbys or not self._context.owns):
            self._subscribe()
        for signer in self._others(spec).keys() - self._copiers.keys():
            self._heard_at[signer] = time.monotonic()
            self._copiers[signer] = self._start(Worker("ledger copy", partial(self._copy_from, signer)))

    def launches(self) -> list[Launch]:
        """The ledger entries that other coordinators have sent since the last call."""
        return [launch for _ in range(self._pages.qsize()) for launch in self._pages.get_nowait()]

    def note_turn(self, spec: RunSpec) -> None:
        """Mark a completed refresh. If these stop, as with a full disk, a standby takes over."""
        self._healthy_until = time.monotonic() + takeover_time(spec) + spec.report_period

    def may_decide(self, spec: RunSpec) -> bool:
        own_id = self._context.identity.id
        owner = self._context.run.owner or ""
        role = role_of(own_id, owner, spec, self._silence(owner))
        if role == "unauthorised":
            self._heard_at[owner] = time.monotonic()  # the owner ignores us until then, which is no outage
        if role != self._role:
            self._role = role
            logger.log("INFO" if role == "standing_by" else "WARNING", _NEWS[role], own_id)
        return role in ("owner", "taken_over")

    def are_split(self, spec: RunSpec) -> bool:
        return any(self._silence(signer) > takeover_time(spec) for signer in self._others(spec))

    def close(self) -> None:
        self._stack.close()

    def _others(self, spec: RunSpec) -> dict[str, str]:
        found = coordinators(self._context.run, spec)
        return {signer: contact for signer, contact in found.items() if signer != self._context.identity.id}

    def _silence(self, signer: str) -> float:
        return time.monotonic() - self._heard_at.get(signer, math.inf)

    def _start(self, worker: Worker) -> Worker:
        worker.start()
        self._stack.callback(worker.close)
        return worker

    def _subscribe(self) -> None:
        """Start following the run's orders. A failure leaves nothing running, and the next turn tries again."""
        context = self._context
        with ExitStack() as stack:
            subscriber: Subscriber = Subscriber(context.node, context.run, lambda: self._adopt_orders(subscriber))
            stack.callback(subscriber.close)
            self._republish_spec()
            subscriber.start()
            self._adopt_orders(subscriber)
            self._stack.push(stack.pop_all())
        self._subscriber = subscriber
        self._start(Worker("ledger service", self._answer_next))

    def _adopt_orders(self, subscriber: Subscriber) -> None:
        """Store the subscriber's decisions and, on a standby, its spec. The owner recovers specs by `OwnRecords`."""
        orders = subscriber.orders
        database = self._context.database
        if orders.spec is not None and orders.spec.instance == database.spec().instance:
            with database.writing():
                if not self._context.owns and (record := subscriber.signed_spec):
                    database.add_spec(orders.spec)
                    database.note("signed_spec", record.raw.hex())
                database.add_decisions(orders.in_force.values())

    def _republish_spec(self) -> None:
        """Publish our copy of the owner's signed spec, or nobody could join a standby that has restarted alone."""
        context = self._context
        if (noted := context.database.noted("signed_spec")) is not None:
            with suppress(Rejected):  # it has expired, or an earlier release has signed it
                record = verify(bytes.fromhex(noted), order_keys(context.run, None)[0], time.time())
                open_spec(record)
                context.node.publish(record)

    def _copy_from(self, signer: str) -> float:
        context = self._context
        spec = context.spec
        contact = self._others(spec).get(signer)
        if contact is None or self._pages.full():
            return spec.refresh_period
        if (page := context.node.ask_ledger(contact, self._bookmarks.get(signer, Bookmark()))) is None:
            return spec.refresh_period
        if page.deciding:
            self._heard_at[signer] = time.monotonic()
        if page.decisions:
            context.database.add_decisions(each for each in page.decisions if each.instance == spec.instance)
        self._pages.put(page.launches)
        self._bookmarks[signer] = page.bookmark
        return 0 if PAGE_SIZE in (len(page.launches), len(page.decisions)) else spec.refresh_period

    def _answer_next(self) -> float:
        node = self._context.node
        if (question := node.next_question(LEDGER)) is not None:
            mark = Bookmark.model_validate_json(question.body)
            page = self._context.database.page_after(mark if mark.epoch == self._epoch else Bookmark(epoch=self._epoch))
            node.answer(LEDGER, encode(page.model_copy(update={"deciding": time.monotonic() < self._healthy_until})))
        return 0
