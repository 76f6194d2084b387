"""What a stored run's scores were measured on, read from its record without loading any data."""

from orchestrator.config.model import ready_made_key
from orchestrator.run.stored import StoredRun
from orchestrator.trainables.interface import Basis
from orchestrator.trees import Tree

_SPLIT = ("val_fraction", "test_fraction", "split_seed", "limit", "folds", "fold")
_PREPARATION = (
    *("size", "channels", "max_length", "text", "ignore", "numeric", "categorical"),
    *("max_categories", "match_case", "counts", "floats"),
)
_ONLY_FOR_TRAINING = ("augment", "standardise", "baseline", "download", "workers")
# They predict their own inputs, so other inputs are other targets.
_SELF_SUPERVISED = ("language_model", "causal_lm", "reconstruction")


def basis_of(run: StoredRun) -> Basis | None:
    config, fingerprint = run.record.config, run.record.data_fingerprint
    data, task, model = (config.get(section) or {} for section in ("data", "task", "model"))
    if not fingerprint or fingerprint == "none":
        return None
    name = task.get("name")
    if name == "auto":
        name = "regression" if "val_rmse" in run.metrics else "classification"

    def of_data(*keys: str) -> Tree:
        return {f"data.{key}": data.get(key) for key in keys}

    loss = {"task": name, "task.loss": task.get("loss")}
    preparation = of_data(*_PREPARATION) | {"model": model.get(ready_made_key(model))}
    if name in _SELF_SUPERVISED:
        loss, preparation = loss | of_data("standardise"), {}
    own = {key: {f"task.metrics.{key}": call} for key, call in (task.get("metrics") or {}).items()}
    return Basis(
        # Evaluation marks the fingerprint of data that the model was not trained on.
        fingerprint.removesuffix("-eval"),
        split=of_data(*_SPLIT),
        source=of_data(
            *(k for k in data if k not in (*_SPLIT, *_PREPARATION, *_ONLY_FOR_TRAINING))
        ),
        preparation=preparation,
        measures={"loss": loss, "perplexity": loss, **own},
    )
