"""First layers that are fitted to the training data once, before training begins."""

from abc import abstractmethod
from collections.abc import Iterable

from torch import Tensor, nn

from orchestrator.nets.spec import Site


class FittedLayer(nn.Module):
    @abstractmethod
    def fit(self, batches: Iterable[Tensor]) -> None:
        """Takes as many of the shuffled training inputs as it needs."""

    def neutral_state(self) -> dict[str, Tensor]:
        """If it extends a plainer layer: its further state, at values that change no output."""
        return {}


def completed(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of a model with a plainer first layer, so that they fit this one."""
    name, first = next(model.named_children(), ("", None))
    if not isinstance(first, FittedLayer) or f"{name}.weight" not in weights:
        return weights
    further = {f"{name}.{key}": value.cpu() for key, value in first.neutral_state().items()}
    return weights if further.keys() & weights.keys() else weights | further


def require_first(site: Site, name: str) -> None:
    if site.path != "model.layers.0":
        site.fail(f"{name} is fitted to the data itself, so it must be the first layer.")
