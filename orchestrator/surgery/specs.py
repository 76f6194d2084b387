"""A spec with its weights: assembled from parts, or brought up to date after surgery."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from orchestrator.nets.fixed import ChannelAffine
from orchestrator.trees import TARGET, Tree

_NORMS = ("bn", "spatialbn", "affine")
_REWRITABLE = (*_NORMS, "fc", "conv", "deconv")


@dataclass(frozen=True)
class Part:
    """A layer or a list of layers, and the state dict of the module that it builds."""

    spec: Any
    weights: dict[str, Tensor] = field(default_factory=dict)

    def weights_under(self, prefix: object) -> dict[str, Tensor]:
        return {f"{prefix}.{name}": tensor for name, tensor in self.weights.items()}


def layer(kind: str, **keys: Any) -> Part:
    return Part({"type": kind, **keys})


def chain(parts: Sequence[Part]) -> Part:
    parts = parts or [layer("identity")]
    weights: dict[str, Tensor] = {}
    for index, part in enumerate(parts):
        weights |= part.weights_under(index)
    return Part([part.spec for part in parts], weights)


def container(kind: str, parts: Sequence[Part]) -> Part:
    """A `seq`, `branch` or `parallel`."""
    inner = chain(parts)
    return Part({"type": kind, "layers": inner.spec}, inner.weights)


def spec_of(model: Tree) -> Any:
    """The list of layers in a `model` section, or the section if it is the user's own module."""
    return model if TARGET in model else model["layers"]


def model_of(spec: Any) -> Tree:
    return spec if isinstance(spec, dict) else {"layers": spec}


def _kind(spec: Tree) -> str | None:
    """The arguments of the user's own module may have any names."""
    return None if TARGET in spec else spec["type"]


def _children(spec: Any) -> list[tuple[str, str, Any]]:
    """For each child: its name in the module, its key in the spec, and its spec."""
    if isinstance(spec, list):
        return [(str(index), str(index), child) for index, child in enumerate(spec)]
    kind = _kind(spec)
    if kind == "repeat":
        return [(str(copy), "layers", spec["layers"]) for copy in range(spec["times"])]
    if kind == "residual":
        pairs = (("body", "layers"), ("shortcut", "shortcut"))
        return [(name, key, spec[key]) for name, key in pairs if spec.get(key) is not None]
    if kind in ("seq", "branch", "parallel"):
        return [(name, f"layers.{key}", child) for name, key, child in _children(spec["layers"])]
    return []


def _leaves(
    spec: Any, name: str = "", path: str = "model.layers"
) -> Iterator[tuple[str, str, Any]]:
    """Each layer that holds no others: its module's name, its override path and its spec."""
    if not (children := _children(spec)) and isinstance(spec, dict):
        yield name, path, spec
    for child_name, key, child in children:
        yield from _leaves(child, f"{name}.{child_name}".lstrip("."), f"{path}.{key}")


def opaque_modules(spec: Any) -> list[str]:
    """Modules, such as the user's own, for whose changed insides a spec has no words."""
    return [name for name, _, leaf in _leaves(spec) if _kind(leaf) not in _REWRITABLE]


def override_path(spec: Any, name: str) -> str:
    """Where a module stands in the spec: model.layers.4.layers.1 for 4.body.1."""
    for leaf, path, _ in _leaves(spec):
        if f"{name}.".startswith(f"{leaf}."):
            return path if name == leaf else f"{path} ({name.removeprefix(f'{leaf}.')})"
    return name


def with_classes_regrouped(model: Part, groups: list[list[int]], auto_size: int | None) -> Part:
    """`auto` becomes the old number of classes, which the weights still have."""
    model = model if isinstance(model.spec, list) else chain([model])
    body, softmax = _parted_at_softmax(_sized(model.spec, auto_size))
    return Part([*body, {"type": "regroup", "groups": groups}, *softmax], model.weights)


def _sized(spec: Any, auto_size: int | None) -> Any:
    if isinstance(spec, list):
        return [_sized(item, auto_size) for item in spec]
    if not isinstance(spec, dict):
        return spec
    sizes = {key: auto_size for key in spec.keys() - {"input_shape"} if spec[key] == "auto"}
    return {key: _sized(value, auto_size) for key, value in spec.items()} | sizes


def _parted_at_softmax(spec: list[Any]) -> tuple[list[Any], list[Any]]:
    """The layers before a final softmax, and that softmax if there is one."""
    last: Any = spec[-1] if spec else {"type": "identity"}
    if isinstance(last, list) or _kind(last) == "seq":
        inner, softmax = _parted_at_softmax(last if isinstance(last, list) else last["layers"])
        return [*spec[:-1], inner], softmax
    return (spec[:-1], [last]) if _kind(last) in ("softmax", "logsoftmax") else (spec, [])


def respecified(spec: Any, module: nn.Module) -> Part:
    """The spec and weights of `module`, which `spec` built before norms were folded or frozen."""
    return _part(spec, module) or layer("identity")


def _part(spec: Any, module: nn.Module) -> Part | None:
    """None for a norm that is gone."""
    parts = {name: _part(child, module.get_submodule(name)) for name, _, child in _children(spec)}
    remaining = [part for part in parts.values() if part]
    if isinstance(spec, list):
        return chain(remaining)
    kind = _kind(spec)
    if kind in ("seq", "repeat"):
        # The copies of a repeat need not have changed alike.
        return container("seq", remaining)
    if kind in ("branch", "parallel"):
        return container(kind, [part or layer("identity") for part in parts.values()])
    if kind == "residual":
        body = parts["body"] or chain([])
        shortcut = parts.get("shortcut") or Part(
            None, module.get_submodule("shortcut").state_dict()
        )
        return Part(
            {**spec, "layers": body.spec} | ({"shortcut": shortcut.spec} if shortcut.spec else {}),
            body.weights_under("body") | shortcut.weights_under("shortcut"),
        )
    if kind in _NORMS and isinstance(module, nn.Identity):
        return None
    if isinstance(module, ChannelAffine):
        spec = {"type": "affine"}
    elif spec.get("bias") is False and "bias" in module.state_dict():
        spec = {**spec, "bias": True}
    return Part(spec, module.state_dict())
