"""Logs a folder as an MLflow model, without MLflow's global state and without a pickle."""

import logging
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from orchestrator.nets.shapes import Dims, Shape
from orchestrator.store.folders import TrackingLink
from orchestrator.store.runs import RunFolder

from orchestrator.tracking.connection import connect, own_artifacts  # isort: skip  (quiets MLflow)
from mlflow import pyfunc
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec
from sqlalchemy.exc import SQLAlchemyError

from orchestrator.errors import OrchestratorError
from orchestrator.tracking.failures import UploadFailed, reason_for
from orchestrator.tracking.mirror import Mirror
from orchestrator.tracking.target import Target


@dataclass(frozen=True)
class Signature:
    """The input is a table with `columns`, or else one array or several of `shape`."""

    # None stands for a text.
    output: Dims | None
    columns: Sequence[str] = ()
    shape: Shape = ()
    dtype: str = "float32"

    def to_mlflow(self) -> ModelSignature:
        output = TensorSpec(
            np.dtype("str" if self.output is None else "float32"), (-1, *(self.output or ()))
        )
        return ModelSignature(Schema(self._inputs()), Schema([output]))

    def _inputs(self) -> list[ColSpec | TensorSpec]:
        if self.columns:
            # MLflow would refuse a column of integers for `double`. The preprocessing checks them.
            return [ColSpec(AnyType(), name) for name in self.columns]
        if isinstance(self.shape, tuple):
            return [TensorSpec(np.dtype(self.dtype), (-1, *self.shape))]
        return [
            TensorSpec(np.dtype(self.dtype), (-1, *shape), f"input_{number}")
            for number, shape in enumerate(self.shape, 1)
        ]


def log_model(
    target: Target,
    run: RunFolder,
    data: Path,
    loader: str,
    signature: Signature,
    libraries: Sequence[str] = (),
) -> str:
    """`loader` is the module whose `_load_pyfunc` gets `data`. Returns where the model lies."""
    try:
        link = TrackingLink.read_if_present(run.path)
        if link is None or link.view != target.view:
            Mirror(target, logging.getLogger(__name__).warning).sync(run, live=False)
        client, run_id = connect(target), str(run.mlflow_run)
        logged = client.create_logged_model(
            client.get_run(run_id).info.experiment_id, "model", run_id
        )
        place = own_artifacts(target, "logged_models", logged.model_id, logged.artifact_location)
        with tempfile.TemporaryDirectory() as aside, warnings.catch_warnings():
            # An example would put some of the user's data in the store.
            warnings.filterwarnings("ignore", ".*An input example was not provided")
            pyfunc.save_model(
                f"{aside}/model",
                loader_module=loader,
                data_path=str(data),
                mlflow_model=Model(run_id=run_id, model_id=logged.model_id),
                signature=signature.to_mlflow(),
                pip_requirements=_requirements(libraries),
            )
            client.log_model_artifacts(logged.model_id, f"{aside}/model")
        client.finalize_logged_model(logged.model_id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    except (MlflowException, SQLAlchemyError, UploadFailed) as error:
        raise OrchestratorError(f"MLflow did not take the model: {reason_for(error)}") from None
    return place


def _requirements(more: Sequence[str]) -> list[str]:
    """Not this project, whose name on a public index may be someone else's."""
    libraries = ("torch", "numpy", "pydantic", "safetensors", *more)
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in libraries]
