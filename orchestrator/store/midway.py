"""Checkpoints inside an epoch. Their names keep them out of best, last and every other lookup."""

import re
from collections.abc import Collection

from orchestrator.store.checkpoints import Manifest
from orchestrator.store.files import remove_folder, whole_folders
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import RunFolder

_NAME = re.compile(r"midway-(\d+)-(\d+)")


def midway_path(folder: RunFolder, epoch: int, steps: int) -> AnyPath:
    """After `steps` updates of the weights in `epoch`, which counts from 1."""
    return folder.checkpoints / f"midway-{epoch:04d}-{steps:08d}"


def saved_steps(folder: RunFolder, epoch: int) -> list[int]:
    """In ascending order."""
    names = (path.parent.name for path in folder.checkpoints.glob(f"midway-*/{Manifest.FILE}"))
    found = filter(None, map(_NAME.fullmatch, names))
    return sorted(int(match[2]) for match in found if int(match[1]) == epoch)


def progress_of(folder: RunFolder) -> tuple[int, int]:
    """The epochs that are saved, and the steps that are saved inside the next one."""
    epochs = max(folder.saved_epochs(), default=0)
    return epochs, max(saved_steps(folder, epochs + 1), default=0)


def remove_midway(folder: RunFolder, but: Collection[AnyPath] = ()) -> None:
    kept = {path.name for path in but}
    for path in whole_folders(folder.checkpoints, "midway-"):
        if path.name not in kept:
            remove_folder(path)
