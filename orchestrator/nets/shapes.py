"""Shapes leave out the batch. A list of shapes describes a list of tensors."""

from typing import Any, TypeAlias

Dims: TypeAlias = tuple[int, ...]
Shape: TypeAlias = "Dims | list[Shape]"


def describe(shape: Shape) -> str:
    if isinstance(shape, list):
        return f"[{', '.join(map(describe, shape))}]"
    return "x".join(map(str, shape)) or "scalar"


def first_of(shape: Shape) -> Dims:
    """Of several outputs, the one that a built-in task scores."""
    return first_of(next(filter(None, shape), ())) if isinstance(shape, list) else shape


def shape_to_json(shape: Shape) -> list[Any]:
    return [shape_to_json(s) for s in shape] if isinstance(shape, list) else list(shape)


def shape_from_json(sizes: list[Any]) -> Shape:
    if sizes and isinstance(sizes[0], list):
        return [shape_from_json(part) for part in sizes]
    return tuple(sizes)
