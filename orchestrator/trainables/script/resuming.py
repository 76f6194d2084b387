"""The code and the folder with which a stored command goes on."""

import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.store.lookup import Stored, stored_at
from orchestrator.trainables.script.checks import sources_of
from orchestrator.trainables.script.config import ScriptConfig
from orchestrator.trainables.script.scripts import changed_packages, script_code
from orchestrator.trainables.script.snapshot import edited, stored_files
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.trust import vouch_for

_LISTED_CHANGES = 5


def directory_now(folder: Stored) -> str:
    """A project that was copied or moved with its runs in it has taken the command along."""
    config = stored_at(folder.owner.path).record().config
    directory, before, now = config["trial"]["directory"], config["output_dir"], folder.output_dir
    if not isinstance(now, Path) or not Path(before).is_relative_to(directory):
        return str(directory)
    inside = Path(before).relative_to(directory).parts
    if now.parts[len(now.parts) - len(inside) :] != inside:
        return str(directory)
    moved = str(Path(*now.parts[: len(now.parts) - len(inside)]))
    files = stored_files(Code.parse(code), moved) if (code := folder.code()) else {}
    own = [path for path in files if path.is_relative_to(moved)]
    return moved if any(map(os.path.exists, own)) or not own else str(directory)


def take_up_code(folder: Stored, code: Code, update: bool) -> Iterator[str]:
    """Says what has changed since the run began."""
    record, directory = stored_at(folder.owner.path).record(), directory_now(folder)
    trial = record.config["trial"] | {"directory": directory}
    config = ScriptConfig.parse(record.config | {"trial": trial})
    files = stored_files(code, directory)
    if directory != record.config["trial"]["directory"]:
        yield f"{record.id} has moved with its project, so its command runs in {directory}."
    if update:
        code = script_code(config.command, [*sources_of(config), *files], directory)
        vouch_for(folder.owner.path, code)
        folder.keep_code(code.to_tree())
    elif changed := edited(files):
        yield (
            f"{_listed([*map(str, changed)])} changed after {record.id} began. It goes on with its "
            "own copy; --update-code takes up the changes."
        )
    code = code.model_copy(update={"directory": directory})
    if packages := changed_packages(code, config.words({})[0], record.provenance.versions):
        yield f"{_listed(packages)} changed after {record.id} began. It runs with the changes."


def _listed(names: list[str]) -> str:
    more = names[_LISTED_CHANGES:]
    return ", ".join(names[:_LISTED_CHANGES]) + (f" and {len(more)} more" if more else "")
