"""What a reader needs to know of trials that a scheduler gave other trials' weights and values."""

from orchestrator.store.runs import RunRecord
from orchestrator.trees import Tree


def kept_its_values(record: RunRecord) -> bool:
    """Otherwise no one setting trained it, and its score says nothing about any."""
    return not (record.trial and record.trial.adoptions)


def exploits_of(record: RunRecord) -> list[Tree]:
    return [exploit.model_dump() for exploit in record.trial.adoptions] if record.trial else []
