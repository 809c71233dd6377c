from collections.abc import Sequence
from os import PathLike

from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.peers.peer.peer import Peer


def join(
    initial_peers: str | Sequence[object] | None = None,
    *,
    run_id: str | None = None,
    coordinator: str | None = None,
    name: str | None = None,
    state_dir: str | PathLike[str] | None = None,
    client_mode: bool = False,
    host_maddrs: str | Sequence[object] | None = None,
    announce_maddrs: str | Sequence[object] | None = None,
    identity_path: str | PathLike[str] | None = None,
    use_auto_relay: bool = False,
    use_ipfs: bool = False,
    nat_port_map: bool = False,
    join_timeout: float | str | None = None,
) -> Peer:
    """Join a run. The keywords are the flags of `swarmpulse peer`.

    Raises `ConfigError` for a bad argument and `JoinError` if the run cannot be reached. Once it has returned, no
    network failure raises.
    """
    return Peer(PeerOptions.parse(locals()))
