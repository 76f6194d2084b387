"""Cross-entropy, with top-1 and top-5 error and macro F1."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor, nn

from orchestrator.cuda import upload
from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.data.own.examples import IGNORED
from orchestrator.data.own.splits import OwnSplit
from orchestrator.errors import BadInput, suggest
from orchestrator.nets.compiling import compile_in_place, is_compiled
from orchestrator.nets.outputs import scores_of
from orchestrator.nets.shapes import Shape, describe, first_of
from orchestrator.schema import Fraction, NonNegative, Text
from orchestrator.tasks.losses import ClassLoss
from orchestrator.tasks.own import MeasuredTask
from orchestrator.tasks.pictures import confusion_picture
from orchestrator.tasks.task import TASKS, MeanLoss, Meter, device_of

# Errors are counted for several batches at once, up to this many scores.
_PENDING_SCORES = 1 << 18

ClassWeights: TypeAlias = list[NonNegative] | dict[Text, NonNegative] | Literal["balanced"]


@TASKS.register("classification")
class Classification(MeasuredTask):
    METRICS = ("loss", "err1", "err5", "macro_f1")

    # For training only, so that validation losses compare across settings.
    label_smoothing: Fraction = 0.0
    class_weights: ClassWeights | None = None
    # Once the data is known: one weight for each class, and whether a label can be IGNORED.
    _weights: list[float] | None = None
    _may_ignore: bool = False

    @model_validator(mode="after")
    def _options_have_an_effect(self) -> Self:
        for key in ("label_smoothing", "class_weights"):
            if self.loss and getattr(self, key):
                raise ValueError(f"{key} is part of the built-in loss, which task.loss replaces.")
        return self

    @property
    def leaves_loss_to_model(self) -> bool:
        return not (self.loss or self.label_smoothing or self.class_weights)

    def for_data(self, dataset: Dataset) -> Self:
        task = self._copy_for(dataset)
        task._may_ignore = isinstance(dataset.train, OwnSplit)
        if self.class_weights == "balanced":
            task._weights = _balanced(dataset)
        else:
            task._weights = self._stated_weights(dataset.info.classes or [])
        return task

    def _stated_weights(self, classes: list[str]) -> list[float] | None:
        given = self.class_weights
        if given is None or given == "balanced":
            return None
        if isinstance(given, dict):
            if unknown := [name for name in given if name not in classes]:
                hint = suggest(unknown[0], classes)[:1000]
                raise BadInput(f"task.class_weights: there is no class '{unknown[0]}'. {hint}")
            given = [given.get(name, 1.0) for name in classes]
        if len(given) != len(classes) or not any(given):
            raise BadInput(
                f"task.class_weights: give {len(classes)} weights, not all 0, in the order of the "
                f"classes: {', '.join(classes[:20])}. Or give a mapping by name, or 'balanced'."
            )
        return given

    def auto_size(self, info: DataInfo) -> int:
        if info.classes is None:
            raise BadInput(
                "task: classification needs class labels, and the data has none. "
                "Add labels (for a Dataset of your own, data.classes=N), or choose another task, "
                "such as +exp=autoencoder."
            )
        self._stated_weights(info.classes)
        return len(info.classes)

    def check_learnable(self, info: DataInfo) -> None:
        # A loss of the user's own may tell two classes apart by one output.
        if info.classes and len(info.classes) == 1 and not self.loss:
            raise BadInput(
                f"data: the only class is '{info.classes[0]}', so every answer would be right. "
                "Classification needs at least two. For images, give as data.path the folder "
                "that holds a subfolder for each class."
            )

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        classes = self.auto_size(info)
        if first_of(shape) != (classes,):
            raise BadInput(
                f"model.layers: the output is {describe(shape)}, but {classes} scores are needed, "
                "one per class. End the network with {type: fc, nop: auto} on a flat input."
            )

    def start(self, model: nn.Module, training: bool) -> Meter:
        weight = torch.tensor(self._weights, device=device_of(model)) if self._weights else None
        loss = partial(
            F.cross_entropy, weight=weight, label_smoothing=self.label_smoothing * training
        )
        counted = ClassLoss(loss, weight) if self._weights or self._may_ignore else None
        meter = partial(ClassificationMeter, loss=counted or loss)
        return self.measured(model, training, meter, scorer)

    def artifacts(
        self, model: nn.Module, dataset: Dataset, device: torch.device
    ) -> dict[str, bytes]:
        classes = dataset.info.classes or []
        if len(classes) > 1000:
            return {}
        counts = torch.zeros(len(classes) ** 2, dtype=torch.long, device=device)
        for inputs, targets in dataset.val.eval_batches(128, device):
            cells = targets * len(classes) + scores_of(model(inputs)).argmax(1)
            counts += torch.bincount(cells[targets != IGNORED], minlength=len(counts))
        matrix = counts.view(len(classes), -1).cpu().numpy()
        return {"confusion_matrix.png": confusion_picture(matrix, classes)}


def _balanced(dataset: Dataset) -> list[float]:
    """Every class of the training split weighs the same in all, and the mean weight is 1."""
    labels = torch.cat([b.targets for b in dataset.train.eval_batches(256, torch.device("cpu"))])
    counts = labels[labels != IGNORED].bincount(minlength=len(dataset.info.classes or ()))
    each = int(counts.sum()) / max(int(counts.count_nonzero()), 1)
    return [each / count if count else 1.0 for count in counts.tolist()]


class _Scores(nn.Module):
    """For a module of the user's that returns more than scores, or makes them probabilities."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Any) -> Tensor:
        scores = scores_of(self.model(inputs))
        if vars(self.model).get("gives_probabilities"):
            return scores.float().clamp(min=torch.finfo(torch.float32).tiny).log()
        return scores


