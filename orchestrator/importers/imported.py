"""What an importer is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.nets.shapes import Shape
from orchestrator.surgery.specs import Part
from orchestrator.trees import Tree


@dataclass(frozen=True)
class Source:
    path: Path
    content: bytes
    # From --input-shape, or from the data that the user named.
    input_shape: "Shape | None" = None
    # The spec that the user named, for files that hold only weights, and what its `auto` is.
    layers: object = None
    auto_size: int | None = None
    lod: float | None = None


@dataclass(frozen=True)
class Model:
    layers: Part
    input_shape: Shape
    auto_size: int | None = None


@dataclass(frozen=True)
class Imported:
    # By name. The first is the file's main one.
    models: dict[str, Model]
    warnings: list[str] = field(default_factory=list)
    # Training settings that came with the file.
    settings: Tree = field(default_factory=dict)


@dataclass(frozen=True)
class Importer:
    name: str
    # Is given the first bytes of a file.
    recognises: Callable[[bytes], bool]
    read: Callable[[Source], Imported]
