"""From the arguments of `peer.optimizer` to a model that is in step with the swarm, on every rank."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from swarmpulse.peers.loop.controller import LoopController
from swarmpulse.peers.loop.resting import working_time
from swarmpulse.peers.peer.participant import Participant
from swarmpulse.peers.peer.rank_broadcast import FollowingOptimizer, RankBroadcast
from swarmpulse.peers.peer.shared_model import SharedModel
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.methods import method_of
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.protocol.addresses import peer_id_in
from swarmpulse.swarm.protocol.run_key import key_problem
from swarmpulse.swarm.runtime.errors import JoinError, SwarmpulseError
from swarmpulse.swarm.sync.param_groups import as_groups
from swarmpulse.swarm.sync.step_driver import StepDriver, parameters_in
from swarmpulse.swarm.sync.trained_set import TrainedSet
from swarmpulse.swarm.sync.weight_sync import SyncContext

_SPEC_TIMEOUT = 45.0


class SyncRequest(NamedTuple):
    """The arguments of `peer.optimizer`, and the peer's own settings that bear on them."""

    model: torch.nn.Module
    params: Iterable[Any] | None
    state_dict: Mapping[str, Any] | None
    options: dict[str, Any]
    """hivemind's keywords, with the factories `optimizer` and `scheduler`."""
    of_task: bool
    start_over: bool


def share_model(request: SyncRequest, participant: Participant | None, controller: LoopController) -> SharedModel:
    """Set up training with the swarm. Every rank must call, only rank 0 with a `participant`. All fail together."""
    ranks = controller.ranks
    groups = _groups(request)
    parameters = parameters_in(groups)
    trained = TrainedSet(request.model, parameters)
    first_adapters = {} if request.of_task else _copy_of_adapters(request.model)
    batch_size = request.options.get("batch_size_per_step")
    driver = StepDriver(trained, batch_size, ranks.size, working_time, controller.activities)
    broadcast = RankBroadcast(ranks, parameters, request.model) if ranks.size > 1 else None
    failure: SwarmpulseError | None = None
    if participant is not None and participant.orders.spec is None:
        failure = _await_sparse_spec(participant.member)
    if participant is not None and (spec := participant.orders.spec) is not None:
        failure = JoinError(problem) if (problem := key_problem(spec, participant.member.node.key)) else None
    if failure := ranks.share(failure):
        raise failure
    if participant is None:
        assert broadcast is not None
        model = SharedModel(FollowingOptimizer(groups, broadcast, trained), driver, broadcast)
    else:
        try:
            model = _open_sync(request, participant, groups, driver, broadcast)
        except SwarmpulseError as error:
            failure = error
    if failure := ranks.share(failure):
        raise failure
    if broadcast is not None:
        driver.after_step = lambda: broadcast.sync(model.optimizer.local_epoch)
        driver.after_step()
    return replace(model, first_adapters=first_adapters)


def _copy_of_adapters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Copy the peft adapters before the swarm's replace them, so that a later trainer's reference keeps these."""
    named = model.named_parameters() if hasattr(model, "peft_config") else ()
    return {name: each.detach().to("cpu", copy=True) for name, each in named if ".default." in name}


def _await_sparse_spec(member: Membership) -> JoinError | None:
    """Wait for the spec if a seed says that the run is sparse. Without it, we would all-reduce and train in vain."""
    hellos = (member.node.hello(peer_id_in(seed)) for seed in member.seeds)
    is_needed = any(hello is not None and member.run in hello.spec_needed for hello in hellos)
    if is_needed and not member.subscriber.wait_for(lambda orders: orders.spec, _SPEC_TIMEOUT):
        return JoinError(
            f"Nobody has the spec of the sparse run {member.run.run_id}. Check that its coordinator is up."
        )
    return None


def _groups(request: SyncRequest) -> list[Any]:
    if request.params is None:
        return [each for each in request.model.parameters() if each.requires_grad]
    return as_groups(request.params)


def _open_sync(
    request: SyncRequest,
    participant: Participant,
    groups: list[Any],
    driver: StepDriver,
    broadcast: RankBroadcast | None,
) -> SharedModel:
    """On rank 0: open the run's sync method, and load the swarm's weights."""
    context = SyncContext(
        member=participant.member,
        model=request.model,
        groups=groups,
        driver=driver,
        activities=participant.activities,
        of_task=request.of_task,
        start_over=request.start_over,
        on_jump=participant.note_jump,
        report_now=participant.report_now,
        claim_stock_records=participant.claim_stock_records,
    )
    spec = participant.orders.spec
    sync = method_of(spec.task if spec else Task()).open_peer(context, request.options)
    model = SharedModel(sync.optimizer, driver, broadcast, sync)
    attached = participant.attach(model, sync)
    try:
        with context.activities.during("waiting"):
            sync.load_weights(request.state_dict)
    except SwarmpulseError:
        participant.detach()
        attached.close()
        raise
    return model
