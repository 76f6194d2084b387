"""Where a run came from: the command, the code and the libraries."""

import getpass
import platform
import shlex
import subprocess
from contextlib import suppress
from importlib import metadata

from orchestrator.store.folders import Provenance

_LIBRARIES = ("orchestrator", "torch", "numpy", "ray", "mlflow", "hydra-core", "optuna")
_MAX_DIFF_CHARACTERS = 2_000_000


def gather_provenance(command: list[str]) -> tuple[Provenance, dict[str, str]]:
    """Also the files to keep with it. Git describes the folder where the command was typed."""
    versions, user = {"python": platform.python_version()}, None
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    with suppress(KeyError, OSError):  # In a container, the user may have no name.
        user = getpass.getuser()
    commit = git_commit(".")
    diff = _git("diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD") if commit else ""
    provenance = Provenance(
        command=shlex.join(command),
        user=user,
        git_commit=commit,
        git_dirty=bool(diff),
        versions=versions,
    )
    return provenance, {"git.diff": diff[:_MAX_DIFF_CHARACTERS]} if diff else {}


def git_commit(directory: str) -> str | None:
    return _git("-C", directory, "rev-parse", "--verify", "HEAD").strip() or None


def _git(*arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):  # No git, no repository, or a slow one.
        return ""
    return done.stdout.decode(errors="replace")
