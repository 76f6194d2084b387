"""What is done to raw inputs. It is fitted on the training split and saved in checkpoints."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PlainValidator, SerializeAsAny
from torch import Tensor, nn

from orchestrator.data import PACKAGES
from orchestrator.data.image_files import Levels, read_image
from orchestrator.data.npy import conform_batch, read_npy
from orchestrator.errors import BadInput
from orchestrator.nets.outputs import scores_of
from orchestrator.nets.shapes import Shape, describe
from orchestrator.schema import Config, ConfigRegistry

_VALUES_TO_FIT_ON = 16_000_000


@dataclass(frozen=True)
class Inputs:
    """What `predict` feeds a network."""

    names: list[str]
    batches: Iterator[Any]

    @classmethod
    def sliced(cls, names: list[str], batch: Callable[[slice], Any], batch_size: int) -> Self:
        starts = range(0, len(names), batch_size)
        return cls(names, (batch(slice(start, start + batch_size)) for start in starts))

    @torch.no_grad()
    def fed_to(self, model: nn.Module) -> Tensor:
        return torch.cat([scores_of(model(batch)) for batch in self.batches])


class LabelScale(Config):
    """A regression model learns (label - mean) / std, for each of its outputs."""

    names: list[str]
    mean: list[float]
    std: list[float]

    @classmethod
    def identity(cls, count: int, name: str) -> Self:
        names = [name] if count == 1 else [f"{name}_{n}" for n in range(1, count + 1)]
        return cls(names=names, mean=[0.0] * count, std=[1.0] * count)

    @classmethod
    def fit(cls, labels: NDArray[Any], known: Self | None, name: str) -> Self:
        """`labels` is N,K. The scale that a model has `known` holds if it fits."""
        count = labels.shape[1]
        if known and len(known.mean) == count:
            return known
        return cls(
            names=cls.identity(count, name).names,
            mean=labels.mean(0).tolist(),
            std=np.where(np.ptp(labels, 0) > 0, labels.std(0), 1).tolist(),
        )

    def targets(self, labels: Tensor) -> list[Tensor]:
        """Standardised labels, and beside each the size of its unit."""
        mean, std = labels.new_tensor(self.mean), labels.new_tensor(self.std)
        return [((labels - mean) / std).float(), std.float().expand_as(labels)]

    def restore(self, outputs: Tensor) -> Tensor:
        """A network's outputs in the labels' own units."""
        outputs = outputs.double()
        return outputs * outputs.new_tensor(self.std) + outputs.new_tensor(self.mean)


class Sampler(Protocol):
    """Draws text from a language model."""

    def unknown(self, prompt: str) -> list[str]:
        """The prompt's tokens that the model does not know."""

    def sample(self, prompt: str, length: int, temperature: float, seed: int) -> str: ...


class Answerer(Sampler, Protocol):
    def answer(self, prompt: Any) -> tuple[str, bool]:
        """The likeliest text after a prompt of `Inputs.batches`, and whether it was cut off."""


class Preprocessing(Config):
    """A kind of data also says here how a stored model of it is used."""

    # What a stored model needs installed, besides this project's own dependencies.
    LIBRARIES: ClassVar[tuple[str, ...]] = ()
    # Whether a prediction is a text, which the `answerer` writes.
    PREDICTS_TEXT: ClassVar[bool] = False
    # If resources.workers cannot share the training: why, and what does. It may name {workers}.
    WHY_ONE_WORKER: ClassVar[str | None] = None

    name: str
    # Only a regression model has one.
    label: LabelScale | None = None

    def extrapolating(self) -> Self:
        """The same, but taking numbers however far they lie from training's."""
        return self

    def names_files(self, inputs: Any) -> bool:
        """Whether `inputs` are for `read`, not for `take`."""
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        return all(isinstance(item, str | os.PathLike) for item in given)

    @abstractmethod
    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        """The user's files as batches that are ready for a network with this input shape."""

    def take(self, values: list[Any], shape: Shape, batch_size: int) -> Inputs:
        """The same for arrays or data frames in memory, one for each of the network's inputs."""
        raise BadInput(f"A model with {self.name} preprocessing predicts from files. Give a path.")

    def input_columns(self) -> list[str]:
        """Those that `take` needs, if it takes a table."""
        return []

    def outputs(self, model: nn.Module, inputs: Inputs) -> Tensor:
        """What `predict` gives, in the label's own units."""
        outputs = inputs.fed_to(model)
        return self.label.restore(outputs) if self.label else outputs

    @property
    def has_label_sets(self) -> bool:
        """Whether an example may have any number of the classes."""
        return False

    @property
    def gives_values(self) -> bool:
        """Whether `output_rows` presents the outputs. Otherwise they may be class scores."""
        return self.label is not None

    def output_rows(self, outputs: Tensor) -> list[dict[str, Any]]:
        assert self.label
        columns = [f"predicted_{name}" for name in self.label.names]
        return [dict(zip(columns, values, strict=True)) for values in outputs.tolist()]

    def answerer(self, model: nn.Module) -> Answerer:
        raise NotImplementedError

    def baseline(
        self, draw: Callable[[int], Any], classes: int | None, threads: int
    ) -> tuple[nn.Module, int] | None:
        """A simpler model that answers as the network does, and how many examples it learnt from.

        `draw` gives a training batch of at most that size.
        """
        return None


