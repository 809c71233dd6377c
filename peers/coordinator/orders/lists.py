"""The commands that add to one of the spec's lists: `ban`, `revoke`, `standby` and `operator`."""

from pydantic import Field

from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.name_lookup import find_invitations, find_peer, find_signer
from swarmpulse.peers.coordinator.orders.order import Order
from swarmpulse.schemas.spec import MAX_BANS, MAX_OPERATORS, MAX_REVOKED, MAX_STANDBYS
from swarmpulse.swarm.runtime.errors import ConfigError


class _ListOrder(Order):
    subject: str
    undo: bool = Field(False, description="take it back")

    def _change(self, run: RunControls, field: str, limit: int, items: list[str], change: str) -> None:
        with run.database.writing():
            spec = run.database.spec()
            old = getattr(spec, field)
            new = [each for each in old if each not in items] if self.undo else list(dict.fromkeys([*old, *items]))
            if len(new) > limit:
                raise ConfigError(f"A run's list of {field} holds {limit} at most. Undo an earlier one first.")
            if new != old:
                run.revise(spec.model_copy(update={field: new}), change, self.reason)


class Ban(_ListOrder):
    argument = "ID_OR_NAME", "the peer, as `status` shows it"

    def give(self, run: RunControls) -> str:
        run.owner_key("ban")
        among = run.database.spec().banned if self.undo else None
        peer_id, name = find_peer(run.database.ledger(), self.subject, among=among)
        self._change(run, "banned", MAX_BANS, [peer_id], f"{'unbanned' if self.undo else 'banned'} {name}")
        return peer_id


class Revoke(_ListOrder):
    argument = "NAME_OR_ID", "the invitation, as `invitations` lists it"

    def give(self, run: RunControls) -> list[str]:
        run.owner_key("revoke")
        grants = find_invitations(run.database.invitations(), self.subject)
        ids = [grant.id for grant in grants]
        verb = "restored" if self.undo else "revoked"
        self._change(run, "revoked", MAX_REVOKED, ids, f"{verb} the invitation of {grants[0].name}")
        return ids


class Standby(_ListOrder):
    for_operators = False  # an operator can name no further key, so removing its own ends all that it can do
    argument = "ID", "the ID that `coordinator --standby` logs"

    def give(self, run: RunControls) -> None:
        key = find_signer(self.subject, run.owner_key("name standbys").id)
        self._change(run, "standbys", MAX_STANDBYS, [key], f"{'removed' if self.undo else 'added'} the standby {key}")


class Operator(_ListOrder):
    for_operators = False
    argument = "ID", "the ID that a command with --initial_peers shows on that machine"

    def give(self, run: RunControls) -> None:
        key = find_signer(self.subject, run.owner_key("name operators").id)
        verb = "removed" if self.undo else "added"
        self._change(run, "operators", MAX_OPERATORS, [key], f"{verb} the operator {key}")