def scorer(model: nn.Module) -> nn.Module:
    """The model without a final softmax, so that it trains bit for bit the same either way."""
    if type(model) is nn.Sequential and len(model):
        *body, last = model
        if isinstance(last, nn.LogSoftmax | nn.Softmax):
            return _like(model, body)
        if (head := scorer(last)) is not last:
            return _like(model, [*body, head])
    marks = vars(model)
    return _Scores(model) if marks.get("gives_probabilities") or marks.get("gives_more") else model


def _like(model: nn.Module, layers: list[nn.Module]) -> nn.Module:
    shortened = nn.Sequential(*layers)
    if is_compiled(model):
        compile_in_place(shortened)
    return shortened


def top_misses(scores: Tensor, targets: Tensor) -> Tensor:
    """How many targets are not first, and not in the first five. Examples are on axis -2."""
    first = scores.argmax(-1) == targets
    leading = scores.topk(min(5, scores.shape[-1]), sorted=False).indices
    in_five = first | (leading == targets.unsqueeze(-1)).any(-1)
    return torch.stack([(~first).sum(-1), (~in_five).sum(-1)], -1)


def class_counts(predicted: Tensor, targets: Tensor, classes: int) -> Tensor:
    """For each class, its hits and how often it is predicted or true. Examples are on axis -1."""
    none = targets.new_zeros((*targets.shape[:-1], classes))
    hits, ones = (predicted == targets).to(none.dtype), torch.ones_like(targets)
    named = none.scatter_add(-1, predicted, ones).scatter_add(-1, targets, ones)
    return torch.stack([none.scatter_add(-1, targets, hits), named], -2)


def macro_f1(counts: Tensor) -> Tensor:
    """From `class_counts`: the mean over the classes that are ever predicted or true."""
    hits, named = counts.cpu().double().unbind(-2)
    return (2 * hits / named).nanmean(-1)


class ClassificationMeter(Meter):
    def __init__(self, model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._model, self._loss, self._mean = model, loss, MeanLoss()
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._misses = torch.zeros(2, dtype=torch.long)
        self._counts = torch.zeros(2, 1, dtype=torch.long)
        # Examples that are missing from `_counts`, which only a migrated checkpoint has.
        self._uncounted = 0

    @property
    def divides_by_examples(self) -> bool:
        return not isinstance(self._loss, ClassLoss)

    def divisor(self, batch: Batch) -> Tensor | int:
        return (
            self._loss.divisor(batch.targets) if isinstance(self._loss, ClassLoss) else batch.size
        )

    def measure(self, batch: Batch, memory: None) -> tuple[Tensor, Any]:
        scores = scores_of(self._model(batch.inputs)).float()
        record = scores.detach(), batch.targets, self.divisor(batch)
        return self._loss(scores, batch.targets), record

    def count(self, loss: Tensor, record: Any) -> None:
        scores, targets, divisor = record
        if len(self._pending) * scores.numel() > _PENDING_SCORES:
            self._fold()
        self._pending.append((scores, targets))
        self._mean.add(loss, divisor)

    def result(self) -> dict[str, float]:
        self._fold()
        examples = int(self._counts[1].sum()) // 2 + self._uncounted or math.nan
        err1, err5 = (100 * misses / examples for misses in self._misses.tolist())
        f1 = math.nan if self._uncounted else float(macro_f1(self._counts))
        return {"loss": self._mean.value(), "err1": err1, "err5": err5, "macro_f1": f1}

    def totals(self) -> Any:
        self._fold()
        counted = {"misses": self._misses.cpu(), "counts": self._counts.cpu()}
        return {"loss": self._mean.totals(), "uncounted": self._uncounted, **counted}

    def merge(self, totals: Any) -> None:
        self._mean.merge(totals["loss"])
        self._misses = self._misses.cpu() + totals["misses"]
        self._counts = self._counts.cpu() + totals["counts"]
        self._uncounted += totals["uncounted"]

    def _fold(self) -> None:
        if not self._pending:
            return
        scores, targets = map(torch.cat, zip(*self._pending, strict=True))
        self._pending = []
        if targets.is_floating_point():  # Probabilities, as mixup gives.
            targets = targets.argmax(-1)
        if not self.divides_by_examples:
            scores, targets = scores[targets != IGNORED], targets[targets != IGNORED]
        counts = class_counts(scores.argmax(-1), targets.long(), scores.shape[-1])
        self._misses = top_misses(scores, targets) + upload(self._misses, scores.device)
        self._counts = counts + upload(self._counts, scores.device)
