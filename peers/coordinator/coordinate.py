from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from swarmpulse.peers.coordinator.coordinator import Coordinator
from swarmpulse.peers.coordinator.options import load_options
from swarmpulse.swarm.runtime.options import Duration

if TYPE_CHECKING:
    import torch


def coordinate(
    run_id: str | None = None,
    *,
    state_dir: str | PathLike[str] | None = None,
    config: str | PathLike[str] | None = None,
    task: Mapping[str, Any] | None = None,
    model: "torch.nn.Module | None" = None,
    params: Iterable[Any] | None = None,
    max_steps: int | None = None,
    epochs: float | None = None,
    max_samples: int | None = None,
    max_tokens: int | None = None,
    target_loss: float | None = None,
    target_eval_loss: float | None = None,
    patience: int | None = None,
    init_from: str | PathLike[str] | None = None,
    eval_device: str | None = None,
    check_share: float | None = None,
    repo: str | None = None,
    time_limit: Duration | None = None,
    pre_terminate_time: Duration | None = None,
    stall_timeout: Duration | None = None,
    report_period: Duration | None = None,
    refresh_period: Duration | None = None,
    ack_timeout: Duration | None = None,
    checkpoint_every: int | None = None,
    max_speed_ratio: float | None = None,
    dashboard: str | Literal[False] | None = None,
    tensorboard_dir: str | PathLike[str] | None = None,
    wandb_project: str | None = None,
    webhook: str | None = None,
    alert: str | Sequence[str] | None = None,
    invite_only: bool | None = None,
    public: bool | None = None,
    standby: bool | None = None,
    invitation: str | PathLike[str] | None = None,
    initial_peers: str | Sequence[object] | None = None,
    host_maddrs: str | Sequence[object] | None = None,
    announce_maddrs: str | Sequence[object] | None = None,
    identity_path: str | PathLike[str] | None = None,
    use_auto_relay: bool | None = None,
    use_ipfs: bool | None = None,
    nat_port_map: bool | None = None,
    join_timeout: Duration | None = None,
) -> Coordinator:
    """Start or resume a run. The keywords are the flags of `swarmpulse coordinator`; `task` is the config's [task].

    With a `model`, the run trains that in sparse rounds, from its present weights. The module itself is not changed.
    `params` are its parameters to train, or groups of them with their own `lr` and `weight_decay`, as in PyTorch.
    Raises `ConfigError` for a bad argument and `JoinError` if a new run's `initial_peers` cannot be reached.
    """
    return Coordinator(load_options(locals()))
