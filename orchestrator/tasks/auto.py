"""Classification if the data has classes, and regression if its labels are numbers."""

from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.nets.shapes import Shape
from orchestrator.tasks.classification import Classification, scorer
from orchestrator.tasks.own import MeasuredTask
from orchestrator.tasks.regression import Regression
from orchestrator.tasks.task import TASKS, Meter, Task


def _chosen(regression: bool) -> Task:
    return Regression(name="regression") if regression else Classification(name="classification")


@TASKS.register("auto")
class Auto(MeasuredTask):
    METRICS = tuple(dict.fromkeys(Classification.METRICS + Regression.METRICS))

    @staticmethod
    def chosen(info: DataInfo) -> Task:
        return _chosen(info.preprocessing.label is not None)

    def auto_size(self, info: DataInfo) -> int | None:
        return self.chosen(info).auto_size(info)

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        self.chosen(info).check_output(shape, info)

    def start(self, model: nn.Module, training: bool) -> Meter:
        scores = model if self.loss else scorer(model)
        return self.measured(scores, lambda scores: _AutoMeter(scores, training))

    def artifacts(
        self, model: nn.Module, dataset: Dataset, device: torch.device
    ) -> dict[str, bytes]:
        return self.chosen(dataset.info).artifacts(model, dataset, device)


class _AutoMeter(Meter):
    """A pass sees only batches, in which scaled labels come with their unit."""

    def __init__(self, model: nn.Module, training: bool) -> None:
        self._model, self._training = model, training
        self._meter: Meter | None = None
        self._regression = False

    def step(self, batch: Batch) -> Tensor:
        return self._of(isinstance(batch.targets, list)).step(batch)

    def result(self) -> dict[str, float]:
        assert self._meter is not None
        return self._meter.result()

    def tally(self) -> Any:
        return self._meter and {"regression": self._regression, "tally": self._meter.tally()}

    def add(self, tally: Any) -> None:
        if tally:
            self._of(tally["regression"]).add(tally["tally"])

    def _of(self, regression: bool) -> Meter:
        if self._meter is None:
            self._regression = regression
            self._meter = _chosen(regression).start(self._model, self._training)
        return self._meter
