"""The config of a run that a training function trains, and its check."""

from typing import Any, Self

from pydantic import model_validator

from orchestrator.config.run import RunConfig
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.tasks.auto import Auto
from orchestrator.trainables.builtin.build import remembered_dataset
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.usercode.importing import in_code_directory
from orchestrator.usercode.targets import Call

ONLY_IT_KNOWS_ITS_MODELS = (
    "this run has a training function of its own, and only that knows its models. "
    "In Python, orchestrator.load_state(RUN) returns the state that it saved."
)


class FunctionConfig(RunConfig):
    # It does the work of the other sections, and may read them.
    trainer: Call

    @model_validator(mode="after")
    def _loop_can_train_it(self) -> Self:
        """In the place of the built-in loop's check."""
        if self.eval_only:
            raise ValueError(f"eval_only: {ONLY_IT_KNOWS_ITS_MODELS}")
        if not self.validates:
            raise ValueError("train.all_data: a training function needs the validation split.")
        if self.checkpoint.every > 1:
            raise ValueError(
                "checkpoint.every: a training function of your own is saved whenever it reports "
                "a state. Report one less often, and set checkpoint.every=1."
            )
        for key, default in self.keys_inside_epoch.items():
            raise ValueError(
                f"{key}: a training function of your own has its own loop, which this cannot "
                f"reach into. Set {key}={default}."
            )
        return self

    @property
    def subject(self) -> str:
        return f"by {self.trainer.target}"

    @property
    def epochs(self) -> int:
        return self.train.epochs

    @property
    def steps(self) -> None:
        return None


def check_function(
    config: FunctionConfig, start: Checkpoint | None, memo: dict[str, Any]
) -> CheckedConfig:
    _, dataset = remembered_dataset(config, start, memo)
    if isinstance(config.task, Auto):
        config.task.chosen(dataset.info)
    with in_code_directory():
        config.trainer.model_copy(update={"arguments": {}}).bind("trainer", 2)
    # The directions that a reloaded task declared are not those of the function's metrics.
    objective = config.objective.model_copy(update={"declared": {}})
    return CheckedConfig(
        config.model_copy(update={"objective": objective}), start, dataset.fingerprint
    )
