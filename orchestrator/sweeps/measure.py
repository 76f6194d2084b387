"""Refuses a sweep whose trials would be scored by different measures."""

import re
from collections.abc import Sequence

from orchestrator.config.objective import PARAMETERS
from orchestrator.errors import BadInput
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.trees import ABSENT, lookup

_OF_SIZE_OR_SPEED = (PARAMETERS, "epoch_seconds", "samples_per_second")
# These choose the validation rows.
_ROWS = ("data.split_seed", "data.val_fraction", "data.limit", "data.val_path")
_LOSS = ("task.name", "task.loss", "task.class_weights")
# A language model's loss is a mean over the tokens that these make.
_TOKENS = (
    *("data.unit", "data.max_length", "model.hub"),
    *("data.vocabulary_path", "data.min_count", "data.max_vocabulary"),
)
_LANGUAGE_TASKS = ("language_model", "causal_lm")


def require_one_measure(candidates: Sequence[CheckedConfig]) -> None:
    candidates[0].config.objective.require_sound()
    trees = [c.config.model_dump(include={"data", "task", "model"}) for c in candidates]
    metrics = [part.metric for part in candidates[0].config.objective.each]

    def differs(key: str) -> bool:
        values = (lookup(tree, key) for tree in trees)
        if key == "model.hub" and len({c.fingerprint for c in candidates}) == 1:
            return False  # Their tokenizers cut the texts alike.
        return len({repr(None if value is ABSENT else value) for value in values}) > 1

    if set(metrics) <= set(_OF_SIZE_OR_SPEED):
        return
    if key := next(filter(differs, _ROWS), None):
        raise BadInput(
            f"{key}: it chooses the validation rows, so trials that differ in it cannot be ranked. "
            "Give it one value. To measure what the split changes, use sweep.folds."
        )
    for metric in metrics:
        name = re.sub(r"^(train|val|neg)_", "", metric)
        keys = [f"task.metrics.{name}"]
        if name in ("loss", "perplexity"):
            keys += _LOSS
            keys += ["task.label_smoothing"] if metric.startswith("train_") else []
            keys += _TOKENS if lookup(trees[0], "task.name") in _LANGUAGE_TASKS else []
        if key := next(filter(differs, keys), None):
            raise BadInput(
                f"{key}: it changes what {metric} measures, so trials that differ in it cannot be "
                "ranked by that. Give it one value, or set objective.metric to a metric that it "
                "leaves alone, such as an error rate."
            )
