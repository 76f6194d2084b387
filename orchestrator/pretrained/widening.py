"""A model's files in fp32, so that the processes of a machine hold its weights once.

transformers maps the weights that are stored in the type that is asked for, and copies the others.
"""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from orchestrator.locations import cache_dir
from orchestrator.pretrained.download import WEIGHT_INDEX
from orchestrator.pretrained.source import CONFIG, weight_files

_UNUSED_SECONDS = 14 * 24 * 3600


def in_fp32(folder: Path, sha256: str) -> Path:
    """A copy in the cache, or `folder` itself if none is needed or none can be made."""
    weights, code = weight_files(folder), sorted(folder.glob("*.py"))
    try:
        if not any(map(_is_half, weights)):
            return folder
        if code:  # The model's hash does not cover it.
            named = [(path.name, path.read_bytes()) for path in code]
            sha256 = hashlib.sha256(repr((sha256, named)).encode()).hexdigest()
        copy = cache_dir() / "models" / sha256
        copy.parent.mkdir(exist_ok=True)
        with FileLock(copy.with_suffix(".lock")):
            if not copy.exists():
                _remove_unused(copy.parent)
                # The copy is twice as large, and leaves as much room again for the runs.
                if shutil.disk_usage(copy.parent).free < 4 * sum(p.stat().st_size for p in weights):
                    return folder
                _write(copy, weights, [folder / CONFIG, *folder.glob(WEIGHT_INDEX), *code])
            os.utime(copy)
    except (OSError, SafetensorError):  # A damaged file is reported as it is loaded.
        return folder
    return copy


def _remove_unused(copies: Path) -> None:
    """A process that has mapped one keeps its content."""
    for copy in filter(Path.is_dir, copies.iterdir()):
        with suppress(OSError, Timeout), FileLock(copy.with_suffix(".lock"), timeout=0):
            if copy.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                shutil.rmtree(copy.rename(copy.with_suffix(".partial")))


def _write(copy: Path, weights: list[Path], others: list[Path]) -> None:
    aside = copy.with_suffix(".partial")
    try:
        aside.mkdir(exist_ok=True)
        for path in weights:
            _widen(path, aside / path.name)
        for path in others:
            shutil.copyfile(path, aside / path.name)
        aside.rename(copy)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _is_half(path: Path) -> bool:
    with safe_open(path, "pt") as file:
        return bool({file.get_slice(key).get_dtype() for key in file.keys()} & {"BF16", "F16"})  # noqa: SIM118


def _widen(path: Path, target: Path) -> None:
    wide = {key: t.float() if t.is_floating_point() else t for key, t in load_file(path).items()}
    save_file(wide, target, {"format": "pt"})
