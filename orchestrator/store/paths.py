"""A path on a local disk, on a network file system or in S3."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias, TypeGuard, TypeVar

from orchestrator.store.s3_path import S3Path, overlapped

AnyPath: TypeAlias = Path | S3Path
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

# Most FUSE file systems are remote, and treating a local one as such is merely slower.
_NETWORK_KINDS = re.compile(
    r"nfs4?|cifs|smb3|smbfs|afpfs|webdav|lustre|gpfs|beegfs|ceph|glusterfs|panfs|wekafs|pvfs2|afs"
    r"|gfs2|ocfs2|fuse|fuse\.(?!fuse-overlayfs$).+"
)


def parse_path(text: str) -> AnyPath:
    """An absolute path, or an s3:// address."""
    if "://" in text:
        return S3Path.parse(text)
    return Path(os.path.abspath(os.path.expanduser(text)))


@contextmanager
def local_copy(file: AnyPath) -> Iterator[Path]:
    """The file under its own name, for a library that takes only local paths."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory() as aside:
        Path(aside, file.name).write_bytes(file.read_bytes())
        yield Path(aside, file.name)


def read_many(
    read: Callable[[ItemT], ResultT], items: Sequence[ItemT], folder: AnyPath
) -> list[ResultT]:
    """In the order of `items`, as fast as `folder`, where `read` reads, allows."""
    return overlapped(read, items) if isinstance(folder, S3Path) else list(map(read, items))


def is_local(path: AnyPath) -> TypeGuard[Path]:
    """Whether the kernel's locks, and so SQLite, can be relied on there. It need not exist."""
    return isinstance(path, Path) and not is_network_folder(path)


def is_network_folder(path: AnyPath) -> TypeGuard[Path]:
    if isinstance(path, S3Path):
        return False
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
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
