"""What `check` shows of the data and the network, after a training step was tried."""

import math
from typing import Any

import numpy as np
from torch import nn

from orchestrator.data.dataset import Dataset
from orchestrator.data.in_memory import ArraySplit
from orchestrator.data.remarks import listed
from orchestrator.nets.shapes import describe, shape_to_json
from orchestrator.redact import printable
from orchestrator.trainables.builtin.build import CheckedNetwork
from orchestrator.trainables.builtin.dry_run import dry_run
from orchestrator.trainables.interface import Show
from orchestrator.trees import Tree

_MOST_MODULES, _MOST_CLASSES = 40, 30


def describe_network(built: CheckedNetwork, show: Show) -> Tree:
    network, dataset, data = built.network, built.dataset, built.config.data
    source = getattr(data, "target", data.name)
    splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    sizes = {name: len(split) for name, split in splits.items() if split is not None}
    classes = f", {len(dataset.info.classes)} classes" if dataset.info.classes else ""
    counts = ", ".join(f"{size:,} {name}" for name, size in sizes.items())
    show(f"Data: {source}, {describe(network.input_shape)}{classes}; {counts}\n")
    if dataset.columns:
        show(list(dataset.columns))
        show("")
    example = _example(dataset, show)
    counted = _class_counts(dataset)
    if dataset.info.classes:
        named = [n if c is None else f"{n} ({c:,})" for n, c in counted.items()]
        show(printable(f"Classes: {listed(named, _MOST_CLASSES)}") + "\n")
    show(
        [
            {
                "layer": row.path,
                "type": "  " * row.depth + row.type,
                "output": describe(row.output_shape),
                "parameters": f"{row.parameters:,}" if row.parameters else None,
            }
            for row in network.rows
        ]
    )
    model = dry_run(built)
    total, trainable = _counts(model)
    modules = _modules(model)
    # The layers above say nothing of what is inside a module, or of what is frozen.
    if trainable < total or len(network.rows) == 1 < len(modules):
        shown = [
            {key: f"{v:,}" if isinstance(v, int) else v for key, v in m.items()} for m in modules
        ]
        show("")
        show(shown)
    part = f" ({trainable:,} trainable)" if trainable < total else ""
    show(f"\n{total:,} parameters{part}, output {describe(network.output_shape)}")
    return {
        "parameters": total,
        "trainable_parameters": trainable,
        "modules": modules,
        "input_shape": shape_to_json(network.input_shape),
        "output_shape": shape_to_json(network.output_shape),
        "examples": sizes,
        "classes": counted or None,
        **({"columns": list(dataset.columns)} if dataset.columns else {}),
        **({"example": example} if example else {}),
        "layers": [
            {
                "path": row.path,
                "type": row.type,
                "output_shape": shape_to_json(row.output_shape),
                "parameters": row.parameters,
            }
            for row in network.rows
        ],
    }


def _example(dataset: Dataset, show: Show) -> list[Tree]:
    """A training example, if its split can tell how a tokenizer has turned it into text."""
    parts: list[tuple[str, bool]] = getattr(dataset.train, "example", list)()
    if parts:
        marks = ", with the scored tokens in ⟦ ⟧" if any(scored for _, scored in parts) else ""
        text = "".join(f"⟦{text}⟧" if scored else text for text, scored in parts)
        lines = [printable(f"  {line}") for line in text.split("\n")]
        show("\n".join([f"An example as the model sees it{marks}:", *lines, ""]))
    return [{"text": text, "scored": scored} for text, scored in parts]


def _class_counts(dataset: Dataset) -> dict[str, int | None]:
    """How many training examples each class has, where that needs no pass over the data."""
    names, train = dataset.info.classes or [], dataset.train
    if not (names and isinstance(train, ArraySplit)):
        return dict.fromkeys(names)
    counts = np.bincount(train.targets[train.indices], minlength=len(names))
    return dict(zip(names, counts.tolist(), strict=True))


def _counts(module: nn.Module) -> tuple[int, int]:
    """All of its parameters, and those that train."""
    weights = list(module.parameters())
    return sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)


def _modules(model: nn.Module) -> list[dict[str, Any]]:
    """Those with weights, by the names that patterns match, as deep as a short list can go."""
    named = [(name, part) for name, part in model.named_modules() if name and _counts(part)[0]]
    depths = sorted(name.count(".") for name, _ in named)
    deepest = max(depths[_MOST_MODULES] - 1, 0) if len(depths) > _MOST_MODULES else math.inf
    return [
        {"module": name, "type": type(part).__name__}
        | dict(zip(("parameters", "trainable"), _counts(part), strict=True))
        for name, part in named
        if name.count(".") <= deepest
    ]
