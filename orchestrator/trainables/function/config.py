"""The config of a run that a training function trains, and its check."""

from typing import Any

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
