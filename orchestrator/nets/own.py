"""The user's own `nn.Module` as a layer, or as the whole model."""

from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.nets.shapes import Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site
from orchestrator.usercode.targets import Call
from orchestrator.usercode.tracebacks import user_errors

_DRY_RUN_BATCH = 2


@LAYERS.register_own
class OwnLayer(Call, Layer):
    type: str = "python"

    def build(self, shape: Shape, site: Site) -> Built:
        module = self.call(site.path, **self._inferred(shape, site))
        if not isinstance(module, nn.Module):
            site.fail(f"{self.target} gave a {type(module).__name__}, not a torch.nn.Module.")
        # Code that calls .view() on an image fails on the channels-last layout.
        vars(module)["keeps_layout"] = True
        module.register_forward_pre_hook(_channels_first)
        with user_errors(f"{site.path}: {self.target}, on an input of Nx{describe(shape)},"):
            return module, self._shape_of(_dry_run(module, shape), site)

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
            return [self._shape_of(part, site) for part in output]
        if not isinstance(output, Tensor):
            site.fail(
                f"{self.target} returned a {type(output).__name__}. Return a tensor, or a list or "
                "tuple of tensors."
            )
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


def _dry_run(module: nn.Module, shape: Shape) -> Any:
    """In evaluation mode, which leaves running statistics alone. An embedding needs integers."""
    modes = {part: part.training for part in module.modules()}
    errors = []
    try:
        for dtype in (torch.float32, torch.long):
            try:
                with torch.no_grad():
                    return module.eval()(_zeros(shape, dtype))
            except (RuntimeError, IndexError) as error:
                errors.append(error)
        raise errors[0]
    finally:
        for part, training in modes.items():
            part.training = training


def _zeros(shape: Shape, dtype: torch.dtype) -> Any:
    if isinstance(shape, list):
        return [_zeros(part, dtype) for part in shape]
    return torch.zeros(_DRY_RUN_BATCH, *shape, dtype=dtype)
