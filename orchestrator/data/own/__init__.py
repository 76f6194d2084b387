"""The user's own PyTorch `Dataset`, which is read a batch at a time and may exceed memory."""

import hashlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from orchestrator.data.dataset import DATASETS, DataConfig, DataInfo, Dataset, Split
from orchestrator.data.in_memory import match_classes
from orchestrator.data.own.examples import IGNORED, Collator
from orchestrator.data.own.labels import Labels, are_probabilities, is_one_hot, matched_by_name
from orchestrator.data.own.sources import Source, class_names, source_of, sources_in, stated_classes
from orchestrator.data.own.splits import IndexedSplit, OwnSplit, StreamSplit
from orchestrator.data.preprocessing import PREPROCESSINGS, Inputs, Standardise
from orchestrator.data.remarks import tell
from orchestrator.data.splitting import hold_out, limited
from orchestrator.errors import BadInput
from orchestrator.nets.own import Feed
from orchestrator.nets.shapes import Shape
from orchestrator.schema import Config, Count, Natural, Text
from orchestrator.seeds import derive_seed
from orchestrator.trees import TARGET, merged
from orchestrator.usercode.randomness import seeded
from orchestrator.usercode.targets import Call
from orchestrator.usercode.tracebacks import user_errors

_MOST_LABELS_READ = 20_000
_MOST_CLASSES_INFERRED = 100_000


