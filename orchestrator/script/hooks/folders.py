"""Moves the folders in which a framework saves into the trial's own."""

from __future__ import annotations

import os
from typing import Any

from .. import channel

# The folders that the script named, and those that its trial uses in their place.
_moved: dict[str, str] = {}


def own_folder(folder: Any) -> Any:
    """Trials that share a folder would overwrite, remove and load each other's checkpoints."""
    trial = channel.trial()
    if not trial["in_sweep"] or channel.is_inside(str(folder), trial["dir"]):
        return folder
    given = os.path.abspath(folder)
    if given not in _moved:
        own = followed(given)
        if own == given:
            own = os.path.join(trial["dir"], os.path.basename(given))
            while own in _moved.values():
                own += "_"
        _moved[given] = own
        channel.say(f"This trial uses {own}, in place of {folder}.")
    return _moved[given]


def followed(path: Any) -> Any:
    """Where a path in a folder that was moved lies now, if it does."""
    for given, own in _moved.items():
        if channel.is_inside(str(path), given) and not channel.is_inside(
            str(path), channel.trial()["dir"]
        ):
            return os.path.normpath(os.path.join(own, os.path.relpath(path, given)))
    return path


def was_left_behind(checkpoint: Any) -> bool:
    """One in the folder that the script saves to is an earlier run's, and not this trial's."""
    if not isinstance(checkpoint, (str, os.PathLike)) or not os.path.exists(checkpoint):
        return False
    # A folder that holds the whole project may also hold a model to start from.
    is_numbered = os.path.basename(os.path.abspath(checkpoint)).startswith("checkpoint-")
    is_old = not channel.is_inside(str(checkpoint), channel.trial()["dir"]) and any(
        channel.is_inside(str(checkpoint), given)
        and (is_numbered or not channel.is_inside(os.getcwd(), given))
        for given in _moved
    )
    if is_old:
        channel.say(f"This trial starts afresh, and not from {checkpoint}.")
    return is_old
