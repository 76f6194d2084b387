"""What the user's code may give as data: Datasets, DataLoaders, or a Lightning DataModule."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.utils import data

from orchestrator.errors import BadInput

_SPLITS = {"train": "train", "val": "val", "validation": "val", "test": "test"}
_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


class Source(NamedTuple):
    dataset: Any
    collate: Callable[[list[Any]], Any] | None = None
    # The examples that belong to this split, if not all do.
    indices: list[int] | None = None


def sources_in(made: Any, target: str) -> dict[str, Source]:
    """By split."""
    if hasattr(made, "train_dataloader"):
        made = _loaders_of(made)
    given = dict(made) if isinstance(made, Mapping) else {"train": made}
    if (
        "train" not in given
        or given.keys() - _SPLITS.keys()
        or {"val", "validation"} <= given.keys()
    ):
        raise BadInput(
            f"data: {target} gave the splits {list(given)}. Give train, and val and test if you "
            "have them."
        )
    return {_SPLITS[name]: source_of(part) for name, part in given.items() if part is not None}


def source_of(made: Any) -> Source:
    """Of a DataLoader, only which examples it reads and how it collates them."""
    if not isinstance(made, data.DataLoader):
        collate = getattr(made, "collate_fn", None)
        return Source(made, collate if callable(collate) else None)
    collate = None if made.collate_fn is data.default_collate else made.collate_fn
    if type(made.batch_sampler) is not data.BatchSampler:
        raise BadInput(
            "data: a DataLoader must make its own batches, with a batch_size and without a "
            "batch_sampler, because train.batch_size takes their place."
        )
    sampler: Any = made.batch_sampler.sampler
    if isinstance(sampler, data.SubsetRandomSampler | list | range):
        return Source(made.dataset, collate, [*map(int, getattr(sampler, "indices", sampler))])
    reads_each_once = isinstance(made.dataset, data.IterableDataset) or (
        type(sampler) in (data.SequentialSampler, data.RandomSampler)
        and len(sampler) == len(sampler.data_source)
    )
    if not reads_each_once:
        raise BadInput(
            f"data: a DataLoader has a {type(sampler).__name__}, but an epoch reads each example "
            "once. Leave the sampler out. For rare classes, use task.class_weights=balanced."
        )
    return Source(made.dataset, collate)


def _loaders_of(module: Any) -> dict[str, Any]:
    if hook := next((name for name in _BATCH_HOOKS if _defines(module, name)), None):
        raise BadInput(
            f"data: {type(module).__name__}.{hook} would not be called. Do its work in the "
            "Dataset, in a collate function or in the model."
        )
    if _defines(module, "prepare_data"):
        module.prepare_data()
    loaders = {}
    for stage, splits in (("fit", ("train", "val")), ("test", ("test",))):
        defined = [split for split in splits if _defines(module, f"{split}_dataloader")]
        if defined and _defines(module, "setup"):
            module.setup(stage)
        for split in defined:
            made = getattr(module, f"{split}_dataloader")()
            if isinstance(made, list | tuple | Mapping):
                if len(made) > 1:
                    raise BadInput(f"data: {split}_dataloader gave {len(made)} loaders. Give one.")
                made = next(iter(made.values() if isinstance(made, Mapping) else made), None)
            loaders[split] = made
    return loaders


def _defines(module: Any, name: str) -> bool:
    """Lightning's base class has each of these methods, if only to raise an error."""
    method = getattr(module, name, None)
    return callable(method) and not getattr(method, "__qualname__", "").startswith("DataHooks.")


def stated_classes(dataset: Any, label_key: Any) -> Any:
    """Its `classes`, or the names of a `ClassLabel` of the `datasets` library."""
    if (classes := getattr(dataset, "classes", None)) is not None:
        return classes
    features = getattr(dataset, "features", None)
    return (
        getattr(features.get(label_key), "names", None) if isinstance(features, Mapping) else None
    )


def class_names(dataset: Any, label_key: Any, key: str) -> list[str] | None:
    """What its labels stand for, also through a Subset or a ConcatDataset."""
    if (stated := stated_classes(dataset, label_key)) is not None:
        return [str(name) for name in stated] if hasattr(stated, "__iter__") else None
    if isinstance(dataset, data.Subset):
        return class_names(dataset.dataset, label_key, key)
    if not isinstance(dataset, data.ConcatDataset):
        return None
    parts = [names for part in dataset.datasets if (names := class_names(part, label_key, key))]
    longest = max(parts, key=len, default=None)
    if longest and (other := next((p for p in parts if p != longest[: len(p)]), None)):
        raise BadInput(
            f"{key}: the parts of its ConcatDataset number their classes differently: "
            f"{longest[:10]} and {other[:10]}. Give them all the same list."
        )
    return longest
