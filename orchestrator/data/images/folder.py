"""A folder of images per class, optionally under train/, val/ and test/."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from orchestrator.data.cache import Allocate, Decoded, decode_in_place
from orchestrator.data.dataset import DATASETS, DataInfo
from orchestrator.data.image_files import images_under, open_image, read_image
from orchestrator.data.in_memory import InMemoryData
from orchestrator.data.limits import MAX_IMAGE_SIDE
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Dims
from orchestrator.schema import Text

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_LARGEST_AUTO_SIDE = 224
_IMAGES_PER_JOB = 32
_MOST_THREADS = 8

Listing = dict[str, list[Path]]


@DATASETS.register("image_folder")
class ImageFolder(InMemoryData):
    test_path: Text | None = None
    # Images become squares of this side. By default they take their commonest size.
    size: int | None = Field(default=None, ge=1, le=MAX_IMAGE_SIDE)
    channels: Literal[1, 3] | None = None

    def decode(self, fitted: DataInfo | None) -> Decoded:
        if self.path is None:
            raise BadInput("data.path: give the folder that holds a subfolder of images per class.")
        folders = _split_folders(_existing(self.path, "path"))
        if self.test_path:
            folders["test"] = _existing(self.test_path, "test_path")
        listings = {split: _list_classes(folder) for split, folder in folders.items()}
        classes = list(listings["train"])
        for split, listing in listings.items():
            if unknown := [name for name in listing if name not in classes]:
                raise BadInput(f"{folders[split] / unknown[0]} is no class of {folders['train']}.")
        files = {
            split: [p for ps in found.values() for p in ps] for split, found in listings.items()
        }
        shape = self._shape(files["train"], fitted)

        def read(allocate: Allocate) -> Decoded:
            arrays: dict[str, Any] = {}
            for split, listing in listings.items():
                labels = [classes.index(name) for name in listing]
                arrays[f"{split}_y"] = np.repeat(labels, [len(ps) for ps in listing.values()])
                name, size = f"{split}_x", (len(files[split]), *shape[1:], shape[0])
                arrays[name] = allocate(name, size, np.uint8)
                _read_into(arrays[name], files[split], shape)
            return Decoded(arrays, {"classes": classes})

        sources = [path for paths in files.values() for path in paths]
        return decode_in_place((self.name, folders, shape), sources, read)

    def _shape(self, files: list[Path], fitted: DataInfo | None) -> Dims:
        if fitted and isinstance(fitted.shape, tuple) and len(fitted.shape) == 3:
            channels, height, width = fitted.shape
        else:
            channels, height, width = _commonest_shape(files[:: max(len(files) // 200, 1)])
        return self.channels or channels, self.size or height, self.size or width


def _commonest_shape(files: list[Path]) -> Dims:
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for path in files:
        with open_image(path) as image:
            turned = image.getexif().get(0x0112, 1) > 4
            sizes[image.size if turned else (image.height, image.width)] += 1
            grey &= image.mode in ("1", "L", "LA") or image.mode.startswith("I")
    height, width = sizes.most_common(1)[0][0]
    scale = min(_LARGEST_AUTO_SIDE / max(height, width), 1)
    return 1 if grey else 3, max(round(height * scale), 1), max(round(width * scale), 1)


def _existing(path: str, key: str) -> Path:
    if not Path(path).is_dir():
        raise BadInput(f"data.{key}: {path} is not a folder. It should hold a subfolder per class.")
    return Path(path)


def _split_folders(root: Path) -> dict[str, Path]:
    children = {child.name.lower(): child for child in root.iterdir() if child.is_dir()}
    found = {s: children[n] for s, names in _SPLIT_NAMES.items() for n in names if n in children}
    # Among vehicles, "train" is a class: a split's folder holds folders.
    if "train" in found and any(child.is_dir() for child in found["train"].glob("[!.]*")):
        return found
    return {"train": root}


def _list_classes(folder: Path) -> Listing:
    children = sorted(child for child in folder.glob("[!.]*") if child.is_dir())
    listing = {child.name: images for child in children if (images := images_under(child))}
    if not listing:
        raise BadInput(f"{folder} has no subfolder with images. Lay them out as CLASS/NAME.png.")
    return listing


def _read_into(images: NDArray[np.uint8], files: list[Path], shape: Dims) -> None:
    def read_from(start: int) -> None:
        for row, path in enumerate(files[start : start + _IMAGES_PER_JOB], start):
            images[row] = read_image(path, shape)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(read_from, range(0, len(files), _IMAGES_PER_JOB)))
