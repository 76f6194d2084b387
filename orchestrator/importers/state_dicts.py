"""Imports a PyTorch state dict or a safetensors file onto the spec that the user names."""

import io
import re
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from orchestrator.errors import BadInput
from orchestrator.importers.imported import Imported, Importer, Model, Source
from orchestrator.natural_order import natural
from orchestrator.nets.network import ModelConfig
from orchestrator.nets.shapes import describe
from orchestrator.surgery.specs import Part, model_of
from orchestrator.surgery.wrappers import unwrap_state_dict

_ZIP, _BEFORE_ZIP = b"PK\x03\x04", bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_HOLDERS = ("state_dict", "model_state_dict", "model", "net")
# Files from before PyTorch 0.4.1 lack it, and it changes no output.
_COUNTER = "num_batches_tracked"
_MAX_INFLATION = 20


def _read_pytorch(source: Source) -> Imported:
    file = io.BytesIO(source.content)
    try:
        if source.content.startswith(_ZIP):
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            if size > _MAX_INFLATION * len(source.content):
                raise ValueError(f"it would unpack to {size:,} bytes")
        file.seek(0)
        with warnings.catch_warnings(action="ignore"):
            value = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise almost anything.
        if code := re.search(r"GLOBAL ([\w.]+)|TorchScript", str(error)):
            raise BadInput(
                f"{source.path} asks for {code[1] or code[0]}, which is code and is never loaded. "
                "Save the weights alone: torch.save(model.state_dict(), PATH)."
            ) from None
        raise _corrupt(source, error) from None
    holders = [value.get(key) for key in _HOLDERS] if isinstance(value, Mapping) else []
    if (state := next(filter(_is_state_dict, [*holders, value]), None)) is None:
        raise BadInput(
            f"{source.path} holds no state dict, by itself or under {', '.join(_HOLDERS)}."
        )
    return _onto_spec(state, source)


def _read_safetensors(source: Source) -> Imported:
    try:
        state = load(source.content)
    except (SafetensorError, KeyError) as error:  # An unknown element type is a KeyError.
        raise _corrupt(source, error) from None

    # The format keeps no order.
    state = {name: state[name] for name in sorted(state, key=natural)}
    return _onto_spec(state, source, is_ordered=False)


def _require_numbered(layers: dict[str, str], source: Source) -> None:
    """Names tell the order of layers of one shape only if they count, as fc1 and fc2 do."""
    first: dict[str, str] = {}
    for name, shapes in layers.items():
        other = first.setdefault(shapes, name)
        if _stem(other) != _stem(name):
            raise BadInput(
                f"{source.path} keeps no order, and its layers {other} and {name} have the same "
                "shapes, so either could come first in model.layers. Number their names, or save "
                "the weights with torch.save(model.state_dict(), PATH)."
            )


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _require_telling_order(found: dict[str, str], pairs: dict[str, str], source: Source) -> None:
    """A file has its layers as they were defined. That is taken for the order of their use, unless
    their numbers or the model's other layers show that it is not."""
    keeps_order, last = list(pairs.values()) == list(found), dict[str, str]()
    for name, shapes in found.items():
        other, last[shapes] = last.get(shapes, name), name
        if not (natural(other) <= natural(name) if _stem(other) == _stem(name) else keeps_order):
            places = " and ".join(new for new, old in pairs.items() if old in (other, name))
            raise BadInput(
                f"{source.path}: its layers {other} and {name} have the same shapes, and the file "
                f"is not in the order of their use, so either could be model.layers {places}. "
                "In the state dict, number them by their use and put them in that order."
            )


def _corrupt(source: Source, error: Exception) -> BadInput:
    reason = str(error).partition("\n")[0].partition(". ")[0]
    return BadInput(f"{source.path} is cut or corrupt ({reason}). Copy or save it again.")


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and bool(value)
        and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in value.items())
    )


def _onto_spec(saved: Mapping[str, Tensor], source: Source, is_ordered: bool = True) -> Imported:
    if source.layers is None or source.input_shape is None:
        raise BadInput(
            f"{source.path} holds weights but no network. Name the experiment that has it "
            "(+exp=NAME), or give model=NAME with data=NAME or --input-shape."
        )
    state = {k: v for k, v in unwrap_state_dict(saved).items() if not k.endswith(_COUNTER)}
    # With no data to tell it, `auto` is the width of one of the file's layers, likely the last.
    widths = [len(tensor) for tensor in reversed(state.values()) if tensor.dim() and len(tensor)]
    found, problems = _layers(state), []
    for auto_size in [source.auto_size] if source.auto_size else dict.fromkeys(widths or [1]):
        try:
            config = ModelConfig.parse(model_of(source.layers), "model")
            weights = config.build(source.input_shape, auto_size).module.state_dict()
            needed = {k: v for k, v in weights.items() if not k.endswith(_COUNTER)}
            by_name = found == (wanted := _layers(needed))
            pairs = {name: name for name in wanted} if by_name else _paired(found, wanted, source)
            break
        except BadInput as problem:
            problems.append(problem)
    else:
        raise problems[0]
    if not by_name and is_ordered:
        _require_telling_order(found, pairs, source)
    elif not by_name:
        _require_numbered(found, source)
    for name, tensor in needed.items():
        layer, _, key = name.rpartition(".")
        weights[name] = state[f"{pairs[layer]}.{key}".lstrip(".")].to(tensor.dtype)
    renamed = ", ".join(f"{old} as {new}" for new, old in pairs.items() if old != new)
    notes = [f"Layers were matched by shape and order, not by name: {renamed}."] if renamed else []
    model = Model(Part(source.layers, weights), source.input_shape, auto_size)
    return Imported({"model": model}, notes)


def _layers(state: Mapping[str, Tensor]) -> dict[str, str]:
    """Each layer's tensors and their shapes, as text."""
    layers: dict[str, list[str]] = {}
    for name, tensor in state.items():
        layer, _, key = name.rpartition(".")
        layers.setdefault(layer, []).append(f"{key} {describe(tuple(tensor.shape))}")
    return {layer: ", ".join(sorted(tensors)) for layer, tensors in layers.items()}


def _paired(found: dict[str, str], wanted: dict[str, str], source: Source) -> dict[str, str]:
    """Each of the model's layers takes the file's first free layer of the same shapes."""
    free, pairs, problems = dict(found), {}, []
    for name, shapes in wanted.items():
        if (match := next((old for old in free if free[old] == shapes), None)) is None:
            problems.append(f"\n  only in the model: {name} ({shapes})")
        else:
            pairs[name] = match
            del free[match]
    unused = [f"\n  only in the file: {name} ({shapes})" for name, shapes in free.items()]
    if problems or unused:
        raise BadInput(
            f"{source.path} does not fit model.layers:{''.join(problems[:5] + unused[:5])}"
        )
    return pairs


PYTORCH = Importer("pytorch", lambda head: head[:4] == _ZIP or _BEFORE_ZIP in head, _read_pytorch)
SAFETENSORS = Importer("safetensors", lambda head: head[5:9] == b"\0\0\0{", _read_safetensors)
