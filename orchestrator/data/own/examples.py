"""From the examples of the user's Dataset, in any usual form, to a batch of tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from orchestrator.errors import BadInput

# A batch of each input, and then of the targets.
Columns: TypeAlias = list[Tensor]
Key: TypeAlias = str | int

# The target that PyTorch's losses leave out, unless they are told another.
IGNORED = -100
_LABEL_KEYS = ("labels", "label", "target", "targets", "y")
_BOOKKEEPING_KEYS = ("id", "idx", "index")


class Layout(NamedTuple):
    """Which items of an example, or of a collated batch, are what."""

    inputs: list[Key]
    label: Key | None
    # Items with numbers that are neither.
    unused: list[Key]


@dataclass(frozen=True)
class Collator:
    """Without a `function`, examples are stacked. Those with an `attention_mask` are padded."""

    function: Callable[[list[Any]], Any] | None = None
    input_keys: list[Key] | None = None
    label_key: Key | None = None

    def __call__(self, examples: list[Any]) -> Columns:
        inputs, targets = self.parts(examples)
        return [*inputs.values(), torch.zeros(len(examples)) if targets is None else targets]

    def varies(self, example: Any) -> bool:
        """Whether the shape of a batch can depend on which examples are in it."""
        return self.function is not None or _has_mask(example)

    def layout(self, examples: list[Any]) -> Layout:
        return self._layout(_items(self.function(examples) if self.function else examples[0]))

    def parts(self, examples: list[Any]) -> tuple[dict[Key, Tensor], Tensor | None]:
        """The inputs, by their names if they have any, and the targets."""
        given = [_items(self.function(examples))] if self.function else list(map(_items, examples))
        layout, inputs = self._layout(given[0]), dict[Key, Tensor]()
        for key in layout.inputs:
            values = [items[key] for items in given]
            if _holds_several(values[0], key):
                padded = _has_mask(values[0])
                for name, value in _items(values[0]).items():
                    if _is_numeric(value):
                        column = self._column(
                            [part[name] for part in values], 0 if padded else None
                        )
                        inputs[name if isinstance(name, str) else f"{key}.{name}"] = column
            else:
                inputs[key] = self._column(values, 0 if _has_mask(given[0]) else None)
        named = all(isinstance(key, str) and key.isidentifier() for key in inputs)
        inputs = {
            key: _as_input(column, named or bool(self.function)) for key, column in inputs.items()
        }
        if layout.label is None:
            return inputs, None
        padded = _has_mask(given[0]) or _has_mask(given[0][layout.inputs[0]])
        labels = self._column([items[layout.label] for items in given], IGNORED if padded else None)
        if labels.shape[:1] != (len(examples),):
            raise BadInput(
                f"data.collate_fn: for {len(examples)} examples it gave targets shaped "
                f"{list(labels.shape)}. The first axis must be the batch, as with batch_first=True."
            )
        return inputs, labels.float() if labels.is_floating_point() else labels.long()

    def _layout(self, items: dict[Key, Any]) -> Layout:
        for option, keys in (
            ("label_key", [self.label_key]),
            ("input_keys", self.input_keys or []),
        ):
            if missing := [key for key in keys if key is not None and key not in items]:
                raise BadInput(f"data.{option}: an example has no {missing[0]!r}, only {[*items]}.")
        by_position = 0 in items
        usual: Iterable[Key] = [1] if by_position else _LABEL_KEYS
        label = self.label_key
        label = next((key for key in usual if key in items), None) if label is None else label
        numeric = [
            k for k, v in items.items() if k != label and (_is_numeric(v) or _holds_several(v, k))
        ]
        inputs: list[Key]
        if self.input_keys:
            inputs = self.input_keys
        elif by_position:
            inputs = [*range(label)] if isinstance(label, int) and label else [int(label == 0)]
        else:
            inputs = [key for key in numeric if key not in _BOOKKEEPING_KEYS]
        if not inputs:
            raise BadInput(
                f"data: an example has the keys {[*items]}, and no input among them holds numbers. "
                "Turn text into tokens in the Dataset or in data.collate_fn."
            )
        return Layout(inputs, label, [key for key in numeric if key not in inputs])

    def _column(self, values: list[Any], padding: int | None) -> Tensor:
        if self.function is None:
            return _stacked([_as_array(value) for value in values], padding)
        return _stacked([_as_array(values[0])], None)[0]


def _items(example: Any) -> dict[Key, Any]:
    if isinstance(example, Mapping):
        return dict(example)
    return dict(enumerate(example)) if isinstance(example, tuple | list) else {0: example}


def _has_mask(example: Any) -> bool:
    return isinstance(example, Mapping) and "attention_mask" in example


def _holds_several(value: Any, key: Key) -> bool:
    """A list of numbers is one input. Under a name, so is a list of such lists."""
    if isinstance(value, Mapping):
        return any(map(_is_numeric, value.values()))
    listed = isinstance(key, int) and isinstance(value, tuple | list)
    return listed and bool(value) and not np.isscalar(value[0])


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_numeric, value[:1]))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor | int | float) or _is_picture(value)


def _is_picture(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")


def _as_array(value: Any) -> Any:
    if _is_picture(value):  # As torchvision's ToTensor would.
        pixels = np.atleast_3d(np.array(value if value.mode == "L" else value.convert("RGB")))
        return pixels.transpose(2, 0, 1).astype(np.float32) / 255
    return np.asarray(value) if isinstance(value, list | tuple) else value


def _stacked(values: Sequence[Any], padding: int | None) -> Tensor:
    if not _is_numeric(values[0]):
        raise BadInput(
            f"data: an example holds a {type(values[0]).__name__}. Give inputs and targets as "
            "tensors, arrays or numbers; a class label is its number, from 0."
        )
    try:
        if padding is not None and np.ndim(values[0]) == 1:
            return pad_sequence([*map(torch.as_tensor, values)], True, padding)
        column: Tensor = default_collate(list(values))
    except RuntimeError as error:
        raise BadInput(
            f"data: its examples must all have one shape ({error}). To pad them, name a function "
            "in data.collate_fn._target_."
        ) from None
    return column


def _as_input(column: Tensor, keeps_masks: bool) -> Tensor:
    """Bytes with two axes or more are an image, and other whole numbers are ids."""
    if column.is_floating_point() or (column.dtype == torch.uint8 and column.dim() > 2):
        return column.float()
    return column if keeps_masks and column.dtype == torch.bool else column.long()
