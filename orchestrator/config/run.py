"""The config of a run that trains with PyTorch. Each section is defined beside its code."""

from typing import Any, Self, cast

from pydantic import model_validator

from orchestrator.config.model import AnyModel, section_class
from orchestrator.config.objective import PARAMETERS
from orchestrator.config.trial import TrialConfig
from orchestrator.data.dataset import AnyData
from orchestrator.data.preprocessing import Preprocessing
from orchestrator.errors import suggest
from orchestrator.optim.optimisers import AnyOptim
from orchestrator.optim.schedules import AnySchedule
from orchestrator.tasks.task import AnyTask
from orchestrator.training.engine import AnyEngine, TrainConfig
from orchestrator.usercode.targets import Call


class RunConfig(TrialConfig):
    data: AnyData
    model: AnyModel
    task: AnyTask
    optim: AnyOptim
    schedule: AnySchedule
    train: TrainConfig
    engine: AnyEngine
    # Stored configs have this key, and with a value it chooses another trainable.
    trainer: Call | None = None

    @model_validator(mode="before")
    @classmethod
    def _model_is_pinned(cls, tree: Any) -> Any:
        return section_class(tree.get("model")).pinned(tree) if isinstance(tree, dict) else tree

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        self.model.check(self)
        if self.eval_only and self.reload is None:
            raise ValueError("eval_only: there is no model to evaluate. Add reload=RUN.")
        if self.train.reinit and self.reload is None:
            raise ValueError("train.reinit: without reload=RUN, every weight is fresh anyway.")
        return self

    @model_validator(mode="after")
    def _loop_can_train_it(self) -> Self:
        if not self.validates and self.schedule.name == "plateau":
            raise ValueError(
                "train.all_data: schedule=plateau needs the validation split. Choose another, "
                "such as schedule=cosine."
            )
        known = [*self.epoch_metrics, PARAMETERS]
        for metric, key in self.objective.keys_by_metric.items():
            if metric not in known:
                self.objective.refuse_test_data()
                raise ValueError(
                    f"{key}: this task records no '{metric}'. {suggest(metric, known)}"
                )
        return self

    @model_validator(mode="after")
    def _can_be_cut_and_shared(self) -> Self:
        workers = self.resources.workers
        for key, default in self.keys_inside_epoch.items():
            if not self.engine.EXTENDED:
                raise ValueError(
                    f"{key}: engine={self.engine.name} is asynchronous, and has engine.workers "
                    f"of its own that stop only between epochs. Set {key}={default}."
                )
        inputs = cast(type[Preprocessing], self.data.PREPROCESSING)
        if workers > 1 and inputs.WHY_ONE_WORKER:
            raise ValueError(f"resources.workers: {inputs.WHY_ONE_WORKER.format(workers=workers)}")
        if workers > self.train.batch_size and not self.eval_only:
            raise ValueError(
                f"resources.workers: {workers} workers cannot share a batch of "
                f"{self.train.batch_size}. train.batch_size counts the examples of all of them."
            )
        return self

    @property
    def keys_inside_epoch(self) -> dict[str, str]:
        """Those that are set and that reach into an epoch, with their defaults."""
        keys = {}
        if self.checkpoint.every_minutes and not self.eval_only:
            keys["checkpoint.every_minutes"] = "null"
        if self.resources.workers > 1:
            keys["resources.workers"] = "1"
        return keys

    @property
    def subject(self) -> str:
        data = getattr(self.data, "target", self.data.name)
        return f"on {data}"

    @property
    def epochs(self) -> int:
        return self.train.reports

    @property
    def steps(self) -> int | None:
        return self.train.steps

    @property
    def validates(self) -> bool:
        return self.eval_only or not self.train.all_data

    @property
    def patience(self) -> int | None:
        return self.train.patience

    @property
    def actors(self) -> list[float]:
        return self.engine.actors()

    @property
    def epoch_metrics(self) -> list[str]:
        names = self.task.metric_names
        by_split = [f"{split}_{name}" for split in ("train", "val") for name in names]
        return [*by_split, "neg_loss", "lr", "epoch_seconds", "samples_per_second"]
