"""The user's own arrays: an .npz file, a folder of .npy files, or one .npy file."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import DATASETS, DataInfo, Dataset, Origin
from orchestrator.data.in_memory import InMemoryData
from orchestrator.data.npy import read_npy, read_npz, require_numbers
from orchestrator.data.preprocessing import LabelScale
from orchestrator.errors import BadInput
from orchestrator.schema import Text

Arrays = dict[str, NDArray[Any]]

_INPUT_NAMES = ("x", "images", "inputs", "data", "features", "arr_0")
_LABEL_NAMES = ("y", "labels", "label", "targets", "target", "arr_1")
_SPLIT_NAMES = {"train": ("train", ""), "val": ("val", "valid"), "test": ("test",)}
_HOW_IT_IS_READ = ("input", "label", "layout", "task")
_RANKS = {"nchw": 4, "nhwc": 4, "nhw": 3, "ntc": 3}


@DATASETS.register("arrays")
class ArraysData(InMemoryData):
    test_path: Text | None = None
    # The names of the arrays, where they are not the usual ones.
    input: Text | None = None
    label: Text | None = None
    # `unchecked` is the `auto` of stored runs, which never refused.
    layout: Literal["auto", "nchw", "nhwc", "nhw", "ntc", "unchecked"] = "auto"
    # Follows task.name. For regression, whole numbers are not classes, and labels are scaled.
    task: str | None = None

    def load_for(self, origin: Origin) -> Dataset:
        inputs = origin.info.preprocessing
        if inputs.label and origin.options.get("name") == self.name:
            origin = origin.for_label(self.label or "y", origin.options.get("label") or "y")
        elif origin.evaluating and not inputs.label:
            decoded = self.decode(origin.info)
            if name := decoded.notes.get("measured"):
                # A model that has no scale gives the labels as they are.
                scale = LabelScale.identity(decoded.arrays["train_y"].shape[1], name)
                inputs = inputs.model_copy(update={"label": scale})
                origin = replace(
                    origin, info=origin.info.model_copy(update={"preprocessing": inputs})
                )
        return super().load_for(origin)

    def decode(self, fitted: DataInfo | None) -> Decoded:
        if self.path is None:
            raise BadInput("data.path: give an .npz file, or a folder with x.npy and y.npy.")
        files = self._files(self.path, "path")
        test_files = self._files(self.test_path, "test_path") if self.test_path else []
        identity = self.model_dump(include={"name", "path", "test_path", *_HOW_IT_IS_READ})
        return decode_once(identity, files + test_files, lambda: self._read(files, test_files))

    def _files(self, given: str, key: str) -> list[Path]:
        path = Path(given)
        if not path.exists():
            raise BadInput(f"data.{key}: {path} does not exist.")
        if path.is_file():
            if path.suffix.lower() != ".npy":
                return [path]
            # x_train.npy has its labels in y_train.npy.
            stems = {path.stem.lower().replace(a, b, 1) for a in _INPUT_NAMES for b in self._labels}
            stems = (stems | {(self.label or "").lower()}) - {path.stem.lower()}
            return [
                path,
                *(p for p in sorted(path.parent.glob("*.npy")) if p.stem.lower() in stems),
            ]
        files = sorted(path.glob("[!.]*.npy")) or sorted(path.glob("[!.]*.npz"))
        if not files or (files[0].suffix == ".npz" and len(files) > 1):
            raise BadInput(f"data.{key}: {path} should hold .npy files or exactly one .npz file.")
        return files

    @property
    def _labels(self) -> tuple[str, ...]:
        return (self.label.lower(),) if self.label else _LABEL_NAMES

    def _read(self, files: list[Path], test_files: list[Path]) -> Decoded:
        pairs = self._pairs(files, self.path)
        if test_files:
            extra = self._pairs(test_files, self.test_path)
            pairs["test"] = extra.get("test") or next(iter(extra.values()))
        if "train" not in pairs:
            raise BadInput(f"{self.path} has no training array, such as x or x_train.")
        inputs = {split: self._channels_last(x) for split, (x, _) in pairs.items()}
        if len({x.shape[1:] for x in inputs.values()}) > 1:
            shapes = {split: x.shape[1:] for split, (x, _) in pairs.items()}
            raise BadInput(f"{self.path}: the splits' examples differ in shape: {shapes}.")
        labels = {split: y for split, (_, y) in pairs.items() if y is not None}
        if labels and len(labels) < len(pairs):
            raise BadInput(f"{self.path}: only {', '.join(labels)} has labels. Give every split's.")
        targets, notes = self._targets(labels)
        arrays = {f"{split}_x": x for split, x in inputs.items()}
        arrays |= {f"{s}_y": targets.get(s, np.zeros(len(x), np.int64)) for s, x in inputs.items()}
        return Decoded(arrays, notes)

    def _targets(self, labels: Arrays) -> tuple[Arrays, dict[str, Any]]:
        targets, classes = _number_classes(labels, self.path)
        if labels and classes is None and self.task == "classification":
            raise BadInput(f"{self.path}: the labels are not classes. Add task=regression.")
        if self.task != "regression" and not (self.task == "auto" and labels and classes is None):
            return targets, {"classes": classes}
        if not labels or labels["train"].dtype.kind in "SU":
            raise BadInput(
                f"{self.path}: regression needs an array of numbers as labels, such as y."
            )
        targets = {split: y.reshape(len(y), -1).astype(np.float64) for split, y in labels.items()}
        return targets, {"classes": None, "measured": self.label or "y"}

    def _pairs(self, files: list[Path], source: object) -> dict[str, tuple[Any, Any]]:
        """Inputs and labels (or None) by split."""
        if files[0].suffix.lower() == ".npy":
            found = {path.stem.lower(): read_npy(path) for path in files}
        else:
            found = {name.lower(): array for name, array in read_npz(files[0]).items()}
        names = (self.input.lower(),) if self.input else _INPUT_NAMES
        if len(found) == 1 and not self.input:
            found = {names[0]: next(iter(found.values()))}
        pairs = {}
        for split in _SPLIT_NAMES:
            x, y = _pick(found, names, split), _pick(found, self._labels, split)
            if x is None:
                continue
            require_numbers(x, f"{source} ({split} inputs)")
            if y is None and self.label:
                raise BadInput(f"data.label: {source} has no '{self.label}', only {sorted(found)}.")
            if y is not None and y.shape[:1] != x.shape[:1]:
                raise BadInput(f"{source}: {len(x)} {split} inputs, but labels shaped {y.shape}.")
            pairs[split] = (x, y)
        if not pairs:
            raise BadInput(
                f"{source} holds {sorted(found)}, but x and y (or x_train, y_train, x_test, "
                "y_test) are needed. Name yours with data.input= and data.label=."
            )
        return pairs

    def _channels_last(self, x: NDArray[Any]) -> NDArray[Any]:
        layout: str = self.layout
        if x.ndim > 4 or x.ndim != _RANKS.get(layout, x.ndim):
            raise BadInput(f"data.layout: inputs shaped {x.shape} do not fit '{layout}'.")
        if layout not in _RANKS and x.ndim == 4:
            layout = "nhwc" if x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3) else "nchw"
            plausible = [each for each in ("nchw", "nhwc") if _is_plausible(x.shape, each)]
            if self.layout == "auto" and plausible != [layout]:
                raise BadInput(
                    f"data.layout: inputs shaped {x.shape} do not show which axis holds the "
                    "channels. Give data.layout=nchw or data.layout=nhwc."
                )
        elif layout not in _RANKS and x.ndim == 3 and x.dtype == np.uint8:
            layout = "nhw"
        if layout == "nchw":
            x = x.transpose(0, 2, 3, 1)
        elif layout == "nhw" or x.ndim == 1:
            x = x[..., None]
        return x if x.dtype == np.uint8 else x.astype(np.float32, copy=False)


def _is_plausible(shape: tuple[int, ...], layout: str) -> bool:
    """Whether the channels are those of a usual picture, or what is left beside a square."""
    channels, height, width = (shape[layout.index(axis)] for axis in "chw")
    is_rgba = channels == 4 and min(height, width) > 4
    return channels in (1, 3) or is_rgba or height == width != channels


def _pick(found: Arrays, names: tuple[str, ...], split: str) -> NDArray[Any] | None:
    for name in names:
        for word in _SPLIT_NAMES[split]:
            for key in (f"{name}_{word}", f"{word}_{name}") if word else (name,):
                if key in found:
                    return found[key]
    return None


def _is_one_hot(y: NDArray[Any]) -> bool:
    return y.ndim == 2 and bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())


def _number_classes(labels: Arrays, source: object) -> tuple[Arrays, list[str] | None]:
    """Labels as class numbers, and the classes' names. Other targets stay as they are."""
    flat = {}
    for split, y in labels.items():
        if y.dtype.kind not in "SU" or y.size != len(y):
            require_numbers(y, f"{source} ({split} labels)")
        flat[split] = y.reshape(-1) if y.size == len(y) else y
    if all(y.ndim == 1 or _is_one_hot(y) for y in flat.values()):
        flat = {split: y if y.ndim == 1 else y.argmax(1) for split, y in flat.items()}
    if len({y.shape[1:] for y in flat.values()}) > 1:
        raise BadInput(f"{source}: the splits' labels differ in shape.")
    try:
        flat = {s: np.strings.decode(y) if y.dtype.kind == "S" else y for s, y in flat.items()}
    except UnicodeError:
        raise BadInput(
            f"data.label: the labels in {source} are bytes that are not UTF-8. Save them as text."
        ) from None
    if len({y.dtype.kind == "U" for y in flat.values()}) > 1:
        raise BadInput(f"{source}: some splits' labels are text and others numbers.")
    if any(y.ndim > 1 or (y.dtype.kind == "f" and (y % 1).any()) for y in flat.values()):
        return {split: y.astype(np.float32) for split, y in flat.items()}, None
    if not flat:
        return {}, None
    flat = {s: y if y.dtype.kind == "U" else y.astype(np.int64) for s, y in flat.items()}
    values = np.unique(np.concatenate(list(flat.values())))
    return {s: np.searchsorted(values, y) for s, y in flat.items()}, [str(v) for v in values]
