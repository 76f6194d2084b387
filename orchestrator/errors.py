"""Exceptions whose message is written for the user."""

import difflib
import errno
import re
from collections.abc import Iterable
from typing import Any

# The CPU's allocator, the CUDA runtime and its libraries raise plain RuntimeErrors.
_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|CUDA (driver )?error: out of memory|CU[A-Z]+_(STATUS_)?ALLOC_FAILED"
)

# Libraries and scripts give the system's words without its number, and `torch.save` its own.
_NO_SPACE = re.compile(
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing"
    r"|inline_container.*unexpected pos"
)


class OrchestratorError(Exception):
    """Something failed, and the message says all there is to know. Exit status 1."""


class BadInput(OrchestratorError):
    """The user has something to correct. Exit status 2."""


class CorruptCheckpoint(BadInput):
    """A checkpoint is incomplete or does not match its checksums."""


class DamagedRecord(BadInput):
    """A stored file that nothing can replace is missing or cannot be read."""

    def __init__(self, path: Any, fault: str) -> None:
        super().__init__(path, fault)
        self.path, self.fault = path, fault

    def __str__(self) -> str:
        return f"{self.path} {self.fault}. Restore it from a copy."


class Locked(BadInput):
    """Another process is working on a folder, so this one must not write to it."""


class StorageError(OrchestratorError, OSError):
    """S3 refused a request, or stayed out of reach."""


class UserCodeError(OrchestratorError):
    """The user's own code raised an exception. Exit status 1."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback
        self.add_note(traceback)


class OutOfTime(UserCodeError):
    """A trial has taken longer than trial.max_minutes."""


class Interrupted(OrchestratorError):
    """A run cannot go on until the user resumes it. It has not failed."""


class WorkerLost(OrchestratorError):
    """A process that an engine relies on has died. The run goes on from its last checkpoint."""


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word, list(choices), cutoff=cutoff)
    # Letters that are typed in the wrong order are the likeliest slip.
    return min(matches, key=lambda match: sorted(match) != sorted(word), default=None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentences that follow an unknown name: the nearest one, then all of them."""
    names = sorted(choices)
    guess = nearest(word, names)
    return (f"Did you mean '{guess}'? " if guess else "") + f"Choose from: {', '.join(names)}."


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, UserCodeError) and error.__context__:
        return is_out_of_memory(error.__context__)
    return (
        isinstance(error, MemoryError)
        # By name, since a worker need not have imported PyTorch.
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))
    )


def machine_failure(error: BaseException | None) -> str | None:
    """What is wrong, if that is no fault of the trial's and would fail the next one too."""
    if isinstance(error, OSError) and error.errno in (errno.EIO, errno.EROFS, errno.ESTALE):
        return f"{error}. The last checkpoint is whole: mend the disk, then resume."
    while error:
        if found := _NO_SPACE.search(str(error)):
            what = "Disk quota exceeded" if "quota" in found[0] else "No space left on device"
            return f"{what}. The last checkpoint is whole: free some space, then resume."
        error = error.__context__
    return None


def out_of_memory_reason(detail: str) -> str:
    return (
        "Out of memory. Lower train.batch_size, shrink the model, or run fewer trials on a node "
        f"by raising resources.cpus or resources.gpus. ({detail})"
    )
