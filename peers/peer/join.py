from collections.abc import Sequence
from os import PathLike

from swarmpulse.peers.guards.hardware import log_hardware
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.peers.peer.peer import Peer
from swarmpulse.swarm.options import Duration


def join(
    initial_peers: str | Sequence[object] | None = None,
    *,
    run_id: str | None = None,
    coordinator: str | None = None,
    invitation: str | PathLike[str] | None = None,
    name: str | None = None,
    state_dir: str | PathLike[str] | None = None,
    client_mode: bool = False,
    host_maddrs: str | Sequence[object] | None = None,
    announce_maddrs: str | Sequence[object] | None = None,
    identity_path: str | PathLike[str] | None = None,
    use_auto_relay: bool = False,
    use_ipfs: bool = False,
    nat_port_map: bool = False,
    join_timeout: Duration | None = None,
    time_limit: Duration | None = None,
    pre_terminate_time: Duration | None = None,
    max_gpu_temp: float | None = None,
    resume_gpu_temp: float | None = None,
    train_on_battery: bool = True,
    active_hours: str | None = None,
    duty_cycle: float = 1.0,
    stock_records: bool = False,
    stop_on_nan: bool = True,
    dht: object = None,
) -> Peer:
    """Join a run. The keywords are the flags of `swarmpulse peer`. Under torchrun, every rank must call this.

    Unlike the command, it does not pause for heat or the battery unless you ask.
    `dht` is a running `hivemind.DHT` of your own, to use instead of a new one.

    Raises `ConfigError` for a bad argument and `JoinError` if the run cannot be reached. Once it has returned, no
    network failure raises.
    """
    peer = Peer(PeerOptions.parse(locals()))
    log_hardware()
    return peer
