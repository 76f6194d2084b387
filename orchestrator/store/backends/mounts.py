"""Tells a network file system from a local disk."""

import os
import re
from functools import lru_cache
from pathlib import Path

# Most FUSE file systems are remote, and treating a local one as such is merely slower.
_NETWORK_KINDS = re.compile(
    r"nfs4?|cifs|smb3|smbfs|afpfs|webdav|lustre|gpfs|beegfs|ceph|glusterfs|panfs|wekafs|pvfs2|afs"
    r"|gfs2|ocfs2|fuse|fuse\.(?!fuse-overlayfs$).+"
)


def is_on_network(path: Path) -> bool:
    """The path need not exist yet."""
    existing = next(place for place in (path, *path.parents) if os.path.exists(place))
    return _is_network_mount(_mount_point(os.path.realpath(existing)))


def _mount_point(path: str) -> str:
    device = os.stat(path).st_dev
    while (parent := os.path.dirname(path)) != path and os.stat(parent).st_dev == device:
        path = parent
    return path


@lru_cache(maxsize=64)
def _is_network_mount(mount_point: str) -> bool:
    try:
        import psutil
    except ImportError:  # scripts/train_bare.py runs without it.
        return False
    kind, longest = "", 0
    # Of two mounts at one point, the later hides the earlier.
    for mount in psutil.disk_partitions(all=True):
        if Path(mount_point).is_relative_to(mount.mountpoint) and len(mount.mountpoint) >= longest:
            kind, longest = mount.fstype, len(mount.mountpoint)
    return bool(_NETWORK_KINDS.fullmatch(kind))
