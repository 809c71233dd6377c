"""Finds outsiders in hivemind's list of our peers: nodes without the run key, and peers of another run with our ID."""

import time

from swarmpulse.schemas.calls import Layout
from swarmpulse.swarm.network.membership import Membership

_MEMORY = 60.0


def is_outsider(layout: Layout | None, instance: str | None) -> bool:
    """Whether `layout` belongs to another run. A stock trainer names no run, and counts as ours."""
    return layout is not None and None not in (layout.instance, instance) and layout.instance != instance


class Outsiders:
    """Asks a peer which run it is in, and remembers that for a while. The progress tracker's thread owns it."""

    def __init__(self, member: Membership) -> None:
        self._member = member
        self._verdicts: dict[str, bool] = {}
        self._cleared_at = time.monotonic()

    @property
    def own_instance(self) -> str | None:
        spec = self._member.orders.spec
        return spec.instance if spec else None

    def includes(self, contact: str) -> bool:
        if time.monotonic() - self._cleared_at > _MEMORY:
            self._verdicts.clear()
            self._cleared_at = time.monotonic()
        if contact not in self._verdicts:
            node = self._member.node
            layout = node.ask_layout(contact, patient=False)
            self._verdicts[contact] = is_outsider(layout, self.own_instance) or not node.is_member(contact)
        return self._verdicts[contact]