PREPROCESSINGS: ConfigRegistry[Preprocessing] = ConfigRegistry("preprocessing", "name", *PACKAGES)
AnyPreprocessing = Annotated[SerializeAsAny[Preprocessing], PlainValidator(PREPROCESSINGS.validate)]


@PREPROCESSINGS.register("standardise")
class Standardise(Preprocessing):
    """(x - mean) / std, per channel of an image and otherwise per entry of the last axis.

    The defaults change nothing.
    """

    name: str = "standardise"
    mean: list[float] = [0.0]
    std: list[float] = [1.0]
    # The raw value that white in an image file stands for.
    white: float = 255.0
    levels: Levels | None = Field(default=None, exclude_if=lambda levels: levels is None)

    @classmethod
    def fit(cls, examples: NDArray[Any], indices: NDArray[np.int64], white: float) -> Self:
        """`examples` has its channels last. An even sample of a large split is enough."""
        stride = max(len(indices) * examples[0].size // _VALUES_TO_FIT_ON, 1)
        columns = examples[indices[::stride]].reshape(-1, examples.shape[-1]).T
        mean = [float(column.mean(dtype=np.float64)) for column in columns]
        std = [float(column.std(dtype=np.float64)) for column in columns]
        return cls(mean=mean, std=[s if s > 1e-12 else 1.0 for s in std], white=white)

    def transform(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """For a batch whose images are N,C,H,W."""
        mean, std = (torch.tensor(values, device=device) for values in (self.mean, self.std))
        by_channel = mean.view(-1, 1, 1), std.view(-1, 1, 1)

        def standardised(raw: Tensor) -> Tensor:
            shift, scale = by_channel if raw.dim() == 4 else (mean, std)
            return raw.to(torch.float32, copy=True).sub_(shift).div_(scale)

        return standardised

    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        if isinstance(shape, list) or any(path.suffix.lower() == ".npy" for path in paths):
            return self._from_arrays([(p, read_npy(p)) for p in paths], shape, batch_size)
        if len(shape) != 3:
            raise BadInput(f"{paths[0]}: this model takes a .npy batch of {describe(shape)}.")
        transform = self.transform(torch.device("cpu"))

        def batch(rows: slice) -> Tensor:
            pixels = [read_image(path, shape, self.levels) for path in paths[rows]]
            images = torch.from_numpy(np.stack(pixels))
            return transform(images.permute(0, 3, 1, 2) * (self.white / 255))

        return Inputs.sliced([str(path) for path in paths], batch, batch_size)

    def take(self, values: list[Any], shape: Shape, batch_size: int) -> Inputs:
        given = [(f"Input {n}", _as_array(value)) for n, value in enumerate(values, 1)]
        return self._from_arrays(given, shape, batch_size)

    def _from_arrays(
        self, given: list[tuple[Any, NDArray[Any]]], shape: Shape, batch_size: int
    ) -> Inputs:
        shapes: list[Shape] = shape if isinstance(shape, list) else [shape]
        if len(given) != len(shapes):
            raise BadInput(
                f"The model takes {len(shapes)} array(s) or .npy file(s), shaped "
                f"{describe(shapes)}, but {len(given)} were given."
            )
        arrays = [conform_batch(a, s, name) for (name, a), s in zip(given, shapes, strict=True)]
        if len({len(array) for array in arrays}) > 1:
            raise BadInput(f"The inputs differ in length: {[len(array) for array in arrays]}.")
        transform = self.transform(torch.device("cpu"))

        def batch(rows: slice) -> Any:
            parts = [transform(torch.from_numpy(a[rows].astype(np.float32))) for a in arrays]
            return parts if isinstance(shape, list) else parts[0]

        return Inputs.sliced([str(row) for row in range(len(arrays[0]))], batch, batch_size)


def _as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, Tensor):
        return value.float().numpy(force=True)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise BadInput(f"The input is not an array of numbers: {error}") from None
