"""The built-in loop, which trains the config's model on the config's data."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from orchestrator.config.model import section_class
from orchestrator.config.trial import TrialConfig
from orchestrator.run.runner import Runner
from orchestrator.run.stored import StoredRun
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trainables import DEFAULT, TRAINABLES
from orchestrator.trainables.interface import CheckedConfig, Show
from orchestrator.trainables.pytorch import PyTorchTrainable, unchanged_dataset
from orchestrator.trees import TARGET, Tree
from orchestrator.usercode.bundle import users_targets


@TRAINABLES.register(DEFAULT)
class BuiltInLoop(PyTorchTrainable):
    NOUN = "the built-in loop"
    HAS_MODEL = ALWAYS_PAUSES = IS_REUSABLE = SHOWS_PROGRESS = True

    def config_class(self) -> type[TrialConfig]:
        from orchestrator.config.run import RunConfig

        return RunConfig

    def runner_class(self) -> type[Runner]:
        from orchestrator.trainables.builtin.runner import BuiltIn

        return BuiltIn

    def import_libraries(self, config: Tree) -> None:
        super().import_libraries(config)
        section_class(config.get("model")).import_libraries()

    def check(
        self, config: Any, start: Checkpoint | None, memo: dict[str, Any] | None = None
    ) -> CheckedConfig:
        from orchestrator.trainables.builtin.build import check_config

        return check_config(config, start, memo)

    def describe(self, checked: Any, configs: Callable[[], Sequence[Any]], show: Show) -> Tree:
        from orchestrator.trainables.builtin.describing import describe_network

        return describe_network(checked, show)

    def stacking_obstacle(self, checked: Any) -> str | None:
        from orchestrator.trainables.builtin.stacking import obstacle

        return obstacle(checked)

    def stacked_runner_class(self) -> type[Runner]:
        from orchestrator.trainables.builtin.stacked import Stacked

        return Stacked

    def shares_process(self, config: Any) -> bool:
        """The compiler's state is the whole process's, as is much that the user's code may use."""
        return not (config.train.compile or users_targets(config.to_tree()))

    def state_layout(self, checked: Any) -> object:
        weights = checked.network.module.state_dict()
        return super().state_layout(checked), [(name, w.shape) for name, w in weights.items()]

    def check_resume(self, run: StoredRun, config: Any) -> Iterable[str]:
        from orchestrator.trainables.builtin.extending import what_extension_does

        return what_extension_does(run, config, unchanged_dataset(run, config).train)

    def own_facts(self, config: Tree) -> dict[str, str]:
        model = config.get("model") or {}
        if model.get(TARGET) or not (layers := model.get("layers")):
            return {}
        types = (str(layer.get("type")) for layer in layers if isinstance(layer, dict))
        return {"Model": ", ".join(types)}
