"""What is done to raw inputs. It is fitted on the training split and saved in checkpoints."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PlainValidator, SerializeAsAny
from torch import Tensor

from orchestrator.data.image_files import read_image
from orchestrator.data.npy import conform_batch, read_npy
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape, describe
from orchestrator.schema import Config, Kinds

_VALUES_TO_FIT_ON = 16_000_000


@dataclass(frozen=True)
class Inputs:
    """What `predict` feeds a network."""

    names: list[str]
    batches: Iterator[Any]


class Preprocessing(Config):
    name: str

    @abstractmethod
    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        """The user's files as batches that are ready for a network with this input shape."""


PREPROCESSINGS: Kinds[Preprocessing] = Kinds("preprocessing", "name", __package__)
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
        transform = self.transform(torch.device("cpu"))
        if isinstance(shape, list) or any(path.suffix.lower() == ".npy" for path in paths):
            arrays = _read_batches(paths, shape if isinstance(shape, list) else [shape])
            names = [str(row) for row in range(len(arrays[0]))]

            def batch(rows: slice) -> Any:
                parts = [transform(torch.from_numpy(a[rows].astype(np.float32))) for a in arrays]
                return parts if isinstance(shape, list) else parts[0]
        else:
            if len(shape) != 3:
                raise BadInput(f"{paths[0]}: this model takes a .npy batch of {describe(shape)}.")
            names, dims = [str(path) for path in paths], shape

            def batch(rows: slice) -> Any:
                images = torch.from_numpy(
                    np.stack([read_image(path, dims) for path in paths[rows]])
                )
                return transform(images.permute(0, 3, 1, 2) * (self.white / 255))

        starts = range(0, len(names), batch_size)
        return Inputs(names, (batch(slice(start, start + batch_size)) for start in starts))


def _read_batches(paths: list[Path], shapes: list[Shape]) -> list[NDArray[Any]]:
    if len(paths) != len(shapes):
        raise BadInput(
            f"--input: the model takes {len(shapes)} .npy file(s), shaped {describe(shapes)}, "
            f"but {len(paths)} were given."
        )
    arrays = [conform_batch(read_npy(p), s, p) for p, s in zip(paths, shapes, strict=True)]
    if len({len(array) for array in arrays}) > 1:
        raise BadInput(f"--input: the files differ in length: {[len(a) for a in arrays]}.")
    return arrays
