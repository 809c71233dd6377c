"""Whether a folder is shared between machines, and whether they then see each other's locks."""

from pathlib import Path

import psutil

from swarmpulse.swarm.runtime.errors import ConfigError

_WITH_LOCKS = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "lustre", "gpfs", "beegfs", "ceph", "fuse.glusterfs"}
_WITHOUT_LOCKS = {"fuse.sshfs", "fuse.rclone", "fuse.s3fs", "fuse.gcsfuse", "fuse.blobfuse2", "davfs", "afs"}
_LOCAL_LOCK_OPTIONS = {"nolock", "nobrl", "noflock", "localflock"} | {
    f"local_lock={of}" for of in ("all", "flock", "posix")
}


def is_on_network(folder: Path) -> bool:
    return _mount_of(folder)[0] in _WITH_LOCKS | _WITHOUT_LOCKS


def require_shared_locks(folder: Path) -> None:
    """Refuse a mount whose locks other machines cannot see: they would take a live coordinator for dead."""
    kind, options = _mount_of(folder)
    local = sorted(options & _LOCAL_LOCK_OPTIONS) if kind in _WITH_LOCKS else []
    if local or kind in _WITHOUT_LOCKS:
        raise ConfigError(
            f"{folder} is on a network file system ({', '.join([kind, *local])}) whose locks other machines do not "
            "see, so the run's database could be damaged. Move the folder to a local disk, and give that --state_dir."
        )


def _mount_of(folder: Path) -> tuple[str, set[str]]:
    """The file system type and mount options of `folder`. Of two mounts at one place, the later hides the earlier."""
    folder = folder.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return (nearest.fstype, set(nearest.opts.split(","))) if nearest else ("", set())
