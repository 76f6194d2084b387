"""Where --output may lie, and writing it. A folder that holds anything is never replaced."""

import os
from pathlib import Path

from orchestrator.errors import BadInput
from orchestrator.store.files import replace_file


def free_destination(output: Path, folder: bool) -> Path:
    path = output.expanduser().resolve()
    if (
        folder
        and path.exists()
        and (not path.is_dir() or any(path.iterdir()) or path == Path.cwd())
    ):
        raise BadInput(f"--output: {output} exists already. Name a new folder, or remove that one.")
    if not folder and path.is_dir():
        raise BadInput(f"--output: {output} is a folder. Name a file.")
    parent = next(parent for parent in path.parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise BadInput(f"--output: {parent} is not a folder that can be written to.")
    return path


def write_output(output: Path, content: bytes) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        replace_file(output, content)
    except OSError as error:
        raise BadInput(f"--output: {output} cannot be written ({error.strerror}).") from None
