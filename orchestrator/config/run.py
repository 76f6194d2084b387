"""The validated config of a run. Sections with behaviour are defined beside it."""

import json
import os
import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from orchestrator.config.objective import Objective
from orchestrator.config.sweep import SweepConfig
from orchestrator.data.dataset import AnyData
from orchestrator.engines.engine import AnyEngine, TrainConfig
from orchestrator.errors import suggest
from orchestrator.nets.network import ModelConfig
from orchestrator.optim.optimisers import AnyOptim
from orchestrator.optim.schedules import AnySchedule
from orchestrator.schema import Config, Count, Natural, NonNegative, Positive, Text
from orchestrator.tasks.task import AnyTask
from orchestrator.trees import Tree, flatten
from orchestrator.usercode.targets import Call

_SURROGATE = re.compile("[\ud800-\udfff]")
ONLY_THE_TRAINER_KNOWS = (
    "this run has a training function of its own, and only that knows its models. "
    "In Python, orchestrator.load_state(RUN) returns the state that it saved."
)


class CheckpointConfig(Config):
    # Besides the best. The one before the last is what a resume falls back on.
    keep_last: Count = 2
    # Also saves inside an epoch, this often.
    every_minutes: Positive | None = None


class ResourcesConfig(Config):
    cpus: Positive | None = None
    gpus: NonNegative | None = None
    workers: Count = 1

    @field_validator("gpus")
    @classmethod
    def _whole_or_fraction(cls, gpus: float | None) -> float | None:
        if gpus is not None and gpus > 1:
            raise ValueError(f"a worker trains on at most one GPU, found {gpus:g}.")
        return gpus


class ClusterConfig(Config):
    address: str | None = None
    # How often in a row a trial goes on after its worker died, without a new checkpoint.
    max_restarts: Natural = 3
    # A request that no node meets now waits for one that does.
    autoscales: bool = False
    # Otherwise, how long to wait once the nodes that remain can hold no trial.
    wait_minutes: NonNegative = 5


class TrackingConfig(Config):
    uri: str | None = None
    experiment: Text = Field(default="orchestrator", min_length=1, max_length=250)


class RunConfig(Config):
    # What the run is called in MLflow; an experiment sets its own name.
    name: Text = "run"
    seed: int = 1111
    output_dir: Text = "outputs"
    launcher: Literal["ray", "local"] = "ray"
    reload: Text | None = None
    eval_only: bool = False
    # The user's own values, for interpolations.
    vars: dict[str, Any] = {}

    data: AnyData
    model: ModelConfig
    task: AnyTask
    optim: AnyOptim
    schedule: AnySchedule
    train: TrainConfig
    engine: AnyEngine
    # A training function of the user's own, which then does the work of the sections above.
    trainer: Call | None = None
    objective: Objective = Field(default_factory=Objective)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    resources: ResourcesConfig = Field(default_factory=ResourcesConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    tracking: TrackingConfig = Field(default_factory=TrackingConfig)
    sweep: SweepConfig = Field(default_factory=SweepConfig)

    @model_validator(mode="before")
    @classmethod
    def _is_unicode(cls, tree: Any) -> Any:
        """Python reads bytes of another encoding, as in an old folder's name, as surrogates."""
        if not _is_utf8(tree):
            key, value = next(item for item in flatten(tree).items() if not _is_utf8(item))
            raise ValueError(f"{key}: {value!a} is not UTF-8, so it cannot be stored.")
        return tree

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.eval_only and self.reload is None:
            raise ValueError("eval_only: there is no model to evaluate. Add reload=RUN.")
        if self.eval_only and self.trainer:
            raise ValueError(f"eval_only: {ONLY_THE_TRAINER_KNOWS}")
        if self.train.reinit and self.reload is None:
            raise ValueError("train.reinit: without reload=RUN, every weight is fresh anyway.")
        metric = self.objective.metric
        if metric.startswith("test_"):
            raise ValueError("objective.metric: test data never chooses. Use a val_* metric.")
        if metric not in self.epoch_metrics and not self.trainer:
            raise ValueError(
                f"objective.metric: this task records no '{metric}'. "
                + suggest(metric, self.epoch_metrics)
            )
        return self

    @model_validator(mode="after")
    def _can_be_cut_and_shared(self) -> Self:
        workers = self.resources.workers
        asked = {
            "checkpoint.every_minutes": self.checkpoint.every_minutes and not self.eval_only,
            "resources.workers": workers > 1,
        }
        for key in (key for key, value in asked.items() if value):
            default = "1" if key == "resources.workers" else "null"
            if self.trainer:
                raise ValueError(
                    f"{key}: a training function of your own has its own loop, which this cannot "
                    f"reach into. Set {key}={default}."
                )
            if not self.engine.EXTENDED:
                raise ValueError(
                    f"{key}: engine={self.engine.name} is asynchronous, and has engine.workers "
                    f"of its own that stop only between epochs. Set {key}={default}."
                )
        if workers > 1 and self.data.name == "clicks":
            raise ValueError(
                "resources.workers: sparse tables cannot be copied to every worker. Use "
                f"engine=paramserver engine.workers={workers}."
            )
        if workers > self.train.batch_size and not self.eval_only:
            raise ValueError(
                f"resources.workers: {workers} workers cannot share a batch of "
                f"{self.train.batch_size}. train.batch_size counts the examples of all of them."
            )
        return self

    @property
    def epoch_metrics(self) -> list[str]:
        names = self.task.metric_names
        by_split = [f"{split}_{name}" for split in ("train", "val") for name in names]
        return [*by_split, "neg_loss", "lr", "epoch_seconds", "samples_per_second"]


def _is_utf8(value: Any) -> bool:
    text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    return text.isascii() or not _SURROGATE.search(text)


def is_path_key(key: str) -> bool:
    """Of the `data` section."""
    return key.split("_")[-1] == "path"


def with_absolute_paths(tree: Tree, base: str) -> Tree:
    """Relative paths mean what they meant in `base`, in a worker and after a resume too."""

    def absolute(section: Any, is_path: Any) -> Any:
        if not isinstance(section, dict):
            return section
        return {
            key: os.path.abspath(os.path.join(base, os.path.expanduser(str(value))))
            if is_path(str(key)) and type(value) in (str, int) and "://" not in str(value)
            else value
            for key, value in section.items()
        }

    anchored: Tree = absolute(tree, lambda key: key == "output_dir")
    if "data" in tree:
        anchored["data"] = absolute(tree["data"], is_path_key)
    return anchored
