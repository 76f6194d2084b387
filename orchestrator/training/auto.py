"""Classification if the data has classes, and regression if its labels are numbers."""

import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.nets.shapes import Shape
from orchestrator.training.classification import Classification, scorer
from orchestrator.training.measures import MeasuredTask
from orchestrator.training.regression import Regression
from orchestrator.training.task import TASKS, Pass, Task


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

    def start(self, model: nn.Module, training: bool) -> Pass:
        scores = model if self.loss else scorer(model)
        return self.measured(scores, lambda scores: _AutoPass(scores, training))

    def artifacts(
        self, model: nn.Module, dataset: Dataset, device: torch.device
    ) -> dict[str, bytes]:
        return self.chosen(dataset.info).artifacts(model, dataset, device)


class _AutoPass(Pass):
    """A pass sees only batches, in which scaled labels come with their unit."""

    def __init__(self, model: nn.Module, training: bool) -> None:
        self._model, self._training = model, training
        self._pass: Pass | None = None

    def step(self, batch: Batch) -> Tensor:
        if self._pass is None:
            self._pass = _chosen(isinstance(batch.targets, list)).start(self._model, self._training)
        return self._pass.step(batch)

    def result(self) -> dict[str, float]:
        assert self._pass is not None
        return self._pass.result()
