"""Any number of classes for each example: binary cross-entropy, with micro and macro F1."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo
from orchestrator.errors import BadInput
from orchestrator.tasks.classification import macro_f1
from orchestrator.tasks.own import MeasuredTask
from orchestrator.tasks.task import TASKS, MeanLoss, Meter


@TASKS.register("multi_label")
class MultiLabel(MeasuredTask):
    METRICS = ("loss", "micro_f1", "macro_f1")

    def auto_size(self, info: DataInfo) -> int:
        if not (info.classes and info.preprocessing.has_label_sets):
            raise BadInput(
                "task: multi_label needs +exp=finetune_text, with lists as labels or with "
                "data.label_separator."
            )
        return len(info.classes)

    def start(self, model: nn.Module, training: bool) -> Meter:
        return self.measured(model, training, _MultiLabelMeter)


class _MultiLabelMeter(Meter):
    """A class is predicted if its probability is above a half."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._mean = model, MeanLoss()
        # For each class, its hits and how often it is predicted or true.
        self._counts = torch.zeros(2, 1, dtype=torch.long)
        self._pending: list[Tensor] = []

    def measure(self, batch: Batch, memory: None) -> tuple[Tensor, Any]:
        scores = self._model(batch.inputs).float()
        predicted, true = (scores > 0).long(), batch.targets.long()
        counts = torch.stack([(predicted * true).sum(0), (predicted + true).sum(0)])
        return F.binary_cross_entropy_with_logits(scores, batch.targets), (counts, batch.size)

    def count(self, loss: Tensor, record: Any) -> None:
        counts, size = record
        self._pending = [sum(self._pending, counts)]
        self._mean.add(loss, size)

    def result(self) -> dict[str, float]:
        counts = self.totals()["counts"]
        micro, macro = (float(macro_f1(c)) for c in (counts.sum(1, keepdim=True), counts))
        return {"loss": self._mean.value(), "micro_f1": micro, "macro_f1": macro}

    def totals(self) -> Any:
        counts = sum((part.cpu() for part in self._pending), self._counts)
        return {"loss": self._mean.totals(), "counts": counts}

    def merge(self, totals: Any) -> None:
        self._mean.merge(totals["loss"])
        self._counts = self._counts + totals["counts"]
