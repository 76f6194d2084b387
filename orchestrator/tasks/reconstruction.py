"""Autoencoding: the mean squared error between the output and the standardised input."""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.data.preprocessing import Standardise
from orchestrator.errors import BadInput
from orchestrator.nets.outputs import scores_of
from orchestrator.nets.shapes import Shape, describe, first_of
from orchestrator.tasks.own import MeasuredTask
from orchestrator.tasks.pictures import reconstruction_picture
from orchestrator.tasks.task import TASKS, MeanLoss, Meter


@TASKS.register("reconstruction")
class Reconstruction(MeasuredTask):
    def auto_size(self, info: DataInfo) -> int:
        if isinstance(info.shape, list):
            raise BadInput("task: reconstruction needs data with one input.")
        return math.prod(info.shape)

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        if first_of(shape) not in (info.shape, (self.auto_size(info),)):
            raise BadInput(
                f"model.layers: the output is {describe(shape)}, but reconstruction needs "
                f"{describe(info.shape)}, or its {self.auto_size(info)} values flat."
            )

    def start(self, model: nn.Module, training: bool) -> Meter:
        return self.measured(model, training, ReconstructionMeter)

    def expected(self, batch: Batch) -> Tensor:
        return cast(Tensor, batch.inputs)

    def artifacts(
        self, model: nn.Module, dataset: Dataset, device: torch.device
    ) -> dict[str, bytes]:
        inputs = next(dataset.val.eval_batches(256, device)).inputs
        scale = dataset.info.preprocessing
        if inputs.dim() != 4 or not isinstance(scale, Standardise):
            return {}
        inputs = inputs[:: max(len(inputs) // 12, 1)][:12]
        outputs = scores_of(model(inputs)).reshape(inputs.shape)
        pairs = torch.stack([inputs, outputs]).cpu().movedim(2, -1)
        raw = pairs * torch.tensor(scale.std) + torch.tensor(scale.mean)
        return {"reconstructions.png": reconstruction_picture(raw.numpy())}


class ReconstructionMeter(Meter):
    def __init__(self, model: nn.Module) -> None:
        self._model, self._loss = model, MeanLoss()

    def measure(self, batch: Batch, memory: None) -> tuple[Tensor, int]:
        output = scores_of(self._model(batch.inputs)).float().reshape(batch.inputs.shape)
        return F.mse_loss(output, batch.inputs), len(output)

    def count(self, loss: Tensor, record: int) -> None:
        self._loss.add(loss, record)

    def result(self) -> dict[str, float]:
        return {"loss": self._loss.value()}

    def totals(self) -> Any:
        return self._loss.totals()

    def merge(self, totals: Any) -> None:
        self._loss.merge(totals)
