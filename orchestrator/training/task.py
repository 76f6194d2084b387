"""A task turns a model and a batch into a loss, and a pass over a split into metrics."""

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar

import torch
from pydantic import PlainValidator, SerializeAsAny
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.nets.shapes import Shape
from orchestrator.schema import Config, Kinds


class Pass(ABC):
    """One trip through a split. It holds whatever carries from one batch to the next."""

    @abstractmethod
    def step(self, batch: Batch) -> Tensor:
        """The batch's mean loss. It must not wait for the GPU."""

    @abstractmethod
    def result(self) -> dict[str, float]:
        """`loss` and the task's other metrics, with each example counted once."""


class Task(Config):
    # Recorded with the prefixes train_, val_ and test_.
    METRICS: ClassVar[tuple[str, ...]] = ("loss",)

    name: str

    @property
    def metric_names(self) -> tuple[str, ...]:
        return self.METRICS

    @abstractmethod
    def auto_size(self, info: DataInfo) -> int | None:
        """What `nop: auto` stands for. Refuses data that the task cannot use."""

    @abstractmethod
    def check_output(self, shape: Shape, info: DataInfo) -> None:
        """Refuses a network whose output does not fit."""

    def check_model(self, model: nn.Module, info: DataInfo) -> None:
        """Refuses a model for what only running it can show."""

    @abstractmethod
    def start(self, model: nn.Module, training: bool) -> Pass: ...

    def artifacts(
        self, model: nn.Module, dataset: Dataset, device: torch.device
    ) -> dict[str, bytes]:
        """Files that show what the finished model does, by name."""
        return {}


TASKS: Kinds[Task] = Kinds("task", "name", __package__)
AnyTask = Annotated[SerializeAsAny[Task], PlainValidator(TASKS.validate)]


class MeanLoss:
    """The mean of batch losses, weighted by their sizes and summed on the device."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._sizes: list[int] = []
        self._total: Tensor | float = 0.0
        self.count = 0

    def add(self, loss: Tensor, size: int) -> Tensor:
        self._losses.append(loss.detach())
        self._sizes.append(size)
        self.count += size
        if len(self._losses) >= 1024:
            self._fold()
        return loss

    def value(self) -> float:
        self._fold()
        return float(self._total) / self.count

    def _fold(self) -> None:
        if self._losses:
            losses = torch.stack(self._losses).double()
            self._total = self._total + losses @ losses.new_tensor(self._sizes)
            self._losses, self._sizes = [], []
