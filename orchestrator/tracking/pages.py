"""Addresses in MLflow's UI, without the host."""

from orchestrator.store.folders import Folder, TrackingLink
from orchestrator.store.sweeps import SweepFolder

# An experiment's tags with this prefix are its saved views: a filter, an order and columns.
SAVED_VIEW_TAG = "mlflow.sharedViewState."
_MODEL_TRAINING = "workflowType=machine_learning"


def experiment_page(experiment_id: str) -> str:
    return f"/#/experiments/{experiment_id}/runs?{_MODEL_TRAINING}"


def page_of(folder: Folder) -> str | None:
    """A run's own page, or the table of a sweep's trials. None until MLflow has it."""
    link = TrackingLink.read_if_present(folder.path)
    if link is None or link.experiment_id is None:
        return None
    if isinstance(folder, SweepFolder):
        return f"{experiment_page(link.experiment_id)}&viewStateShareKey={folder.id}"
    return f"/#/experiments/{link.experiment_id}/runs/{link.run_id}?{_MODEL_TRAINING}"
