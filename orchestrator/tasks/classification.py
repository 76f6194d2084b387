"""Cross-entropy, with top-1 and top-5 error."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape, describe
from orchestrator.schema import Fraction
from orchestrator.tasks.own import MeasuredTask
from orchestrator.tasks.pictures import confusion_picture
from orchestrator.tasks.task import TASKS, MeanLoss, Meter, released_tally

# Errors are counted for several batches at once, up to this many scores.
_PENDING_SCORES = 1 << 18


@TASKS.register("classification")
class Classification(MeasuredTask):
    METRICS = ("loss", "err1", "err5")

    # For training only, so that validation losses compare across settings.
    label_smoothing: Fraction = 0.0

    @model_validator(mode="after")
    def _smoothing_has_an_effect(self) -> Self:
        if self.loss and self.label_smoothing:
            raise ValueError(
                "label_smoothing is part of the built-in loss, which task.loss replaces."
            )
        return self

    def auto_size(self, info: DataInfo) -> int:
        if info.classes is None:
            raise BadInput(
                "task: classification needs class labels, and the data has none. "
                "Add labels (for a Dataset of your own, data.classes=N), or choose another task, "
                "such as +exp=autoencoder."
            )
        return len(info.classes)

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        classes = self.auto_size(info)
        if shape != (classes,):
            raise BadInput(
                f"model.layers: the output is {describe(shape)}, but {classes} scores are needed, "
                "one per class. End the network with {type: fc, nop: auto} on a flat input."
            )

    def start(self, model: nn.Module, training: bool) -> Meter:
        smoothing = self.label_smoothing * training
        # A loss of the user's own, such as NLLLoss, may count on the final softmax.
        scores = model if self.loss else scorer(model)
        return self.measured(scores, lambda scores: ClassificationMeter(scores, smoothing))

    def artifacts(
        self, model: nn.Module, dataset: Dataset, device: torch.device
    ) -> dict[str, bytes]:
        classes = dataset.info.classes or []
        if len(classes) > 1000:
            return {}
        counts = torch.zeros(len(classes) ** 2, dtype=torch.long, device=device)
        for inputs, targets in dataset.val.eval_batches(128, device):
            cells = targets * len(classes) + model(inputs).argmax(1)
            counts += torch.bincount(cells, minlength=len(counts))
        matrix = counts.view(len(classes), -1).cpu().numpy()
        return {"confusion_matrix.png": confusion_picture(matrix, classes)}


def scorer(model: nn.Module) -> nn.Module:
    """The model without a final softmax, so that it trains bit for bit the same either way."""
    if type(model) is not nn.Sequential or not len(model):
        return model
    *body, last = model
    if isinstance(last, nn.LogSoftmax | nn.Softmax):
        return _like(model, body)
    return model if (head := scorer(last)) is last else _like(model, [*body, head])


def _like(model: nn.Module, layers: list[nn.Module]) -> nn.Module:
    shortened = nn.Sequential(*layers)
    if model._compiled_call_impl is not None:
        shortened.compile()
    return shortened


def top_misses(scores: Tensor, targets: Tensor) -> Tensor:
    """How many targets are not first, and not in the first five. Examples are on axis -2."""
    first = scores.argmax(-1) == targets
    leading = scores.topk(min(5, scores.shape[-1]), sorted=False).indices
    in_five = first | (leading == targets.unsqueeze(-1)).any(-1)
    return torch.stack([(~first).sum(-1), (~in_five).sum(-1)], -1)


class ClassificationMeter(Meter):
    def __init__(self, model: nn.Module, label_smoothing: float) -> None:
        self._model, self._label_smoothing = model, label_smoothing
        self._loss = MeanLoss()
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._misses = torch.zeros(2, dtype=torch.long)

    def step(self, batch: Batch) -> Tensor:
        scores = self._model(batch.inputs).float()
        loss = F.cross_entropy(scores, batch.targets, label_smoothing=self._label_smoothing)
        if len(self._pending) * scores.numel() > _PENDING_SCORES:
            self._count_misses()
        self._pending.append((scores.detach(), batch.targets))
        return self._loss.add(loss, scores.shape[0])

    def result(self) -> dict[str, float]:
        self._count_misses()
        err1, err5 = (100 * misses / self._loss.count for misses in self._misses.tolist())
        return {"loss": self._loss.value(), "err1": err1, "err5": err5}

    def tally(self) -> Any:
        self._count_misses()
        return {"loss": self._loss.tally(), "misses": self._misses.cpu()}

    def add(self, tally: Any) -> None:
        tally = released_tally(tally)
        self._loss.add_tally(tally["loss"])
        self._misses = self._misses.cpu() + tally["misses"]

    def _count_misses(self) -> None:
        if self._pending:
            scores, targets = map(torch.cat, zip(*self._pending, strict=True))
            self._pending = []
            self._misses = top_misses(scores, targets) + self._misses.to(scores.device)