@PREPROCESSINGS.register("as_given")
class AsGiven(Standardise):
    """The user's Dataset prepared the inputs, so `predict` needs them prepared too."""

    name: str = "as_given"
    integers: bool = False
    feed: Feed | None = None

    def transform(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        return Tensor.long if self.integers else Tensor.float

    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        if other := next((path for path in paths if path.suffix.lower() != ".npy"), None):
            raise BadInput(
                f"{other}: this model learnt from a Dataset of your own, and only that knows how "
                "to prepare an input. Give a .npy batch of inputs as the Dataset yields them."
            )
        return super().read(paths, shape, batch_size)


class _Reading(Config):
    """Keys beside the `_target_` that are its arguments only if it has parameters so named."""

    collate_fn: Call | None = None
    input_keys: list[str | int] | None = None
    label_key: str | int | None = None

    def collator(self, source: Source) -> Collator:
        call, key, function = self.collate_fn, "data.collate_fn", source.collate
        if call:
            is_class = inspect.isclass(call.resolve(key))
            function = call.call(key) if is_class else call.bind(key, 1)
        return Collator(function, self.input_keys, self.label_key)


@DATASETS.register_own
class OwnData(Call, DataConfig):
    OWN_KEYS = (
        *("path", "limit", "val_fraction", "split_seed", "allow_overlap"),
        *("workers", "classes", "val", "test"),
    )

    name: str = "python"
    # Loader processes. 0 reads in the training process.
    workers: Natural = 0
    classes: Count | list[Text] | None = None
    # The arguments that differ for these splits, or a call with another `_target_`.
    val: dict[str, Any] | None = None
    test: dict[str, Any] | None = None
    # The name of the built-in task that reads it. It is no key, and is not saved.
    task: str | None = None

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        with user_errors(f"data: {self.target}"), seeded(derive_seed(self.split_seed, "data")):
            sources, reading = self._sources()
            splits = self._splits(sources, reading)
            train, examples = splits["train"], splits["train"].first(1)
            inputs, layout = train.collator.parts(examples)[0], train.collator.layout(examples)
            classes = self._classes(splits, layout.label)
            fingerprint = _fingerprint(splits)
        if fitted and (numbers := match_classes(classes, fitted.classes)) is not None:
            classes = fitted.classes
            for split in splits.values():
                split.labels = split.labels.renumbered(numbers.tolist())
        if layout.unused and not self.arguments.keys() & {"input_keys", "label_key"}:
            tell(
                fingerprint,
                f"data: of an example's items, the inputs are {layout.inputs}, the target is "
                f"{layout.label!r}, and {layout.unused} are not used. To choose others, set "
                "data.input_keys and data.label_key.",
            )
        shapes: list[Any] = [list(part.shape[1:]) for part in inputs.values()]
        shapes = shapes[0] if len(shapes) == 1 else shapes
        if fitted and train.collator.varies(examples[0]) and len(fitted.input_shape) == len(shapes):
            shapes = fitted.input_shape  # That of the first example says nothing.
        named = [key for key in inputs if isinstance(key, str) and key.isidentifier()]
        feed = Feed(
            names=named if len(named) == len(inputs) else None,
            dtypes=[str(part.dtype).removeprefix("torch.") for part in inputs.values()],
            label=layout.label if isinstance(layout.label, str) else None,
        )
        integers = not any(part.is_floating_point() for part in inputs.values())
        preprocessing = AsGiven(integers=integers, feed=feed)
        info = DataInfo(input_shape=shapes, classes=classes, preprocessing=preprocessing)
        test: Split | None = splits.get("test")
        held_out = splits.keys() - sources.keys()
        return Dataset(info, train, splits["val"], test, fingerprint, held_out=held_out)

    def _sources(self) -> tuple[dict[str, Source], _Reading]:
        parameters = self.parameters("data")
        arguments = self.arguments | ({} if self.path is None else {"path": self.path})
        if self.classes is not None and "classes" in parameters:
            arguments["classes"] = self.classes
        ours = (arguments.keys() & _Reading.model_fields.keys()) - parameters.keys()
        reading = _Reading.parse({key: arguments.pop(key) for key in ours}, "data")
        written = {TARGET: self.target, **arguments}
        sources = sources_in(Call.parse(written, "data").call("data"), self.target)
        for name, changes in (("val", self.val), ("test", self.test)):
            if changes is not None:
                whole = changes if TARGET in changes else merged(written, changes)
                if (made := Call.parse(whole, f"data.{name}").call(f"data.{name}")) is not None:
                    sources[name] = source_of(made)
        return sources, reading

    def _splits(self, sources: dict[str, Source], reading: _Reading) -> dict[str, OwnSplit]:
        splits: dict[str, OwnSplit] = {}
        for name, source in sources.items():
            dataset, collator = source.dataset, reading.collator(source)
            held_out = name == "train" and "val" not in sources
            if isinstance(dataset, IterableDataset):
                if held_out:
                    raise BadInput(
                        "data.val: a stream has no fixed order to hold examples out by. Give the "
                        "arguments that make its validation split, such as data.val={split:val}."
                    )
                splits[name] = StreamSplit(dataset, self.workers, self.limit, collator)
            elif hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"):
                splits |= self._indexed(name, source, collator, held_out)
            else:
                raise BadInput(
                    f"data: {self.target} gave a {type(dataset).__name__}. Give a Dataset, a "
                    "DataLoader, a dict of them by split, or a Lightning DataModule."
                )
        if empty := [name for name, split in splits.items() if not len(split)]:
            raise BadInput(f"data: the {empty[0]} split that {self.target} gave has no examples.")
        return splits

    def _indexed(
        self, name: str, source: Source, collator: Collator, held_out: bool
    ) -> dict[str, OwnSplit]:
        given = np.arange(len(source.dataset)) if source.indices is None else source.indices
        indices, strata = np.asarray(given, np.int64), np.zeros(len(given), np.int8)
        parts = {name: np.arange(len(indices))}
        if held_out and len(indices):
            parts["train"], parts["val"] = hold_out(strata, self.val_fraction, self.split_seed)
        kept = {p: limited(rows, strata, self.limit, self.split_seed) for p, rows in parts.items()}
        return {
            part: IndexedSplit(source.dataset, self.workers, indices[rows], collator)
            for part, rows in kept.items()
        }

    def _classes(self, splits: dict[str, OwnSplit], label_key: Any) -> list[str] | None:
        """As stated by the config or the Dataset, or else from a small Dataset's own labels."""
        stated = self.classes or stated_classes(splits["train"].source, label_key)
        heads = {name: split.head()[-1] for name, split in splits.items()}
        head = heads["train"]
        plain = head.dim() == 1 and not head.is_floating_point()
        classifies = self.task == "classification" or (
            self.task == "auto" and (stated is not None or not head.is_floating_point())
        )
        for name, split in splits.items():
            key = "data" if name == "train" else f"data.{name}"
            split.labels = Labels(
                key, classifies and label_key is not None, is_one_hot(heads[name])
            )
            heads[name] = split.labels(heads[name])
        if label_key is None or not (plain or classifies):
            return None if stated is None else _named(stated)
        if stated is None and are_probabilities(head):
            stated = head.shape[1]
        negative = any(((h < 0) & (h != IGNORED)).any() for h in heads.values())
        if stated is None or (negative and classifies):
            stated = _from_labels(splits, stated)
        if stated is None:
            return None
        classes = _aligned(splits, label_key, _named(stated))
        for name, split in splits.items() if classifies else ():
            split.labels = replace(split.labels, count=len(classes))
            replace(split.labels, are_classes=False)(heads[name])
        return classes


def _named(stated: Any) -> list[str]:
    return [str(name) for name in (range(stated) if isinstance(stated, int) else stated)]


def _from_labels(splits: dict[str, OwnSplit], stated: Any) -> Any:
    """Labels count from 0. If some are below it, as with -1 and 1, each value is a class."""
    if sum(map(len, splits.values())) > _MOST_LABELS_READ:
        return stated
    batches = (b for s in splits.values() for b in s.eval_batches(64, torch.device("cpu")))
    values = torch.cat([batch.targets.unique() for batch in batches]).unique()
    values = values[values != IGNORED]
    if not len(values) or values[-1] >= _MOST_CLASSES_INFERRED:
        return stated
    if values[0] >= 0:
        return int(values[-1]) + 1 if stated is None else stated
    fits = stated is None or len(_named(stated)) == len(values)
    if not (fits and splits["train"].labels.are_classes):
        return stated
    for split in splits.values():
        split.labels = replace(split.labels, values=values)
    return values.tolist() if stated is None else stated


def _aligned(splits: dict[str, OwnSplit], label_key: Any, classes: list[str]) -> list[str]:
    """Renumbers each split that lists other classes, or lists them in another order."""
    names = {n: class_names(s.source, label_key, s.labels.key) for n, s in splits.items()}
    known, numbers = matched_by_name(names)
    if known and set(known) <= set(classes) and not all(map(str.isdigit, known)):
        place = {name: number for number, name in enumerate(classes)}
        numbers = {split: [place[name] for name in own] for split, own in names.items() if own}
    elif numbers:
        classes = [*classes, *known[len(classes) :]]
    for split, own in numbers.items():
        splits[split].labels = splits[split].labels.renumbered(own)
    return classes


def _fingerprint(splits: dict[str, OwnSplit]) -> str:
    """The sizes, a Dataset's own `fingerprint`, and the first examples unless they are random."""
    digest = hashlib.sha256()
    for name, split in sorted(splits.items()):
        digest.update(repr((name, len(split), getattr(split.source, "fingerprint", None))).encode())
        once, again = (split.head(8) for _ in range(2))
        if all(itertools.starmap(torch.equal, zip(once, again, strict=True))):
            for column in once:
                # Coarsely, since another node's processor may round differently.
                digest.update(column.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()
