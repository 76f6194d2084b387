"""Squared error on standardised labels, with errors reported in the labels' own units."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.errors import BadInput
from orchestrator.nets.outputs import scores_of
from orchestrator.nets.shapes import Shape, describe, first_of
from orchestrator.tasks.losses import shaped_like
from orchestrator.tasks.own import MeasuredTask
from orchestrator.tasks.pictures import scatter_picture
from orchestrator.tasks.task import TASKS, MeanLoss, Meter

# Errors are summed for several batches at once, up to this many outputs.
_PENDING_OUTPUTS = 1 << 14
_POINTS_TO_DRAW = 2000


@TASKS.register("regression")
class Regression(MeasuredTask):
    METRICS = ("loss", "mae", "rmse", "r2")

    def auto_size(self, info: DataInfo) -> int:
        if info.classes is not None:
            raise BadInput(
                "task: regression needs numbers as labels, and the data has classes. For a table "
                "or arrays whose labels are numbers, add data.task=regression."
            )
        label = info.preprocessing.label
        return len(label.mean) if label else 1

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        if info.preprocessing.label and first_of(shape) != (self.auto_size(info),):
            raise BadInput(
                f"model.layers: the output is {describe(shape)}, but {self.auto_size(info)} "
                "value(s) are needed. End the network with {type: fc, nop: auto} on a flat input."
            )

    def start(self, model: nn.Module, training: bool) -> Meter:
        return self.measured(model, training, RegressionMeter)

    def artifacts(
        self, model: nn.Module, dataset: Dataset, device: torch.device
    ) -> dict[str, bytes]:
        pairs = torch.cat(
            [
                torch.stack(_compared(model, batch)[:2], 1)[..., 0].cpu()
                for batch in dataset.val.eval_batches(256, device)
            ]
        )
        pairs, label = pairs[:: len(pairs) // _POINTS_TO_DRAW + 1], dataset.info.preprocessing.label
        if label:
            pairs = pairs.double() * label.std[0] + label.mean[0]
        name = label.names[0] if label else "label"
        return {"predictions.png": scatter_picture(pairs.numpy(), name)}


def _compared(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs, targets, and the size of their unit in the labels' own, each N,K."""
    given = scores_of(model(batch.inputs)).float()
    outputs = given.reshape(len(given), -1)
    if isinstance(batch.targets, list):
        return outputs, batch.targets[0], batch.targets[1]
    if not batch.targets.is_floating_point() or batch.targets.numel() != outputs.numel():
        raise BadInput(
            f"task: regression needs a float label for each of the model's {outputs.shape[1]} "
            f"output(s), but a batch has {batch.targets.dtype} shaped {list(batch.targets.shape)}."
        )
    targets = shaped_like(batch.targets.float(), given)
    return outputs, targets.reshape_as(outputs), torch.ones_like(outputs)


class RegressionMeter(Meter):
    def __init__(self, model: nn.Module) -> None:
        self._model, self._loss = model, MeanLoss()
        self._pending: list[tuple[Tensor, Tensor, Tensor]] = []
        self._sums = torch.zeros((), dtype=torch.float64)

    def measure(self, batch: Batch, memory: None) -> tuple[Tensor, Any]:
        outputs, targets, units = _compared(self._model, batch)
        return F.mse_loss(outputs, targets), (outputs.detach(), targets, units)

    def count(self, loss: Tensor, record: Any) -> None:
        if len(self._pending) * record[0].numel() > _PENDING_OUTPUTS:
            self._fold()
        self._pending.append(record)
        self._loss.add(loss, record[0].shape[0])

    def result(self) -> dict[str, float]:
        self._fold()
        absolute, squared, mean, mean_square = self._sums / self._loss.totals()[1]
        variance = mean_square - mean**2
        explained = torch.where(variance > 1e-12 * mean_square, 1 - squared / variance, torch.nan)
        return {
            "loss": self._loss.value(),
            "mae": absolute.mean().item(),
            "rmse": squared.mean().sqrt().item(),
            "r2": explained.nanmean().item(),
        }

    def totals(self) -> Any:
        self._fold()
        return {"loss": self._loss.totals(), "sums": self._sums}

    def merge(self, totals: Any) -> None:
        self._loss.merge(totals["loss"])
        self._sums = self._sums + totals["sums"]

    def _fold(self) -> None:
        if not self._pending:
            return
        parts = zip(*self._pending, strict=True)
        outputs, targets, units = (torch.cat(part).cpu().double() for part in parts)
        self._pending = []
        errors, targets = (outputs - targets) * units, targets * units
        terms = torch.stack([errors.abs(), errors**2, targets, targets**2])
        # In order, so that the sums do not depend on when this is called.
        terms[:, 0] += self._sums
        self._sums = terms.cumsum(1)[:, -1].clone()
