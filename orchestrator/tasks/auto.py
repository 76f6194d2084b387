"""Classification if the data has classes, and regression if its labels are numbers."""

from torch import nn

from orchestrator.data.dataset import DataInfo, Dataset
from orchestrator.nets.shapes import Shape
from orchestrator.tasks.classification import Classification
from orchestrator.tasks.own import MeasuredTask
from orchestrator.tasks.regression import Regression
from orchestrator.tasks.task import TASKS, Meter, Task


@TASKS.register("auto")
class Auto(MeasuredTask):
    METRICS = tuple(dict.fromkeys(Classification.METRICS + Regression.METRICS))

    def chosen(self, info: DataInfo) -> Task:
        name = "classification" if info.preprocessing.label is None else "regression"
        return TASKS.validate(self.to_tree() | {"name": name})

    def for_data(self, dataset: Dataset) -> Task:
        return self.chosen(dataset.info).for_data(dataset)

    def auto_size(self, info: DataInfo) -> int | None:
        return self.chosen(info).auto_size(info)

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        self.chosen(info).check_output(shape, info)

    def start(self, model: nn.Module, training: bool) -> Meter:
        raise NotImplementedError("Start the task that `for_data` gives.")
