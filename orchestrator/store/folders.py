"""What run folders and sweep folders have in common."""

import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

from orchestrator.errors import DamagedRecord
from orchestrator.masking import masked_file
from orchestrator.redact import redact_text
from orchestrator.store.files import close_to_others, folders_with, remove_file, staged_folder
from orchestrator.store.locks import exclusive, is_held, mark_if_mounted
from orchestrator.store.paths import AnyPath
from orchestrator.store.queued import Queued
from orchestrator.store.records import Part, Record

Ending: TypeAlias = Literal["finished", "stopped", "diverged", "failed"]
Status: TypeAlias = Literal[Ending, "interrupted", "running", "queued"]
# The artifact that has the uncommitted changes.
DIFF = "git.diff"
STOP_FILE = "stop.json"

# No vowels and no leading digit, so that YAML and Hydra never read an id as anything but text.
_ID_LETTERS = "ghjkmnpqrstvwxz"
_ID_CHARACTERS = _ID_LETTERS + "bcdf23456789"
ID_LENGTH = 10
_ID = re.compile(f"[{_ID_LETTERS}][{_ID_CHARACTERS}]{{{ID_LENGTH - 1}}}")


def new_id() -> str:
    rest = (secrets.choice(_ID_CHARACTERS) for _ in range(ID_LENGTH - 1))
    return secrets.choice(_ID_LETTERS) + "".join(rest)


class Provenance(Part):
    command: str = ""
    user: str | None = None
    git_commit: str | None = None
    git_dirty: bool = False
    versions: dict[str, str] = {}


class Tuning(Part):
    """The search that chose a config's settings."""

    configurations: int = 1
    # Of all of them, each counted once however many seeds it had.
    epochs: int = 0
    # The values that it chose, as far as a retraining has kept them.
    params: dict[str, Any] = {}


class FolderRecord(Record):
    """Written by the driver alone."""

    HAS_SPARE = True

    id: str
    name: str
    created: float
    config: dict[str, Any]
    provenance: Provenance
    # CPU results depend on the thread count, so a resume asks for the same again.
    threads: int
    # If it trains a sweep's winner again.
    tuning: Tuning | None = None

    @classmethod
    def folders_in(cls, parent: AnyPath) -> list[AnyPath]:
        return folders_with(parent, cls.FILE, lambda f: bool(_ID.fullmatch(f.name)) or cls.is_in(f))


class FolderOutcome(Record):
    """Exists once the run or sweep has ended."""

    FILE = "outcome.json"
    IF_LOST = "That counts as an interruption, and `resume` ends the work again."

    status: Ending
    time: float


class TrackingLink(Record):
    FILE = "mlflow.json"
    IF_LOST = "`sync` finds its MLflow run again."

    run_id: str
    experiment_id: str | None = None
    # The `time` of the outcome that MLflow has been told about in full.
    settled: float | None = None
    # Which machine's own MLflow store that was, where the folder is on shared storage.
    view: str | None = None


class CodeRecord(Record):
    """The user's modules: see `usercode.bundle.Code`. A sweep has one for all of its trials."""

    FILE = "code.json"
    IS_PRIVATE = True
    HAS_SPARE = True

    code: dict[str, Any]


@dataclass(frozen=True)
class Folder:
    path: AnyPath

    @classmethod
    @contextmanager
    def staged(
        cls,
        parent: AnyPath,
        record: FolderRecord,
        files: dict[str, str],
        code: dict[str, Any] | None,
    ) -> Iterator[Self]:
        """A new folder that appears when the block ends. `files` are its first artifacts."""
        with staged_folder(parent / record.id) as aside:
            folder = cls(aside)
            if code:
                folder.keep_code(code)
            record.encode()  # Its secrets become known, under whatever name a file has them.
            folder.artifacts.mkdir()
            for name, text in files.items():
                # A masked diff could not be applied, so it is private, and masked on its way out.
                content = redact_text(text) if name == DIFF else masked_file(name, text)
                (folder.artifacts / name).write_bytes(content.encode(errors="replace"))
            if DIFF in files:
                close_to_others(folder.artifacts / DIFF)
            yield folder
            record.write(aside)

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def artifacts(self) -> AnyPath:
        """Every file in here is copied to MLflow."""
        return self.path / "artifacts"

    @property
    def mlflow_run(self) -> str | None:
        link = TrackingLink.read_if_present(self.path)
        return link.run_id if link else None

    @property
    def owner(self) -> "Folder":
        """The folder whose lock covers this one."""
        return self

    @property
    def output_dir(self) -> AnyPath | None:
        """Where this folder lives now, unless it was copied out on its own."""
        parent = self.owner.path.parent
        return parent.parent if parent.name in ("runs", "sweeps") else None

    def code(self) -> dict[str, Any] | None:
        record = CodeRecord.read_if_present(self.owner.path)
        return record.code if record else None

    def recall_secrets(self) -> None:
        """Those in its code, which the program may have printed. Reading makes them known."""
        with suppress(DamagedRecord):  # Whatever needs the code says so.
            self.code()

    def keep_code(self, code: dict[str, Any]) -> None:
        CodeRecord(code=code).write(self.owner.path)

    def owned(
        self, notify: Callable[[str], None] = lambda text: None
    ) -> AbstractContextManager[None]:
        """Held by the driver for as long as it works on this folder."""
        refusal = f"{self.owner.id} is being run by another process. Wait for it, or stop it."
        if self.output_dir:
            mark_if_mounted(self.output_dir)
        # The short wait outlasts a reader that is only looking at the lock.
        return exclusive(self.owner.path / "driver.lock", refusal, 0.5, notify)

    def is_owned(self) -> bool:
        return is_held(self.owner.path / "driver.lock")

    def is_queued(self) -> bool:
        """From `--queue` until that command has ended."""
        return bool((mark := Queued.read_if_present(self.path)) and mark.is_pending)

    def status(self) -> Status:
        if outcome := FolderOutcome.read_if_present(self.path):
            return outcome.status
        queued, owned = self.is_queued(), self.is_owned()
        # It may have ended in between.
        if outcome := FolderOutcome.read_if_present(self.path):
            return outcome.status
        return "running" if owned else "queued" if queued else "interrupted"

    def is_tracked_in_full(self, view: str | None = None) -> bool:
        link = TrackingLink.read_if_present(self.path)
        outcome = FolderOutcome.read_if_present(self.path)
        return bool(link and outcome and link.settled == outcome.time and link.view == view)

    def reopen(self) -> None:
        """Lets something that has ended go on."""
        if not self.is_queued():  # Or else a stop that comes as its turn begins would be lost.
            remove_file(self.path / STOP_FILE)
            remove_file(self.path / Queued.FILE)
        remove_file(self.path / FolderOutcome.FILE)
