"""First layers that are fitted to the training data once, before training begins."""

from abc import abstractmethod
from collections.abc import Iterable

from torch import Tensor, nn

from orchestrator.nets.spec import Site


class FittedLayer(nn.Module):
    @abstractmethod
    def fit(self, batches: Iterable[Tensor]) -> None:
        """Takes as many of the shuffled training inputs as it needs."""


def require_first(site: Site, name: str) -> None:
    if site.path != "model.layers.0":
        site.fail(f"{name} is fitted to the data itself, so it must be the first layer.")
