"""A checkpoint as an MLflow model. Logged models name this module, so it must keep its name."""

import tempfile
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from orchestrator.api.predicting import load_predictor
from orchestrator.api.request import Request
from orchestrator.data.preprocessing import Standardise
from orchestrator.errors import BadInput
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.lookup import run_of
from orchestrator.tracking.target import Target
from orchestrator.usercode.importing import activate, active_code
from orchestrator.usercode.randomness import generators_kept
from orchestrator.usercode.trust import code_session


def log_checkpoint(checkpoint: Checkpoint, request: Request) -> str:
    from orchestrator.tracking.models import Signature, log_model

    run, predictor = run_of(checkpoint), load_predictor(checkpoint)
    if run is None:
        raise BadInput(
            f"{checkpoint.path} belongs to no run that the model could be logged to. Evaluate it, "
            "and log that run's model."
        )
    preprocessing, output = predictor.info.preprocessing, predictor.network.output_shape
    assert isinstance(output, tuple)
    if columns := preprocessing.input_columns():
        signature = Signature(None if preprocessing.PREDICTS_TEXT else output, columns=columns)
    elif isinstance(preprocessing, Standardise):
        dtype = "int64" if getattr(preprocessing, "integers", False) else "float32"
        signature = Signature(output, shape=predictor.info.shape, dtype=dtype)
    else:
        raise BadInput(f"A model with {preprocessing.name} preprocessing cannot predict arrays.")
    uri = request.target().chosen or run.record().config["tracking"]["uri"]
    target = Target.of(run.output_dir or request.store().path, uri)
    with tempfile.TemporaryDirectory() as aside:
        # Without the optimiser's state, which is as large again, but with every weight.
        copy = Path(aside, "checkpoint")
        weights = predictor.network.module.state_dict()
        Checkpoint.save(copy, checkpoint.manifest.for_others(), weights)
        return log_model(target, run, copy, __name__, signature, preprocessing.LIBRARIES)


class _LoadedModel:
    """Any MLflow model can run code as it loads, so loading one is itself the act of trust."""

    def __init__(self, path: str) -> None:
        with code_session((), trust_code=True), generators_kept():
            self._predictor = load_predictor(Checkpoint.open(Path(path)))
            self._code = active_code()

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> NDArray[Any]:
        if isinstance(self._predictor.info.shape, list):
            model_input = list(model_input.values())
        # The model may import a module of the user's only when it runs.
        with code_session((), trust_code=False):
            activate(self._code)
            return self._predictor.outputs(model_input)


def _load_pyfunc(path: str) -> _LoadedModel:
    """MLflow calls this."""
    return _LoadedModel(path)
