"""The environment variables of a command: its share of the machine, and the way to its trial."""

import math
import os
from pathlib import Path

from orchestrator.run.events import WorkerResources
from orchestrator.script import channel

_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"),
)
# These would lead a script's own MLflow calls to another run.
_OTHER_RUN = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME")


def environment_for(
    resources: WorkerResources, scratch: Path, mlflow_store: Path | None
) -> dict[str, str]:
    """Without `mlflow_store`, the script's libraries are left as they are."""
    variables = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(resources.threads))
    # A dumb terminal gets no colours, and no display that redraws itself.
    variables |= {channel.VARIABLE: str(scratch), "PYTHONUNBUFFERED": "1", "TERM": "dumb"}
    variables["CUDA_VISIBLE_DEVICES"] = _cards(math.ceil(resources.gpus))
    if mlflow_store is None:
        return variables
    hooks = str(Path(channel.__file__).with_name("site"))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [hooks, os.getenv("PYTHONPATH")]))
    if uri := variables.get("MLFLOW_TRACKING_URI"):  # It may still load registered models.
        variables.setdefault("MLFLOW_REGISTRY_URI", uri)
    variables.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    variables |= {"MLFLOW_TRACKING_URI": mlflow_store.as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    return {name: value for name, value in variables.items() if name not in _OTHER_RUN}


def _cards(count: int) -> str:
    """Ray has named a worker's own in the same variable."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(map(str, (visible.split(",") if visible else range(count))[:count]))
