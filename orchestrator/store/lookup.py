"""Finds what the user means by RUN."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TypeAlias

from orchestrator.errors import BadInput, nearest
from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.store.files import require_writable
from orchestrator.store.folders import ID_LENGTH
from orchestrator.store.outages import impatient
from orchestrator.store.paths import AnyPath, parse_path
from orchestrator.store.runs import RunFolder, RunRecord
from orchestrator.store.sweeps import SweepFolder, SweepRecord

Stored: TypeAlias = RunFolder | SweepFolder


@dataclass(frozen=True)
class Store:
    """An `output_dir`."""

    path: AnyPath

    @classmethod
    def at(cls, output_dir: str) -> Self:
        try:
            return cls(parse_path(output_dir))
        except BadInput as error:
            raise BadInput(f"output_dir: {error}") from None

    @property
    def runs_path(self) -> AnyPath:
        return self.path / "runs"

    @property
    def sweeps_path(self) -> AnyPath:
        return self.path / "sweeps"

    def require_writable(self) -> None:
        try:
            require_writable(self.path)
        except BadInput as error:
            raise BadInput(f"output_dir: {error}") from None

    def top_level(self) -> list[Stored]:
        """Runs and sweeps, without the sweeps' trials."""
        # Commands begin here, and should say at once that the storage is out of reach.
        with impatient():
            runs = RunRecord.folders_in(self.runs_path)
        sweeps = SweepRecord.folders_in(self.sweeps_path)
        return [*map(RunFolder, runs), *map(SweepFolder, sweeps)]

    def find(self, reference: str) -> Stored | Checkpoint:
        if reference == "last":
            return self._last()
        if not reference:
            raise BadInput("RUN is empty. Give a run id, a folder or 'last'.")
        with impatient():
            if found := _at_path(parse_path(reference).resolve()):
                return found
        if "://" in reference:
            raise BadInput(f"{reference} is no run, sweep or checkpoint.")
        # A whole id needs no look into every sweep.
        folders = self.top_level()
        if whole := [folder for folder in folders if folder.id == reference]:
            return whole[0]
        sweeps = [folder for folder in folders if isinstance(folder, SweepFolder)]
        for sweep in sweeps if reference.isalnum() and len(reference) == ID_LENGTH else ():
            if RunRecord.is_in(sweep.trials_path / reference):
                return RunFolder(sweep.trials_path / reference)
        if reference in (named := newest_by_name(folders)):
            return named[reference]
        folders += [trial for sweep in sweeps for trial in sweep.trials()]
        matches = [folder for folder in folders if folder.id.startswith(reference)] or [
            folder for folder in folders if (folder.mlflow_run or "").startswith(reference)
        ]
        if len(matches) > 1:
            ids = ", ".join(sorted(folder.id for folder in matches)[:10])
            raise BadInput(f"'{reference}' matches {len(matches)} runs ({ids}). Type more of it.")
        if not matches:
            guess = nearest(reference, named)
            raise BadInput(
                f"'{reference}' is no run or checkpoint folder, and no run in {self.path} has "
                f"that id or name. {f'Did you mean {guess}? ' * bool(guess)}"
                "`orchestrator runs` lists them; output_dir=DIR looks elsewhere."
            )
        return matches[0]

    def find_stored(self, reference: str) -> Stored:
        """For verbs that are about a whole run, where a checkpoint is refused."""
        if isinstance(found := self.find(reference), Checkpoint):
            run = run_of(found)
            advice = f"Its run is {run.id}." if run else "It belongs to no run."
            raise BadInput(f"'{reference}' is a checkpoint, and no run or sweep. {advice}")
        return found

    def _last(self) -> Stored:
        records = [(folder.record(), folder) for folder in self.top_level()]
        trained = [pair for pair in records if not pair[0].config.get("eval_only")]
        if not trained:
            raise BadInput(f"'last': {self.path} has no runs. output_dir=DIR looks elsewhere.")
        return max(trained, key=lambda pair: pair[0].created)[1]


def newest_by_name(folders: list[Stored]) -> dict[str, Stored]:
    """By `name`, and by the names that lists show, such as sweep-NAME and sweep-NAME-ID."""
    records = []
    for folder in folders:
        with suppress(BadInput):  # `runs` names what is damaged.
            records.append((folder.record(), folder))
    named: dict[str, Stored] = {}
    # An evaluation has the name of the run that it measures, and must not hide it.
    records.sort(key=lambda pair: (not pair[0].config.get("eval_only"), pair[0].created))
    for record, folder in records:
        names = (record.name, record.name.removesuffix(f"-{record.id}"), str(record.config["name"]))
        named |= dict.fromkeys(names, folder)
    return named


def run_of(checkpoint: Checkpoint) -> RunFolder | None:
    """The run whose folder holds this checkpoint."""
    folder = checkpoint.path.parent.parent
    return RunFolder(folder) if RunRecord.is_in(folder) else None


def _at_path(path: AnyPath) -> Stored | Checkpoint | None:
    if RunRecord.is_in(path):
        return RunFolder(path)
    if SweepRecord.is_in(path):
        return SweepFolder(path)
    if (path / Manifest.FILE).is_file():
        return Checkpoint.open(path)
    return None


def stored_at(path: AnyPath) -> Stored:
    return SweepFolder(path) if SweepRecord.is_in(path) else RunFolder(path)
