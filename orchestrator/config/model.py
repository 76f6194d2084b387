"""What any `model` section answers for itself. Importing this needs no PyTorch."""

from abc import abstractmethod
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainValidator, SerializeAsAny

from orchestrator.errors import BadInput
from orchestrator.features import READY_MADE_MODELS
from orchestrator.schema import Config
from orchestrator.trees import TARGET, Tree

if TYPE_CHECKING:
    from orchestrator.data.dataset import DataInfo
    from orchestrator.nets.network import Network
    from orchestrator.store.checkpoints import Checkpoint

_LAYERS = "orchestrator.trainables.builtin.layers:LayersSection"


class ModelSection(Config):
    """`run` is the `RunConfig` that holds the section, which is why it has no type here."""

    @classmethod
    def names_path(cls, name: object, base: str) -> bool:
        """Whether the name of a ready-made model is a path, as seen from the folder `base`."""
        return False

    @classmethod
    def pinned(cls, tree: Tree) -> Tree:
        """A run's whole config, with all settled that could later mean another model."""
        return tree

    @classmethod
    def import_libraries(cls) -> None:
        """Those that building the model takes, so that workers can share them."""

    def check(self, run: Any) -> None:
        """Raises a `ValueError` if another section cannot go with this one."""

    @abstractmethod
    def network_to_run(self, run: Any, info: "DataInfo", start: "Checkpoint | None") -> "Network":
        """New weights come from PyTorch's global RNG. The caller loads those of `start`."""

    def tuned(self, run: Any, network: "Network") -> Any:
        """The run, with what this model adds to its `optim` and `train`."""
        return run

    @abstractmethod
    def stored_network(self, info: "DataInfo", checkpoint: "Checkpoint") -> "Network":
        """With the checkpoint's weights."""

    @classmethod
    def export(
        cls, checkpoint: "Checkpoint", output: Path, format: str, surgery: list[str], limit: float
    ) -> dict[str, float] | None:
        """Writes the model, and gives how far each step moved its outputs, up to the `limit`.

        None leaves the writing to `api.exporting`. `surgery` has the flags that ask for any.
        """
        if format in READY_MADE_MODELS:
            raise BadInput(
                f"--format {format}: only a model that began as model.{format} can be written so."
            )
        return None


def ready_made_key(section: object) -> str | None:
    """The key by which the section names a ready-made model, if it does."""
    if not isinstance(section, dict) or TARGET in section:
        return None
    return next((key for key in READY_MADE_MODELS if key in section), None)


def section_class(section: object) -> type[ModelSection]:
    if isinstance(section, ModelSection):
        return type(section)
    key = ready_made_key(section)
    found: type[ModelSection] = resolve_name(READY_MADE_MODELS[key] if key else _LAYERS)
    return found


AnyModel = Annotated[
    SerializeAsAny[ModelSection],
    PlainValidator(lambda given: section_class(given).model_validate(given)),
]
