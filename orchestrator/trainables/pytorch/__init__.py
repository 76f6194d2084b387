"""What the built-in loop and a training function share: the config's sections, and its data."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from orchestrator.config.model import ready_made_key
from orchestrator.config.space import label
from orchestrator.run.recorder import Recorder
from orchestrator.run.stored import StoredRun
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trainables.interface import Basis, Trainable
from orchestrator.trainables.pytorch.basis import basis_of
from orchestrator.trees import TARGET, Tree

if TYPE_CHECKING:
    from orchestrator.config.composer import Composer
    from orchestrator.config.run import RunConfig
    from orchestrator.data.dataset import Dataset


class PyTorchTrainable(Trainable):
    SAVES_CHECKPOINTS = NEEDS_PYTORCH = CAN_FOLD = True

    def is_asked_for(self, given: Sequence[str | Tree], config_dirs: Sequence[Path]) -> bool:
        """They have the default's composer, which needs no asking."""
        return False

    def composer(self, config_dirs: Sequence[Path]) -> "Composer":
        from orchestrator.config.composer import Composer

        return Composer(config_dirs)

    def state_layout(self, checked: Any) -> object:
        config = checked.config
        data = config.data.model_dump(exclude={"augment"})
        return super().state_layout(checked), data, config.optim.name, config.reload

    def basis(self, run: StoredRun) -> Basis | None:
        return basis_of(run)

    def facts(self, config: Tree) -> dict[str, str]:
        model, data = config.get("model") or {}, config.get("data") or {}
        named = model.get(TARGET) or model.get(ready_made_key(model))
        options = {k: data[k] for k in ("path", "test_path", "label", "limit") if data.get(k)}
        return {
            **({"Model": str(named)} if named else {}),
            **self.own_facts(config),
            "Data": f"{data.get(TARGET) or data.get('name')} {label(options)}".strip(),
        }

    def own_facts(self, config: Tree) -> dict[str, str]:
        return {}


def config_of(run: Recorder) -> "RunConfig":
    return cast("RunConfig", run.config)


def unchanged_dataset(run: StoredRun, config: "RunConfig") -> "Dataset":
    """Refuses data that is not what the run began with."""
    from orchestrator.trainables.builtin.build import load_dataset

    start = Checkpoint.open(run.folder.start_path) if config.reload else None
    return load_dataset(config, start, run.record.data_fingerprint)
