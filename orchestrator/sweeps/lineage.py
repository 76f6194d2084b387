"""What a reader needs to know of trials that a scheduler gave other trials' weights and values."""

from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.config.space import Point
from orchestrator.run.stored import StoredRun
from orchestrator.store.runs import RunRecord
from orchestrator.trees import Tree


def kept_its_values(record: RunRecord) -> bool:
    """Otherwise no one setting trained it, and its score says nothing about any."""
    return not (record.trial and record.trial.exploits)


def exploits_of(record: RunRecord) -> list[Tree]:
    return [exploit.model_dump() for exploit in record.trial.exploits] if record.trial else []


@dataclass(frozen=True)
class Stage:
    """A stretch of epochs that one trial trained with one set of values."""

    first_epoch: int
    last_epoch: int
    run: str
    params: Point


def lineage(best: StoredRun, trials: Iterable[StoredRun]) -> list[Stage]:
    """How the weights of a trial's best epoch were trained, through every exploit."""
    by_id = {other.folder.id: other for other in trials}
    stages, last = list[Stage](), best.best_epoch or 0
    trial: StoredRun | None = best
    while last and trial:
        earlier = [exploit for exploit in trial.info.exploits if exploit.epoch < last]
        first = earlier[-1].epoch + 1 if earlier else 1
        stages.insert(0, Stage(first, last, trial.folder.id, trial.params_at(last)))
        trial, last = by_id.get(earlier[-1].donor) if earlier else None, first - 1
    return stages
