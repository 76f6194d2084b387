"""`data=hub_images`: an image folder, resized and standardised as a pretrained model expects."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from orchestrator.data.augment import Augment
from orchestrator.data.cache import Allocate, Decoded, decode_in_place
from orchestrator.data.dataset import DATASETS, DataInfo, Dataset
from orchestrator.data.image_files import Levels, levels_of, upright_image
from orchestrator.data.images.layout import ImageOptions, labelled_images
from orchestrator.data.in_memory import ArraySplit, match_classes, split_rows
from orchestrator.data.limits import MAX_IMAGE_SIDE
from orchestrator.data.preprocessing import PREPROCESSINGS, Inputs, Standardise
from orchestrator.data.remarks import tell
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape, describe
from orchestrator.pretrained.base import Head
from orchestrator.pretrained.data.inputs import PretrainedData, PretrainedInputs
from orchestrator.pretrained.files import Files
from orchestrator.pretrained.loading import load_image_processor

_IMAGES_PER_PREDICTION = 32
_MOST_THREADS = 8


@PREPROCESSINGS.register("hub_images")
class ImageInputs(PretrainedInputs, Standardise):
    name: str = "hub_images"
    # In place of the model's own side.
    size: int | None = None

    @classmethod
    def of_model(cls, files: Files, size: int | None, levels: Levels | None) -> Self:
        processor = load_image_processor(files)
        unit = 1 / processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        mean, std = ((np.asarray(values) * np.full(3, unit)).tolist() for values in (mean, std))
        return cls(files=files, size=size, levels=levels, mean=mean, std=std)

    def head(self, outputs: int | None) -> Head:
        return Head("images", outputs)

    def processor(self) -> Any:
        processor = load_image_processor(self.files)
        if self.size:
            ratio = self.size / _fitted(processor, _blank(300, 300)).shape[0]
            for key in ("size", "crop_size"):
                if sides := getattr(processor, key, None):
                    scaled = {
                        name: round(side * ratio) for name, side in dict(sides).items() if side
                    }
                    setattr(processor, key, type(sides)(**scaled))
        return processor

    @cached_property
    def _processor(self) -> Any:
        return self.processor()

    def pixels(self, path: Path) -> NDArray[np.uint8]:
        return _fitted(self._processor, upright_image(path, 3, self.levels))

    def shape(self) -> tuple[int, ...]:
        """H,W,C, which must not depend on the image."""
        wide, tall = (_fitted(self._processor, _blank(*s)).shape for s in ((90, 60), (60, 90)))
        if wide != tall:
            raise BadInput(
                f"model.hub: its image processor gives images of several sizes, such as "
                f"{describe(wide)} and {describe(tall)}, which cannot be batched."
            )
        return wide

    def example(self, shape: Shape) -> Any:
        assert isinstance(shape, tuple)
        return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))

    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        if any(path.suffix.lower() == ".npy" for path in paths):
            return super().read(paths, shape, _IMAGES_PER_PREDICTION)
        transform = self.transform(torch.device("cpu"))

        def batch(rows: slice) -> torch.Tensor:
            images = torch.from_numpy(np.stack([self.pixels(path) for path in paths[rows]]))
            return transform(images.permute(0, 3, 1, 2))

        return Inputs.sliced([str(path) for path in paths], batch, _IMAGES_PER_PREDICTION)

    def take(self, values: list[Any], shape: Shape, batch_size: int) -> Inputs:
        return super().take(values, shape, _IMAGES_PER_PREDICTION)


def _blank(width: int, height: int) -> Any:
    from PIL import Image

    return Image.new("RGB", (width, height))


def _fitted(processor: Any, image: Any) -> NDArray[np.uint8]:
    """H,W,C pixels, resized and cropped but still from 0 to 255."""
    (pixels,) = processor(image, do_rescale=False, do_normalize=False)["pixel_values"]
    return np.asarray(pixels).transpose(1, 2, 0).astype(np.uint8)


@DATASETS.register("hub_images")
class ImageData(ImageOptions, PretrainedData):
    PREPROCESSING = ImageInputs
    HAS_FOLDS = True

    size: int | None = Field(default=None, ge=8, le=MAX_IMAGE_SIDE)
    augment: Augment = Field(default_factory=Augment)

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        before = ImageInputs.of(fitted)
        files = self.model_files(before)
        found = labelled_images(self, fitted.classes if fitted else None)
        classes, known_levels = found.classes, before.levels if before else None
        # At a model's size an image takes much room, so only those that are used are decoded.
        parts = split_rows(self, {f"{n}_y": y for n, y in found.labels.items()}, stratify=True)
        used = {
            n: [found.files[source][row] for row in rows] for n, (source, rows) in parts.items()
        }

        def decode(allocate: Allocate) -> Decoded:
            levels = known_levels or levels_of(found.files["train"])
            inputs, arrays = ImageInputs.of_model(files, self.size, levels), {}
            shape = inputs.shape()
            for name, (source, rows) in parts.items():
                arrays[f"{name}_y"] = found.labels[source][rows]
                arrays[f"{name}_x"] = pixels = allocate(f"{name}_x", (len(rows), *shape), np.uint8)
                _read_into(pixels, used[name], inputs)
            scale = inputs.model_dump(include={"mean", "std", "levels"})
            return Decoded(arrays, {"classes": classes, "inputs": scale})

        identity = self.model_dump(exclude={"augment"}), files, known_levels, classes
        sources = [*found.lists, *(path for paths in used.values() for path in paths)]
        decoded = decode_in_place(identity, sources, decode)
        tell(decoded.fingerprint, "\n".join(found.remarks))
        arrays = decoded.arrays
        inputs = ImageInputs(files=files, size=self.size, **decoded.notes["inputs"])
        numbers = np.arange(len(classes))
        if (
            fitted
            and fitted.classes
            and (known := match_classes(classes, fitted.classes)) is not None
        ):
            numbers, classes = known, fitted.classes
        splits = {
            name: ArraySplit(
                arrays[f"{name}_x"], numbers[arrays[f"{name}_y"]], np.arange(len(group)), inputs
            )
            for name, group in used.items()
        }
        height, width, channels = arrays["train_x"].shape[1:]
        self.augment.check((height, width, channels))
        splits["train"].augment = self.augment
        info = DataInfo(
            input_shape=[channels, height, width], classes=classes, preprocessing=inputs
        )
        train, val, test = splits["train"], splits["val"], splits.get("test")
        return Dataset(info, train, val, test, decoded.fingerprint, doubts=found.doubts)


def _read_into(images: NDArray[np.uint8], paths: list[Path], inputs: ImageInputs) -> None:
    def read(row: int) -> None:
        images[row] = inputs.pixels(paths[row])

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(read, range(len(paths))))
