"""What must hold in every simulated run. Each check raises `Broken`."""

import gc
from collections import deque

import torch

from support.sparse import kept
from swarmpulse.swarm.rounds.dealing import spans

_CONTAINERS = (dict, list, set, frozenset, tuple, deque)
_OBJECTS_OF_A_ROLE = 20_000
_OBJECTS_OF_A_LAUNCH = 600  # a coordinator levels off at about 500 for each peer


class Broken(AssertionError):
    pass


def require(condition, text):
    if not condition:
        raise Broken(text)


def steps_never_fall_unasked(swarm, seen):
    """`seen` holds each host's last step. On its way to a rollback, a host may pass through an older snapshot.

    Steps are also lost with a coordinator's damaged files, or when it has missed some and then leads alone.
    """
    may_lose_steps = any("damage" in each.faults or (each.faults and swarm.plan.standby) for each in swarm.coordinators)
    for host in swarm.hosts:
        if (step := _step_of(host)) is not None and step.rollback >= swarm.last_rollback:
            holder = host if host in swarm.coordinators else (host, host.launches)
            before, seen[holder] = seen.get(holder, step), step
            has_fallen = step.step < before.step and step.rollback == before.rollback
            require(may_lose_steps or not has_fallen, f"{host} fell from step {before.step} to {step.step}")


def _step_of(host):
    if host.role is None:
        return None
    if host in host.swarm.coordinators:
        chain = host.role._refresh._keeper._chain
        return chain and chain.link.step
    link = host.role.shared_model and host.role.shared_model.sync._replica.link
    return link and link.step


def no_honest_peer_is_left_out(swarm):
    for host in swarm.coordinators:
        for peer in host.role.status().peers if host.role else ():
            require("failed_checks" not in peer.flags, f"{host} has left out {peer.name}")


def disobedience(swarm):
    """For each host that lacks one of the owner's orders or has not carried it out, which that is."""
    if swarm.owner.role is None:
        return {swarm.owner: "is down"}
    orders = swarm.owner.role._context.database.orders()
    return {host: what for host in swarm.hosts if (what := _disobedience(host, orders))}


def _disobedience(host, orders):
    if host.role is None:
        return "is down"
    is_peer = host in host.swarm.peers
    participant = host.role.participant if is_peer else None
    theirs = participant.orders if is_peer else host.role._context.database.orders()
    must_rest = is_peer and (orders.paused or host.id in orders.spec.banned)
    step = _step_of(host)
    if (theirs.spec, theirs.in_force) != (orders.spec, orders.in_force):
        return "lacks an order"
    if is_peer and (participant.state == "paused") != must_rest:
        return f"is {participant.state}"
    if is_peer and participant.preview().saved < orders.checkpoint_number and "fill_disk" not in host.faults:
        return "has not saved"
    if not must_rest and (
        step is None or step.rollback < (orders.spec.rollback.revision if orders.spec.rollback else 0)
    ):
        return "has not rolled back"
    return None


def work_is_dropped_only_for_a_cause(swarm, status):
    """A cause must have happened to the peer or to the run."""
    of_run = set().union(*(each.faults for each in swarm.coordinators), swarm.orders_given)
    for host, row in _rows(swarm, status):
        allowed = {"newcomer", *["ended"] * swarm.is_ending}
        if host.machine.batch_time > swarm.plan.step_time / 2 or swarm.plan.step_time < 10:
            allowed |= {"stale", "dealt_again", *["left"] * swarm.is_ending}
        if host.faults or of_run - {"checkpoint", "tune"}:
            allowed |= {"stale", "dealt_again", "left"}
        if of_run & {"roll_back", "damage"} or (swarm.plan.standby and of_run - swarm.orders_given):
            allowed.add("undone")
        if "ban" in of_run:
            allowed.add("banned")
        dropped = row.samples_dropped or {}
        require(dropped.keys() <= allowed, f"{host} had {dropped} dropped, of {row.samples_total}")


def every_sample_is_accounted_for_once(swarm, status):
    """At the end. What a killed peer had not yet reported is known only if it was accepted."""
    for host, row in _rows(swarm, status):
        named = row.samples_accepted + (row.samples_pending or 0) + sum((row.samples_dropped or {}).values())
        account = f"{host} computed {host.computed}, reported {row.samples_total}, and has {named} accounted for"
        if host.launches > 1:
            require(row.samples_total <= named <= host.computed, account)
        else:
            require(row.samples_total == named == host.computed, account)
    chain = swarm.owner.role._refresh._keeper._chain
    require(chain.credit.total() == status.samples_accepted, "the status and the steps differ in their samples")
    if swarm.plan.dealt:
        require(spans.count(chain.returned) == chain.credit.total(), "a dealt sample has counted twice, or not at all")


def all_end_with_the_same_bits(swarm):
    final = kept(swarm.owner.folder)
    for host in swarm.peers:
        state = host.model.state_dict()
        require(all(torch.equal(state[name], final[name]) for name in final), f"{host} ended with other weights")
    for host in swarm.coordinators:
        require(all(map(torch.equal, kept(host.folder).values(), final.values())), f"{host} kept other weights")


def memory_stays_bounded(swarm):
    most = _OBJECTS_OF_A_ROLE + _OBJECTS_OF_A_LAUNCH * sum(each.launches for each in swarm.hosts)
    for host in [*swarm.coordinators, *swarm.peers[:3]]:
        require((held := objects_held(host)) <= most, f"{host} holds {held:,} objects")


def objects_held(host):
    """All that its role and its node can reach through containers and through objects of ours or hivemind's."""
    seen, held, todo = set(), 0, [host.role, host.process.local["node"]._agent]
    while todo:
        thing = todo.pop()
        is_ours = type(thing).__module__.startswith(("swarmpulse.", "hivemind."))
        if id(thing) not in seen and (is_ours or isinstance(thing, _CONTAINERS)):
            seen.add(id(thing))
            todo += (within := gc.get_referents(thing))
            held += len(within)
    return held


def _rows(swarm, status):
    by_id = {row.id: row for row in status.peers}
    for host in swarm.peers:
        require(host.id in by_id, f"{host} is missing from the status")
        yield host, by_id[host.id]
