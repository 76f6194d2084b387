"""A model's files in fp32, so that the processes of a machine hold its weights once.

transformers maps the weights that are stored in the type that is asked for, and copies the others.
"""

import shutil
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from orchestrator.locations import cache_dir
from orchestrator.pretrained.download import WEIGHT_INDEX
from orchestrator.pretrained.source import CONFIG, weight_files


def in_fp32(folder: Path, sha256: str) -> Path:
    """A copy in the cache, or `folder` itself if none is needed or none can be made."""
    copy, weights = cache_dir() / "models" / sha256, weight_files(folder)
    aside = copy.with_suffix(".partial")
    try:
        # The hash does not cover a model's own code.
        if any(folder.glob("*.py")) or not any(map(_is_half, weights)):
            return folder
        copy.parent.mkdir(exist_ok=True)
        with FileLock(copy.with_suffix(".lock")):
            if not copy.exists():
                try:
                    aside.mkdir(exist_ok=True)
                    for path in weights:
                        _widen(path, aside / path.name)
                    for path in (folder / CONFIG, *folder.glob(WEIGHT_INDEX)):
                        shutil.copyfile(path, aside / path.name)
                    aside.rename(copy)
                finally:
                    shutil.rmtree(aside, ignore_errors=True)
    except (OSError, SafetensorError):  # A damaged file is reported as it is loaded.
        return folder
    return copy


def _is_half(path: Path) -> bool:
    with safe_open(path, "pt") as file:
        return bool({file.get_slice(key).get_dtype() for key in file.keys()} & {"BF16", "F16"})  # noqa: SIM118


def _widen(path: Path, target: Path) -> None:
    wide = {key: t.float() if t.is_floating_point() else t for key, t in load_file(path).items()}
    save_file(wide, target, {"format": "pt"})
