"""Data is decoded into the user's cache once, then memory-mapped by every trial."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray

from orchestrator.errors import BadInput
from orchestrator.locations import cache_dir

# Part of every key: raise it when a decoder's output changes.
_VERSION = 5

# Takes a name, a shape and a dtype, and gives an array that lies in the cache's own file.
Allocate = Callable[[str, tuple[int, ...], DTypeLike], NDArray[Any]]


@dataclass(frozen=True)
class Decoded:
    arrays: dict[str, NDArray[Any]]
    # Small JSON data, such as class names.
    notes: dict[str, Any] = field(default_factory=dict)
    fingerprint: str = ""
    # For the user. They are no part of the fingerprint, so a release may reword them.
    remarks: list[str] = field(default_factory=list)
    # The same holds for what `check` shows of each column of a table.
    columns: list[dict[str, str]] = field(default_factory=list)
    # Those of the remarks that say why scores may flatter.
    doubts: list[str] = field(default_factory=list)

    def fingerprinted(self) -> "Decoded":
        digest = hashlib.sha256(json.dumps(self.notes, sort_keys=True).encode())
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return replace(self, fingerprint=digest.hexdigest())


def decode_once(
    identity: object, sources: Iterable[Path], decode: Callable[[], Decoded]
) -> Decoded:
    """`decode()`, from the cache unless a source file has changed.

    `identity` holds the location and the options. Each has one entry, which a change replaces.
    """
    return decode_in_place(identity, sources, lambda _: decode())


def decode_in_place(
    identity: object, sources: Iterable[Path], decode: Callable[[Allocate], Decoded]
) -> Decoded:
    """`decode_once` for a decoder that fills the cache's arrays, which may exceed the memory."""
    entry = cache_dir() / "decoded" / _digest((_VERSION, identity))
    stamp = _digest([_stamp(path) for path in sources])
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry / "lock"):
            if (cached := _read(entry, stamp)) is None:
                _clear(entry)
                try:
                    _write(entry, stamp, decode(partial(_allocate, entry)).fingerprinted())
                except BaseException:
                    _clear(entry)
                    raise
                cached = _read(entry, stamp)
    except OSError as error:
        raise BadInput(
            f"The data could not be decoded into {entry}: {error}. If that folder is the "
            "problem, set ORCHESTRATOR_CACHE to a writable one with room."
        ) from None
    assert cached is not None
    return cached


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:24]


def _stamp(path: Path) -> tuple[object, ...]:
    status = path.stat()
    # ctime also shows an edit that put the old mtime back.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read(entry: Path, stamp: str) -> Decoded | None:
    try:
        index = json.loads((entry / "index.json").read_bytes())
        if index["stamp"] != stamp:
            return None
        # Copy-on-write: the pages are shared by every process, yet PyTorch may wrap them.
        arrays = {n: np.load(entry / f"{n}.npy", mmap_mode="c") for n in index["arrays"]}
        return Decoded({n: np.asarray(a) for n, a in arrays.items()}, *index["content"])
    except (FileNotFoundError, ValueError, KeyError, EOFError):
        return None


def _clear(entry: Path) -> None:
    # Unlinking leaves a running trial its mapping of the old content.
    for stale in (entry / "index.json", *entry.glob("*.npy")):
        stale.unlink(missing_ok=True)


def _allocate(entry: Path, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    # A write to a mapping on a full disk would kill the process.
    size, free = math.prod(shape) * np.dtype(dtype).itemsize, shutil.disk_usage(entry).free
    if size > free:
        raise OSError(f"it takes {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")
    return np.lib.format.open_memmap(entry / f"{name}.npy", "w+", dtype, shape)


def _write(entry: Path, stamp: str, decoded: Decoded) -> None:
    for name, array in decoded.arrays.items():
        with (entry / f"{name}.npy").open("ab") as file:
            if file.tell() == 0:  # Otherwise it was allocated there.
                np.save(file, np.ascontiguousarray(array), allow_pickle=False)
                file.flush()
            os.fsync(file.fileno())
    content = [decoded.notes, decoded.fingerprint, decoded.remarks, decoded.columns, decoded.doubts]
    index = {"stamp": stamp, "arrays": list(decoded.arrays), "content": content}
    (entry / "index.json").write_text(json.dumps(index))
