"""Where a pretrained model's files are, and whether they are still those that a run began with."""

import hashlib
import os
import re
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from orchestrator.errors import BadInput
from orchestrator.pretrained.download import WEIGHTS, fetch
from orchestrator.schema import Config, Text

CONFIG = "config.json"
# As in the extra `hub`, which a user who has these libraries already may not have installed.
_OLDEST = {"transformers": "5.27", "peft": "0.22", "huggingface-hub": "2.4"}


class Source(Config):
    # A model's name on the hub, or its folder.
    hub: Text
    revision: Text | None = None
    # Of its config and weights. `pinning.pinned` fills it in as a run begins.
    sha256: str | None = None
    # false never uses the network.
    download: bool = True

    def folder(self) -> Path:
        """Downloads the model if need be, and refuses one that has changed."""
        folder = _locate(self)
        if self.sha256 and (found := digest(folder)) != self.sha256:
            raise BadInput(
                f"model.hub: {self.hub} is not the model that this run began with: its hash is "
                f"{found[:12]}, and was {self.sha256[:12]}. Put the original back, or start a new "
                "run without reload=."
            )
        return folder


def require_extra() -> None:
    for name, oldest in _OLDEST.items():
        try:
            found = version(name)
        except PackageNotFoundError:
            found = None
        if found is None or _numbers(found) < _numbers(oldest):
            raise BadInput(
                f"model.hub: pretrained models need {name} {oldest} or later, and "
                f"{found or 'none'} is installed. Install the extra: "
                "pip install 'orchestrator[hub]'."
            )


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]


def _locate(source: Source) -> Path:
    hub = source.hub
    folder = Path(hub) if os.path.isabs(hub) else fetch(hub, source.revision, source.download)
    if not folder.is_dir():
        raise BadInput(
            f"model.hub: there is no folder {hub}. Give a model's folder, or its name on the hub. "
            "If a run was trained on that folder, put it back."
        )
    if (folder / "adapter_config.json").exists():
        raise BadInput(f"model.hub: {hub} is an adapter. Merge it into its base model first.")
    if not (folder / CONFIG).is_file():
        raise BadInput(f"model.hub: {hub} has no {CONFIG}, so it is no transformers model.")
    if not weight_files(folder):
        raise BadInput(
            f"model.hub: {hub} has no model.safetensors. Other weight formats are pickles, which "
            "can run code, so they are never read. Convert them, or choose another model."
        )
    return folder


def weight_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in WEIGHTS for path in folder.glob(pattern))


def digest(folder: Path) -> str:
    whole = hashlib.sha256()
    for path in [folder / CONFIG, *weight_files(folder)]:
        try:
            status = path.stat()
            whole.update(_file_digest(path, status.st_size, status.st_ctime_ns))
        except OSError as error:
            raise BadInput(f"model.hub: {path} cannot be read ({error.strerror}).") from None
    return whole.hexdigest()


@cache
def _file_digest(path: Path, *stamp: int) -> bytes:
    """A process reads a file again only if its `stamp` has changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
