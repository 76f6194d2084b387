"""Nested state as named tensors, so that saving and loading it pickles nothing."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import BadInput, OrchestratorError

_VERSION = 1
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}


def pack(state: Any) -> tuple[dict[str, Tensor], Tensor]:
    """The tensors by their dotted paths, and the bytes of a JSON layout that holds the rest."""
    tensors: dict[str, Tensor] = {}

    def keep(tensor: Tensor, path: str) -> str:
        while path in tensors:
            path += "_"
        tensors[path] = tensor
        return path

    def describe(value: Any, path: str) -> Any:
        inner = f"{path}." if path else ""
        if isinstance(value, Tensor):
            return {"tensor": keep(value, path)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": keep(torch.from_numpy(value.copy()), path)}
        if isinstance(value, np.number | np.bool_):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Mapping):
            return {
                "dict": [[describe(k, path), describe(v, f"{inner}{k}")] for k, v in value.items()]
            }
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {name: [describe(v, f"{inner}{n}") for n, v in enumerate(value)]}  # type: ignore[arg-type,var-annotated]
        if hasattr(value, "state_dict"):
            return describe(value.state_dict(), path)
        raise OrchestratorError(
            f"The state holds a {type(value).__name__} at '{path}', which cannot be saved. Use "
            "tensors, arrays, numbers, text, lists, dicts, and objects with a state_dict()."
        )

    layout = json.dumps({"format_version": _VERSION, "state": describe(state, "")})
    return tensors, torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8)


def unpack(tensors: Mapping[str, Tensor], layout: Tensor) -> Any:
    def rebuild(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in ("tensor", "array"):
            tensor = tensors[content].clone()
            return tensor if kind == "tensor" else tensor.numpy()
        if kind == "dict":
            return {rebuild(key): rebuild(value) for key, value in content}
        return _SEQUENCES[kind](map(rebuild, content))

    saved = json.loads(layout.numpy().tobytes())
    if saved["format_version"] > _VERSION:
        raise BadInput("This state was saved by a newer release. Upgrade orchestrator.")
    return rebuild(saved["state"])
