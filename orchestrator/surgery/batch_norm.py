"""Folds batch norms into the layers before them, or freezes them. Works on any module."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.nets.fixed import ChannelAffine
from orchestrator.surgery.agreement import TOLERANCE, outputs_of, require_agreement
from orchestrator.surgery.dataflow import Dataflow
from orchestrator.surgery.wrappers import unwrap

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
NORMS = (*BATCH_NORMS, ChannelAffine)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LINEAR = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
# By the rank of a batch.
_MAX_POOLS: dict[type, int] = {nn.MaxPool1d: 3, nn.MaxPool2d: 4, nn.MaxPool3d: 5}
_IDLE = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


@dataclass(frozen=True)
class Rewrite:
    module: nn.Module
    # Names of the batch norms that were folded or frozen.
    changed: list[str]
    # Why each of the others stayed.
    kept: dict[str, str]
    # The largest change in any output.
    difference: float


def fold_batch_norms(
    model: nn.Module, *inputs: Any, tolerance: float = TOLERANCE, skip: Collection[str] = ()
) -> Rewrite:
    """A copy, with an Identity for each folded norm.

    `inputs` are example arguments for `model`. Modules named in `skip` are left alone, with all
    that they hold.
    """
    wiring = Wiring(unwrap(model), inputs, skip)
    folded: dict[nn.Module, nn.Module] = {}
    reasons = {}
    for norm in wiring.norms:
        found = wiring.layer_before(norm, folded)
        if isinstance(found, str):
            reasons[norm] = found
        else:
            _absorb(found, *_scale_and_shift(norm))
            folded[norm] = nn.Identity()
    return _finish(wiring, folded, reasons, "Folding", tolerance)


def freeze_batch_norms(
    model: nn.Module, *inputs: Any, tolerance: float = TOLERANCE, skip: Collection[str] = ()
) -> Rewrite:
    """A copy whose batch norms are constant scales and shifts, in training too."""
    wiring = Wiring(unwrap(model), inputs, skip)
    frozen: dict[nn.Module, nn.Module] = {}
    reasons: dict[nn.Module, str] = {}
    for norm in wiring.norms:
        if isinstance(norm, BATCH_NORMS):
            if reason := wiring.why_irreplaceable(norm):
                reasons[norm] = reason
            else:
                dtype = next(norm.buffers()).dtype
                frozen[norm] = ChannelAffine(*(t.to(dtype) for t in _scale_and_shift(norm)))
    return _finish(wiring, frozen, reasons, "Freezing", tolerance)


class Wiring:
    """What feeds each norm, as one pass over `inputs` shows it."""

    def __init__(
        self, model: nn.Module, inputs: tuple[Any, ...], skip: Collection[str] = ()
    ) -> None:
        self.model, self.inputs, self.outputs = model, inputs, outputs_of(model, inputs)
        self._skipped = {module for name in skip for module in model.get_submodule(name).modules()}
        watched = [module for module in model.modules() if _is_plain(module)]
        self._flow = Dataflow(model, inputs, watched)
        self._owners = Counter(id(t) for module in model.modules() for t in _own_tensors(module))
        # In the order of their use, so that the first of a row is folded first.
        in_order = dict.fromkeys([*self._flow.calls, *model.modules()])
        self.norms: list[nn.Module] = [module for module in in_order if isinstance(module, NORMS)]

    def why_irreplaceable(self, norm: nn.Module) -> str | None:
        if norm in self._skipped:
            return "it is inside a layer that is left alone"
        if not _is_plain(norm):
            return "it has hooks or arithmetic of its own"
        if isinstance(norm, BATCH_NORMS) and norm.running_var is None:
            return "it keeps no running statistics"
        if any(map(self._flow.was_read, _own_tensors(norm))):
            return "its weights are also used elsewhere"
        return None

    def layer_before(
        self, norm: nn.Module, gone: Mapping[nn.Module, object], through_pools: bool = True
    ) -> nn.Module | str:
        """The linear or convolution layer that can absorb this norm exactly, or why none can."""
        if reason := self.why_irreplaceable(norm):
            return reason
        if len(calls := self._flow.calls[norm]) != 1:
            return "it is shared" if calls else "the example input does not reach it"
        value, widely_read = calls[0].source, False
        while value is not None:
            step, widely_read = value.producer, widely_read or value.reads > 1
            if isinstance(step, _LINEAR):
                if widely_read:
                    return "the output of the layer before it is also used elsewhere"
                return self._why_unfit(step, value.tensor) or step
            if through_pools and _MAX_POOLS.get(type(step)) == value.tensor.dim():
                if (_scale_and_shift(norm)[0] < 0).any():
                    return "it follows max pooling and has a negative scale"
            elif not (isinstance(step, _IDLE) or step in gone):
                name = step if isinstance(step, str) else type(step).__name__
                return f"it follows {name}, not a linear or convolution layer"
            value = value.source
        raise AssertionError("every watched module has a source")

    def _why_unfit(self, layer: nn.Module, output: Tensor) -> str | None:
        if layer in self._skipped:
            return "the layer before it is left alone"
        if len(self._flow.calls[layer]) > 1 or any(
            self._owners[id(t)] > 1 or self._flow.was_read(t) for t in _own_tensors(layer)
        ):
            return "the layer before it is shared"
        if output.dim() != layer.get_parameter("weight").dim():
            return "it normalises another axis than the one that the layer before it computes"
        return None


def output_channels(layer: Any) -> Tensor:
    """For each entry of a linear or convolution layer's weight, the channel that it adds to."""
    weight = layer.weight
    channels = torch.arange(len(weight), device=weight.device)
    if isinstance(layer, _TRANSPOSED):  # in, out / groups, ...
        by_group = torch.arange(layer.out_channels, device=weight.device).view(layer.groups, -1)
        channels = by_group.repeat_interleave(len(weight) // layer.groups, 0)
    return channels.view(*channels.shape, *[1] * (weight.dim() - channels.dim())).expand_as(weight)


@torch.no_grad()
def _absorb(layer: Any, scale: Tensor, shift: Tensor) -> None:
    weight, bias = layer.weight, shift if layer.bias is None else layer.bias * scale + shift
    weight.copy_(weight * scale[output_channels(layer)])
    layer.bias = nn.Parameter(bias.to(weight.dtype), weight.requires_grad)


@torch.no_grad()
def _scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    if isinstance(norm, ChannelAffine):
        return norm.scale.double(), norm.shift.double()
    scale = (norm.running_var.double() + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    return scale, (0 if norm.bias is None else norm.bias) - norm.running_mean * scale


def _is_plain(module: nn.Module) -> bool:
    """Whether it computes exactly what PyTorch's class of that kind does."""
    kinds = (*NORMS, *_LINEAR, *_MAX_POOLS, *_IDLE)
    kind = next((kind for kind in kinds if isinstance(module, kind)), None)
    methods = ("forward", "_conv_forward")
    return (
        kind is not None
        and all(getattr(type(module), m, None) is getattr(kind, m, None) for m in methods)
        # A parametrisation, such as weight norm, is a child or a hook.
        and not (module._modules or module._forward_hooks or module._forward_pre_hooks)
    )


def _own_tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(recurse=False), module.buffers(recurse=False))


def _finish(
    wiring: Wiring,
    replacements: dict[nn.Module, nn.Module],
    reasons: dict[nn.Module, str],
    operation: str,
    tolerance: float,
) -> Rewrite:
    model = wiring.model
    names = {module: name for name, module in model.named_modules()}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and module in replacements:
            model.set_submodule(name, replacements[module].train(module.training))
    model = replacements.get(model, model)
    return Rewrite(
        model,
        [names[module] for module in replacements],
        {names[module]: reason for module, reason in reasons.items()},
        require_agreement(wiring.outputs, outputs_of(model, wiring.inputs), operation, tolerance),
    )
