"""Which of the user's code a run or a stored model gets. Every route to it leads through here."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from orchestrator.errors import BadInput
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.folders import Folder
from orchestrator.trees import Tree, flatten
from orchestrator.usercode.bundle import Code, calls_in, gather, targets_in
from orchestrator.usercode.importing import activate
from orchestrator.usercode.trust import module_folders, trusted_code


def activate_for_new(
    configs: Sequence[Tree], starts: Iterable[Checkpoint] = (), repeated: Code | None = None
) -> Code | None:
    """For configs that the user gave, on top of those of the checkpoints that they reload.

    `repeated` is the trusted code of a run that they train again.
    """
    targets = {target for config in configs for target in targets_in(config)}
    if not targets:
        return None
    naming = [start for start in starts if targets_in(start.manifest.config)]
    saved = [trusted_code(s.path, s.manifest.config, s.manifest.code) for s in naming]
    # Arguments that are all inherited keep the folder in which they were typed.
    inherited = _texts(configs) <= _texts([start.manifest.config for start in naming])
    directory = saved[0].directory if saved and inherited else os.getcwd()
    if repeated:
        saved, directory = [repeated, *saved], repeated.directory
    code = gather(targets, module_folders(), directory, saved)
    if any(config.get("launcher") in ("ray", "slurm") for config in configs):
        _refuse_main(targets)
    activate(code)
    return code


def activate_for_model(checkpoint: Checkpoint) -> None:
    activate_for_new([checkpoint.manifest.config | {"launcher": None}], [checkpoint])


def activate_for_resume(folder: Folder, config: Tree, update: bool) -> Code | None:
    """With `update`, the originals take the place of the copy. The caller saves the result."""
    stored = folder.code()
    if stored is None and not targets_in(config):
        return None
    code = trusted_code(folder.owner.path, config, stored)
    if update:
        origins = [Path(sources.folder) for sources in code.modules.values()]
        code = gather(code.targets, [*module_folders(), *origins], code.directory, [code])
    activate(code)
    return code


def _texts(configs: Iterable[Tree]) -> set[str]:
    calls = (call for config in configs for call in calls_in(config))
    values = (value for call in calls for value in flatten(call).values())
    return {value for value in values if isinstance(value, str)}


def _refuse_main(targets: Iterable[str]) -> None:
    for target in targets:
        if target.startswith("__main__."):
            raise BadInput(
                f"_target_: Ray's workers cannot import {target} from a script or a notebook. "
                "Move it to a module beside your config, or use launcher=local."
            )
