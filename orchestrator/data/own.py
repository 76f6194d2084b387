"""The user's own PyTorch `Dataset`, which is read a batch at a time and may exceed memory."""

import hashlib
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from orchestrator.data.dataset import DATASETS, DataConfig, DataInfo, Dataset, Split
from orchestrator.data.in_memory import match_classes
from orchestrator.data.own_splits import IndexedSplit, OwnSplit, StreamSplit, collated
from orchestrator.data.preprocessing import PREPROCESSINGS, Inputs, Standardise
from orchestrator.data.splitting import hold_out, limited
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.schema import Count, Natural, Text
from orchestrator.seeds import derive_seed
from orchestrator.trees import TARGET, merged
from orchestrator.usercode.randomness import seeded
from orchestrator.usercode.targets import Call
from orchestrator.usercode.tracebacks import user_errors

_SPLITS = ("train", "val", "test")
_MOST_LABELS_READ = 20_000
_MOST_CLASSES_INFERRED = 100_000


@PREPROCESSINGS.register("as_given")
class AsGiven(Standardise):
    """The user's Dataset prepared the inputs, so `predict` needs them prepared too."""

    name: str = "as_given"
    integers: bool = False

    def transform(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        return Tensor.long if self.integers else Tensor.float

    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        if other := next((path for path in paths if path.suffix.lower() != ".npy"), None):
            raise BadInput(
                f"{other}: this model learnt from a Dataset of your own, and only that knows how "
                "to prepare an input. Give a .npy batch of inputs as the Dataset yields them."
            )
        return super().read(paths, shape, batch_size)


@DATASETS.register_own
class OwnData(Call, DataConfig):
    OWN_KEYS = ("path", "limit", "val_fraction", "split_seed", "workers", "classes", "val", "test")

    name: str = "python"
    # Loader processes. 0 reads in the training process.
    workers: Natural = 0
    classes: Count | list[Text] | None = None
    # The arguments that differ for these splits, or a call with another `_target_`.
    val: dict[str, Any] | None = None
    test: dict[str, Any] | None = None

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        with user_errors(f"data: {self.target}"), seeded(derive_seed(self.split_seed, "data")):
            sources = self._sources()
            splits = self._splits(sources)
            *inputs, _ = collated(splits["train"].first(1))
            classes = self._classes(sources["train"], splits)
            fingerprint = _fingerprint(splits)
        if fitted and (numbers := match_classes(classes, fitted.classes)) is not None:
            classes = fitted.classes
            for split in splits.values():
                split.renumber(numbers)
        shapes = [list(part.shape[1:]) for part in inputs]
        info = DataInfo(
            input_shape=shapes[0] if len(shapes) == 1 else shapes,
            classes=classes,
            preprocessing=AsGiven(integers=not any(part.is_floating_point() for part in inputs)),
        )
        test: Split | None = splits.get("test")
        return Dataset(info, splits["train"], splits["val"], test, fingerprint)

    def _sources(self) -> dict[str, Any]:
        arguments = self.arguments | ({} if self.path is None else {"path": self.path})
        if self.classes is not None and "classes" in self.parameters("data"):
            arguments["classes"] = self.classes
        written = {TARGET: self.target, **arguments}
        made = Call.parse(written, "data").call("data")
        sources = dict(made) if isinstance(made, Mapping) else {"train": made}
        if "train" not in sources or sources.keys() - set(_SPLITS):
            raise BadInput(
                f"data: {self.target} gave the splits {list(sources)}. Give train, and val and "
                "test if you have them."
            )
        for name, changes in (("val", self.val), ("test", self.test)):
            if changes is not None:
                whole = changes if TARGET in changes else merged(written, changes)
                sources[name] = Call.parse(whole, f"data.{name}").call(f"data.{name}")
        return {name: source for name, source in sources.items() if source is not None}

    def _splits(self, sources: dict[str, Any]) -> dict[str, OwnSplit]:
        splits: dict[str, OwnSplit] = {}
        for name, source in sources.items():
            indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
            held_out = name == "train" and "val" not in sources
            if isinstance(source, IterableDataset):
                if held_out:
                    raise BadInput(
                        "data.val: a stream has no fixed order to hold examples out by. Give the "
                        "arguments that make its validation split, such as data.val={split:val}."
                    )
                splits[name] = StreamSplit(source, self.workers, self.limit)
            elif indexed:
                splits |= self._indexed(name, source, held_out)
            else:
                raise BadInput(
                    f"data: {self.target} gave a {type(source).__name__}. Give a Dataset with "
                    "__len__ and __getitem__, an IterableDataset, or a dict of them by split."
                )
        if empty := [name for name, split in splits.items() if not len(split)]:
            raise BadInput(f"data: the {empty[0]} split that {self.target} gave has no examples.")
        return splits

    def _indexed(self, name: str, source: Any, held_out: bool) -> dict[str, OwnSplit]:
        strata = np.zeros(len(source), np.int8)
        parts = {name: np.arange(len(source))}
        if held_out and len(source):
            parts["train"], parts["val"] = hold_out(strata, self.val_fraction, self.split_seed)
        return {
            part: IndexedSplit(
                source, self.workers, limited(rows, strata, self.limit, self.split_seed)
            )
            for part, rows in parts.items()
        }

    def _classes(self, source: Any, splits: dict[str, OwnSplit]) -> list[str] | None:
        """As stated by the config or the Dataset, or else from a small Dataset's own labels."""
        stated = self.classes or getattr(source, "classes", None)
        if stated is None:
            label = collated(splits["train"].first(1))[-1]
            small = sum(map(len, splits.values())) <= _MOST_LABELS_READ
            if label.is_floating_point() or label.dim() != 1 or not small:
                return None
            batches = (b for s in splits.values() for b in s.eval_batches(64, torch.device("cpu")))
            labels = torch.cat([batch.targets for batch in batches])
            if labels.min() < 0 or labels.max() >= _MOST_CLASSES_INFERRED:
                return None
            stated = int(labels.max()) + 1
        return [str(name) for name in (range(stated) if isinstance(stated, int) else stated)]


def _fingerprint(splits: dict[str, OwnSplit]) -> str:
    """The sizes, a Dataset's own `fingerprint`, and the first examples unless they are random."""
    digest = hashlib.sha256()
    for name, split in sorted(splits.items()):
        digest.update(repr((name, len(split), getattr(split.source, "fingerprint", None))).encode())
        once, again = (collated(split.first(8)) for _ in range(2))
        if all(itertools.starmap(torch.equal, zip(once, again, strict=True))):
            for column in once:
                # Coarsely, since another node's processor may round differently.
                digest.update(column.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()
