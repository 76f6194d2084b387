"""Decides whether the code that a stored run or checkpoint names may run.

It may if this user made the run, and the run is still where it was made. The proof is a mark in
the user's cache, where nothing that was downloaded or copied can put one.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import BadInput, UserCodeError
from orchestrator.locations import cache_dir
from orchestrator.store.paths import AnyPath
from orchestrator.trees import Tree
from orchestrator.usercode.bundle import Code, targets_in
from orchestrator.usercode.importing import activate, active_code
from orchestrator.usercode.settings import exits_raised
from orchestrator.usercode.tracebacks import user_traceback

# From a trial's checkpoint up to its sweep.
_LEVELS_TO_OWNER = 4


@dataclass(frozen=True)
class _Session:
    folders: Sequence[Path] = ()
    trusts_all: bool = False


_session = _Session()


@contextmanager
def code_session(config_dirs: Sequence[Path], trust_code: bool) -> Iterator[None]:
    """One command or API call. Whatever code it activates is gone afterwards."""
    global _session
    before, earlier_code = _session, active_code()
    folders = [folder.absolute() for folder in config_dirs]
    _session = _Session([*folders, *(folder / "exp" for folder in folders)], trust_code)
    activate(None)
    try:
        with exits_raised():
            yield
    except SystemExit as error:
        if not active_code():
            raise
        summary = f"Your code ended the command, with SystemExit({error})."
        raise UserCodeError(summary, user_traceback(error)) from None
    finally:
        _session = before
        activate(earlier_code)


def module_folders() -> Sequence[Path]:
    return _session.folders


def vouch_for(folder: AnyPath, code: Code) -> None:
    """Without a cache to write to, the user has to give --trust-code later."""
    with suppress(OSError):
        mark = _mark(folder.resolve(), code)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def trusted_code(
    path: AnyPath,
    config: Tree,
    stored: Tree | None,
    what: str = "Python code",
    shown: Sequence[str] = (),
) -> Code:
    """The copy that came with a stored config. Refuses one from elsewhere.

    The refusal says `what` would run, and names the config's targets or else those `shown`.
    """
    targets, path = targets_in(config), path.resolve()
    if stored is None:
        code = Code(directory=os.getcwd(), targets=sorted(targets))
    else:
        code = Code.parse(stored, f"{path}: code")
    made_here = targets <= set(code.targets) and any(
        _mark(folder, code).exists() for folder in (path, *path.parents[:_LEVELS_TO_OWNER])
    )
    if not (made_here or _session.trusts_all):
        names = ", ".join(map(ascii, sorted(targets or shown or code.targets)[:10]))
        raise BadInput(
            f"{path} names {what} ({names}), and was not made by you in this place. "
            "Loading it runs that code. If you trust its source, add --trust-code "
            "(in Python, trust_code=True)."
        )
    return code


def require_trusted_model(name: str, digest: str, new_run: bool) -> None:
    """For code that came with a downloaded model. A new run needs the flag, and leaves a mark by
    which its workers and later commands run exactly that code."""
    mark = cache_dir() / "trusted" / f"model-{digest}"
    if _session.trusts_all:
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    elif new_run or not mark.exists():
        raise BadInput(
            f"{name} comes with Python code, which loading it would run. If you trust "
            "its source, add --trust-code (in Python, trust_code=True)."
        )


def _mark(folder: AnyPath, code: Code) -> Path:
    name = hashlib.sha256(os.fsencode(str(folder)) + b"\0" + code.digest.encode()).hexdigest()
    return cache_dir() / "trusted" / name
