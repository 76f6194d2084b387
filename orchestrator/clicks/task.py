"""Click prediction: log loss and the area under the ROC curve."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.clicks.data.log import ClickPreprocessing
from orchestrator.clicks.id_index import Rows
from orchestrator.clicks.layers import Lookup, lookups_for, tables_of, without_sigmoid
from orchestrator.clicks.sparse_table import Floats, SparseTable
from orchestrator.data.dataset import Batch, DataInfo
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape, describe
from orchestrator.tasks.task import TASKS, Meter, Task


@TASKS.register("click")
class Click(Task):
    METRICS = ("loss", "auc")

    def auto_size(self, info: DataInfo) -> int:
        if not isinstance(info.preprocessing, ClickPreprocessing):
            raise BadInput("task: click needs click logs. Use data=clicks, or another task.")
        return 1

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        if shape != (1,):
            raise BadInput(
                f"model.layers: the output is {describe(shape)}, but one score is needed. "
                "End the network with {type: fc, nop: auto} and {type: sigmoid}."
            )

    def start(self, model: nn.Module, training: bool) -> Meter:
        return TableTrainingMeter(model) if training else ClickMeter(model)


def click_metrics(clicked: Floats, passed: Floats) -> dict[str, float]:
    """From the logits of the examples with and without a click. Ties count half in the AUC."""
    with np.errstate(invalid="ignore"):
        total = sum(np.logaddexp(0, x).sum(dtype=np.float64) for x in (-clicked, passed))
    clicked, passed = np.sort(clicked), np.sort(passed)
    below = passed.searchsorted(clicked, "left").sum() + passed.searchsorted(clicked, "right").sum()
    pairs = len(clicked) * len(passed)
    return {
        "loss": float(total) / (len(clicked) + len(passed)),
        "auc": int(below) / (2 * pairs) if pairs else math.nan,
    }


class ClickMeter(Meter):
    """Changes no table. It keeps four bytes of each example, for an exact AUC."""

    obstacle = "a click model's tables are on the host"

    def __init__(self, model: nn.Module) -> None:
        self._model = without_sigmoid(model)
        self._clicked, self._passed = bytearray(), bytearray()

    def measure(self, batch: Batch, memory: None) -> tuple[Tensor, Any]:
        logits = self._model(batch.inputs).float().squeeze(1)
        loss = F.binary_cross_entropy_with_logits(logits, batch.targets)
        return loss, (logits.detach(), batch.targets)

    def count(self, loss: Tensor, record: Any) -> None:
        scores, labels = (part.numpy(force=True) for part in record)
        clicked = labels > 0
        self._clicked += scores[clicked].tobytes()
        self._passed += scores[~clicked].tobytes()

    def logits(self) -> tuple[Floats, Floats]:
        return np.frombuffer(self._clicked, np.float32), np.frombuffer(self._passed, np.float32)

    def result(self) -> dict[str, float]:
        return click_metrics(*self.logits())

    def totals(self) -> Any:
        return [logits.copy() for logits in self.logits()]

    def merge(self, totals: Any) -> None:
        self._clicked += totals[0].tobytes()
        self._passed += totals[1].tobytes()


class TableTrainingMeter(ClickMeter):
    """Trains the tables in this process, as their gradients arrive."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._tables = tables_of(model)
        self._loss_scale = 1.0

    def measure(self, batch: Batch, memory: None) -> tuple[Tensor, Any]:
        lookups = lookups_for(self._tables, batch.inputs)
        for module, lookup in zip(self._tables, lookups, strict=True):
            rows = module.table.find_or_create(lookup.ids)
            values = module.feed(lookup, module.table.read(rows))
            values.register_hook(
                partial(self._update_rows, module.table, rows, lookup, batch.targets)
            )
        loss, record = super().measure(batch, memory)
        loss.register_hook(self._note_loss_scale)
        return loss, record

    def end_pass(self) -> None:
        for module in self._tables:
            module.table.end_epoch()

    def _note_loss_scale(self, gradient: Tensor) -> None:
        """Under fp16 the engine scales the loss up, and skips a step that overflows."""
        self._loss_scale = float(gradient)

    def _update_rows(
        self, table: SparseTable, rows: Rows, lookup: Lookup, labels: Tensor, gradients: Tensor
    ) -> None:
        if torch.isfinite(gradients.sum()):
            table.apply(rows, lookup.update(gradients / self._loss_scale, labels))
