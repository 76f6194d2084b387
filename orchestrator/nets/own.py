"""The user's own `nn.Module` as a layer, or as the whole model."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.nets.extra_state import keep_extra_state
from orchestrator.nets.outputs import scores_of
from orchestrator.nets.shapes import Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site
from orchestrator.schema import Config
from orchestrator.usercode.randomness import generators_kept
from orchestrator.usercode.targets import Call
from orchestrator.usercode.tracebacks import user_errors

_DRY_RUN_BATCH = 2


class Feed(Config):
    """How the user's Dataset gives a model its inputs."""

    # Those of a dict's items.
    names: list[str] | None = None
    label: str | None = None
    dtypes: list[str] = []


@LAYERS.register_own
class OwnLayer(Call, Layer):
    type: str = "python"
    # Only the whole model has one. It is no key, and is not saved.
    feed: Feed | None = None

    def build(self, shape: Shape, site: Site) -> Built:
        module = self.call(site.path, **self._inferred(shape, site))
        if not isinstance(module, nn.Module):
            site.fail(f"{self.target} gave a {type(module).__name__}, not a torch.nn.Module.")
        # Code that calls .view() on an image fails on the channels-last layout.
        vars(module)["keeps_layout"] = True
        module.register_forward_pre_hook(_channels_first)
        keep_extra_state(module)
        with user_errors(f"{site.path}: {self.target}, on an input of Nx{describe(shape)},"):
            inputs, output = _dry_run(module, shape, self.feed or Feed())
            output_shape = self._shape_of(output, site)
            # For `scorer`, which gives tasks and predictions the plain scores.
            vars(module)["gives_more"] = not isinstance(output, Tensor)
            vars(module)["gives_probabilities"] = _gives_probabilities(module, inputs, output)
        return module, output_shape

    def _inferred(self, shape: Shape, site: Site) -> dict[str, Any]:
        parameters, inferred = self.parameters(site.path), dict[str, Any]()
        for name, value in self.arguments.items():
            parameter = parameters.get(name)
            takes_text = parameter and (
                isinstance(parameter.default, str) or parameter.annotation in (str, "str")
            )
            if value == "auto" and not takes_text:
                inferred[name] = site.size("auto", name)
        if "input_shape" in parameters and self.arguments.get("input_shape", "auto") == "auto":
            inferred["input_shape"] = shape
        return inferred

    def _shape_of(self, output: Any, site: Site) -> Shape:
        if isinstance(output, list | tuple):
            return [() if _is_loss(part) else self._shape_of(part, site) for part in output]
        if not isinstance(output, Tensor):
            if not isinstance(self, OwnModel):
                site.fail(
                    f"{self.target} returned a {type(output).__name__}. Return a tensor, or a list "
                    "or tuple of tensors."
                )
            output = scores_of(output)
        if output.shape[:1] != (_DRY_RUN_BATCH,):
            site.fail(
                f"{self.target} turned a batch of {_DRY_RUN_BATCH} into "
                f"{describe(tuple(output.shape))}. The first axis must stay the batch."
            )
        return tuple(output.shape[1:])


class OwnModel(OwnLayer):
    """Built without a container around it, so that its state dict is the module's own."""


def _channels_first(module: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, list | tuple):
        return type(inputs)(_channels_first(module, part) for part in inputs)
    if isinstance(inputs, Tensor) and inputs.dim() == 4 and inputs.stride(1) == 1:
        return inputs.clone(memory_format=torch.contiguous_format)
    return inputs


def _is_loss(part: Any) -> bool:
    return part is None or (isinstance(part, Tensor) and not part.dim())


class _Caller:
    """A hook that hands the inputs, a tensor or a list of them, over as `forward` takes them."""

    def __init__(self, names: list[str] | None, style: str, taken: list[str]) -> None:
        self._names, self._style, self._taken = names or [], style, taken
        self.acts = style != "one"

    def __call__(self, module: nn.Module, given: Any, keywords: dict[str, Any]) -> Any:
        if len(given) != 1:
            return None
        parts = given[0] if isinstance(given[0], list) else list(given)
        if self._style == "spread":
            return tuple(parts), keywords
        if len(parts) != len(self._names) or not isinstance(parts[0], Tensor):
            return None  # The user's own call, on a model that was loaded.
        named = dict(zip(self._names, parts, strict=True))
        if self._style == "dict":
            return (named,), keywords
        return (), {name: named[name] for name in self._taken} | keywords


