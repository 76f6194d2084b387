"""A training function of the user's, which reports its own epochs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from orchestrator.config.trial import TrialConfig
from orchestrator.run.runner import Runner
from orchestrator.run.stored import StoredRun
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.paths import AnyPath
from orchestrator.trainables import TRAINABLES
from orchestrator.trainables.interface import CheckedConfig, Show
from orchestrator.trainables.pytorch import PyTorchTrainable, unchanged_dataset
from orchestrator.trees import TARGET, Tree


@TRAINABLES.register("trainer")
class Function(PyTorchTrainable):
    NOUN = "a training function"
    READS_ANY_KEY = MAY_EXIT = True

    def config_class(self) -> type[TrialConfig]:
        from orchestrator.trainables.function.config import FunctionConfig

        return FunctionConfig

    def runner_class(self) -> type[Runner]:
        from orchestrator.trainables.function.runner import FunctionRunner

        return FunctionRunner

    def check(
        self, config: Any, start: Checkpoint | None, memo: dict[str, Any] | None = None
    ) -> CheckedConfig:
        from orchestrator.trainables.function.config import check_function

        return check_function(config, start, {} if memo is None else memo)

    def describe(self, checked: Any, configs: Callable[[], Sequence[Any]], show: Show) -> Tree:
        show(f"Trainer: {checked.config.trainer.target}, which builds its own models")
        return super().describe(checked, configs, show)

    def stacking_obstacle(self, checked: Any) -> str | None:
        return "trainer is set"

    def check_resume(self, run: StoredRun, config: Any) -> Iterable[str]:
        unchanged_dataset(run, config)
        return ()

    def saved_state(self, checkpoint: Checkpoint) -> Any:
        from orchestrator.trainables.function.runner import reported_state

        return reported_state(checkpoint)

    def why_no_model(self, path: AnyPath) -> str:
        from orchestrator.trainables.function.config import ONLY_IT_KNOWS_ITS_MODELS

        return f"{path}: {ONLY_IT_KNOWS_ITS_MODELS}"

    def own_facts(self, config: Tree) -> dict[str, str]:
        target = config["trainer"].get(TARGET)
        return {"Training function": str(target)} if target else {}
