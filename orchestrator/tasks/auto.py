"""Classification if the data has classes, and regression if its labels are numbers."""

from torch import nn

from orchestrator.data.dataset import DataInfo, Dataset
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.tasks.classification import Classification, ClassWeights
from orchestrator.tasks.multi_label import MultiLabel
from orchestrator.tasks.own import MeasuredTask
from orchestrator.tasks.regression import Regression
from orchestrator.tasks.task import TASKS, Meter, Task


@TASKS.register("auto")
class Auto(MeasuredTask):
    METRICS = tuple(dict.fromkeys(Classification.METRICS + Regression.METRICS + MultiLabel.METRICS))

    class_weights: ClassWeights | None = None

    def chosen(self, info: DataInfo) -> Task:
        tree = self.to_tree()
        if info.preprocessing.has_label_sets:
            if tree.pop("class_weights") is not None:
                raise BadInput("task.class_weights: they are for one label in each row.")
            return MultiLabel.parse(tree | {"name": "multi_label"}, "task")
        if info.classes is not None or not (
            info.preprocessing.label or info.preprocessing.name == "as_given"
        ):
            return Classification.parse(tree | {"name": "classification"}, "task")
        if tree.pop("class_weights") is not None:
            raise BadInput("task.class_weights: the labels are numbers, and not classes.")
        return Regression.parse(tree | {"name": "regression"}, "task")

    def for_data(self, dataset: Dataset) -> Task:
        return self.chosen(dataset.info).for_data(dataset)

    def auto_size(self, info: DataInfo) -> int | None:
        return self.chosen(info).auto_size(info)

    def check_learnable(self, info: DataInfo) -> None:
        self.chosen(info).check_learnable(info)

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        self.chosen(info).check_output(shape, info)

    def start(self, model: nn.Module, training: bool) -> Meter:
        raise NotImplementedError("Start the task that `for_data` gives.")