def _callers(module: nn.Module, shape: Shape, feed: Feed) -> list[_Caller]:
    """Those to try, the likeliest first."""
    parameters, names = inspect.signature(module.forward).parameters, feed.names or []
    positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    taken = [name for name in names if name in parameters or takes_any]
    several = isinstance(shape, list) and len(positional) > 1
    if label := next((name for name in (feed.label, "labels") if name in parameters), None):
        vars(module)["target_keyword"] = label if feed.label else None
    if any(name in parameters for name in names) or (taken and not positional):
        vars(module)["unused_inputs"] = [name for name in names if name not in taken]
        styles = ["keywords"]
    elif names and isinstance(shape, list):
        styles = ["spread"] if several else ["dict", "one"]
    elif names:
        styles = ["one", "dict"]
    else:
        styles = ["one", "spread"] if several else ["one"]
        styles = (
            styles[::-1] if several and positional[1].default is positional[1].empty else styles
        )
    return [_Caller(feed.names, style, taken) for style in styles]


def _dry_run(module: nn.Module, shape: Shape, feed: Feed) -> tuple[Any, Any]:
    """Leaves on the module the first caller that works. Returns the inputs and the output."""
    errors = []
    for caller in _callers(module, shape, feed):
        hook = module.register_forward_pre_hook(caller, with_kwargs=True) if caller.acts else None
        for inputs in _made_up(shape, feed):
            try:
                return inputs, _evaluated(module, inputs)
            except (RuntimeError, IndexError, TypeError, AttributeError) as error:
                errors.append(error)
        if hook:
            hook.remove()
    raise errors[0]


def _evaluated(module: nn.Module, inputs: Any) -> Any:
    """In evaluation mode, which leaves running statistics alone."""
    modes = {part: part.training for part in module.modules()}
    try:
        with torch.no_grad():
            return module.eval()(inputs)
    finally:
        for part, training in modes.items():
            part.training = training


def _made_up(shape: Shape, feed: Feed) -> Iterator[Any]:
    """An embedding needs integers, and a length or a mask must not be 0."""
    if any(dtype != "float32" for dtype in feed.dtypes):
        shapes = shape if isinstance(shape, list) else [shape]
        kinds = [
            {"int64": torch.long, "bool": torch.bool}.get(d, torch.float32) for d in feed.dtypes
        ]
        ones = [_zeros(part, kind).fill_(1) for part, kind in zip(shapes, kinds, strict=True)]
        yield ones if isinstance(shape, list) else ones[0]
    yield from (_zeros(shape, dtype) for dtype in (torch.float32, torch.long))


def _zeros(shape: Shape, dtype: torch.dtype) -> Any:
    if isinstance(shape, list):
        return [_zeros(part, dtype) for part in shape]
    return torch.zeros(_DRY_RUN_BATCH, *shape, dtype=dtype)


def _gives_probabilities(module: nn.Module, inputs: Any, output: Any) -> bool:
    """Whether it ends in a softmax, which cross-entropy would then apply a second time."""

    def sums_to_one(output: Any) -> bool:
        scores = scores_of(output).float()
        wide = scores.dim() > 1 and scores.shape[-1] > 1
        return wide and bool((scores >= 0).all() and ((scores.sum(-1) - 1).abs() < 1e-3).all())

    def varied(part: Any) -> Any:
        if isinstance(part, list):
            return [varied(each) for each in part]
        ramp = torch.arange(part.numel()).reshape(part.shape).sin().abs()
        return part + ramp if part.is_floating_point() else part

    if scores_of(output).is_meta or not sums_to_one(output):
        return False
    # On zeros, a bias alone could look like it.
    with generators_kept():
        return sums_to_one(_evaluated(module, varied(inputs)))
