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

ONLY_THE_TRAINER_KNOWS = (
    "this run has a training function of its own, and only that knows its models. "
    "In Python, orchestrator.load_state(RUN) returns the state that it saved."
)


class RunConfig(TrialConfig):
    data: AnyData
    model: AnyModel
    task: AnyTask
    optim: AnyOptim
    schedule: AnySchedule
    train: TrainConfig
    engine: AnyEngine
    # A training function of the user's own, which then does the work of the sections above.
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
        if self.eval_only and self.trainer:
            raise ValueError(f"eval_only: {ONLY_THE_TRAINER_KNOWS}")
        if self.train.reinit and self.reload is None:
            raise ValueError("train.reinit: without reload=RUN, every weight is fresh anyway.")
        if not self.validates and (self.trainer or self.schedule.name == "plateau"):
            user = "a training function" if self.trainer else "schedule=plateau"
            advice = "" if self.trainer else " Choose another, such as schedule=cosine."
            raise ValueError(f"train.all_data: {user} needs the validation split.{advice}")
        known = [*self.epoch_metrics, PARAMETERS]
        for metric, key in self.objective.keys_by_metric.items():
            if metric not in known and not self.trainer:
                raise ValueError(
                    f"{key}: this task records no '{metric}'. {suggest(metric, known)}"
                )
        return self

    @model_validator(mode="after")
    def _can_be_cut_and_shared(self) -> Self:
        workers = self.resources.workers
        if self.trainer and self.checkpoint.every > 1:
            raise ValueError(
                "checkpoint.every: a training function of your own is saved whenever it reports "
                "a state. Report one less often, and set checkpoint.every=1."
            )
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
    def subject(self) -> str:
        data = getattr(self.data, "target", self.data.name)
        return f"by {self.trainer.target}" if self.trainer else f"on {data}"

    @property
    def epochs(self) -> int:
        return self.train.epochs if self.trainer else self.train.reports

    @property
    def steps(self) -> int | None:
        return None if self.trainer else self.train.steps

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
