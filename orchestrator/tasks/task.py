"""A task turns a model and a batch into a loss, and its meter turns a split into metrics."""

import math
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import PlainValidator, SerializeAsAny
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.data.shards import Shard
from orchestrator.nets.shapes import Shape
from orchestrator.schema import Config, ConfigRegistry


class Meter(ABC):
    """Runs the model on a split's batches, and counts its metrics as it goes.

    `measure` is the part that a CUDA graph replays, so it changes nothing in Python and never
    waits for the GPU. Whatever has to be remembered goes through its record to `count`.
    """

    # Its state belongs to the pass over the data, and so outlasts a report.
    RECURRENT: ClassVar[bool] = False
    # The size of an evaluation batch, if the metrics depend on it.
    rows: int | None = None
    # Why `measure` cannot be replayed, if it cannot.
    obstacle: str | None = None
    # The objects of the user's that `measure` calls, which the next meter makes anew.
    instances: tuple[Any, ...] = ()

    def memory(self) -> Any:
        """What the next batch goes on from, such as recurrent state. It is asked once for each."""
        return None

    @abstractmethod
    def measure(self, batch: Batch, memory: Any) -> tuple[Tensor, Any]:
        """The batch's mean loss, and a record of detached tensors."""

    @abstractmethod
    def count(self, loss: Tensor, record: Any) -> None: ...

    def step(self, batch: Batch) -> Tensor:
        loss, record = self.measure(batch, self.memory())
        self.count(loss.detach(), record)
        return loss

    def divisor(self, batch: Batch) -> Tensor | int:
        """What that mean divides by, so that several batches can be weighed into one."""
        return batch.size

    @property
    def divides_by_examples(self) -> bool:
        """Then workers know their shares of a step without asking each other."""
        return type(self).divisor is Meter.divisor

    def end_pass(self) -> None:  # noqa: B027
        """Training has come to the end of the data."""

    @abstractmethod
    def result(self) -> dict[str, float]:
        """`loss` and the task's other metrics, with each example counted once."""

    @abstractmethod
    def totals(self) -> Any:
        """What it has counted so far, as plain data on the CPU. Asking changes no result."""

    @abstractmethod
    def merge(self, totals: Any) -> None:
        """Counts the examples of another meter too: another worker's, or one that was cut short."""

    def state_dict(self) -> Any:
        """What else the next batch depends on, such as recurrent state."""
        return None

    def load_state_dict(self, states: list[Any], shard: Shard) -> None:  # noqa: B027
        """Given every worker's. There may have been more of them, or fewer."""


class Task(Config):
    # Recorded with the prefixes train_, val_ and test_.
    METRICS: ClassVar[tuple[str, ...]] = ("loss",)

    name: str

    @property
    def metric_names(self) -> tuple[str, ...]:
        return self.METRICS

    def declared_directions(self) -> dict[str, Literal["min", "max"]]:
        """Which way is better, for the metrics that say so themselves."""
        return {}

    def for_data(self, dataset: Dataset) -> "Task":
        """The task that trains, once all that depends on the data is settled."""
        return self

    @abstractmethod
    def auto_size(self, info: DataInfo) -> int | None:
        """What `nop: auto` stands for. Refuses data that the task cannot use."""

    def check_learnable(self, info: DataInfo) -> None:
        """Refuses data that may be scored, but not trained on."""

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        """Refuses a network whose output does not fit."""

    def check_model(self, model: nn.Module, info: DataInfo) -> None:
        """Refuses a model for what only running it can show."""

    @abstractmethod
    def start(self, model: nn.Module, training: bool) -> Meter: ...

    def artifacts(
        self, model: nn.Module, dataset: Dataset, device: torch.device
    ) -> dict[str, bytes]:
        """Files that show what the finished model does, by name."""
        return {}


TASKS: ConfigRegistry[Task] = ConfigRegistry("task", "name", __package__)
AnyTask = Annotated[SerializeAsAny[Task], PlainValidator(TASKS.validate)]


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


class MeanLoss:
    """The mean of batch means, each weighed by its divisor. It seldom waits for the GPU."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Any]] = []
        self._total: float = 0.0
        self._divisor: float = 0

    def add(self, loss: Tensor, divisor: Tensor | int) -> None:
        self._pending.append((loss, divisor))
        if len(self._pending) >= 1024:
            self.totals()

    def value(self) -> float:
        total, divisor = self.totals()
        return total / divisor if divisor else math.nan

    def totals(self) -> tuple[float, float]:
        if self._pending:
            losses, divisors = zip(*self._pending, strict=True)
            if all(isinstance(divisor, Tensor) for divisor in divisors):
                divisors = tuple(torch.stack(divisors).tolist())
            # One by one, so that the sum does not depend on when this is called.
            for loss, divisor in zip(torch.stack(losses).tolist(), divisors, strict=True):
                self._total += loss * float(divisor)
                self._divisor += float(divisor)
            self._pending = []
        return self._total, self._divisor

    def merge(self, totals: tuple[float, float]) -> None:
        total, divisor = self.totals()
        self._total, self._divisor = total + totals[0], divisor + totals[1]
