"""The weights of a Progressive GAN of either era, in PyTorch's layout and already scaled."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import BadInput
from orchestrator.surgery.specs import Part


@dataclass(frozen=True)
class Weights:
    # Weight and bias by TensorFlow's name for the layer, such as 8x8/Conv0.
    layers: dict[str, tuple[Tensor, Tensor]]
    # The image's side is 2 ** stages.
    stages: int
    lod: float

    def part(self, name: str) -> Part:
        weight, bias = self.layers[name]
        kind = {"type": "fc"} if weight.dim() == 2 else {"type": "conv", "kw": weight.shape[-1]}
        return Part({**kind, "nop": len(weight)}, {"weight": weight, "bias": bias})


def side(stage: int) -> str:
    return f"{2**stage}x{2**stage}"


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, np.float32))


def tensorflow_weights(state: dict[str, Any], scaled: bool) -> Weights:
    variables = {name: _tensor(array) for name, array in state["variables"]}
    lod, layers = float(variables.pop("lod")), {}
    for name in [key.removesuffix("/weight") for key in variables if key.endswith("/weight")]:
        weight, bias = variables.pop(f"{name}/weight"), variables.pop(f"{name}/bias")
        if weight.dim() == 2:
            weight = weight.T
        elif name.endswith("_up"):
            # The fused layer equals upsampling, then a convolution with the flipped kernel.
            name, weight = name.removesuffix("_up"), weight.permute(2, 3, 0, 1).flip(2, 3)
        else:
            weight = weight.permute(3, 2, 0, 1)
        gain = 1 if re.match("ToRGB|4x4/Dense1", name) else math.sqrt(2)
        if name == "4x4/Dense":
            gain, bias = gain / 4, bias.repeat_interleave(16)
        layers[name] = (weight * (gain / math.sqrt(weight[0].numel()) if scaled else 1), bias)
    if variables:
        raise BadInput(f"it has the unknown variable {next(iter(variables))!r}")
    return Weights(layers, 1 + sum("RGB_lod" in name for name in layers), lod)


def theano_weights(state: dict[str, Any], scaled: bool, generator: bool) -> Weights:
    arrays, each = [_tensor(array) for array in state["param_values"]], 2 + scaled
    groups = [arrays[start : start + each] for start in range(0, len(arrays), each)]
    stages, layers = len(groups) // 3 + 1, {}
    for name, group in zip(_theano_order(stages, generator), groups, strict=True):
        weight, bias = group[0] * (float(group[1]) if scaled else 1), group[each - 1]
        if name == "4x4/Dense":
            weight, bias = weight.permute(0, 2, 3, 1).flatten(0, 2), bias.repeat_interleave(16)
        elif name == "4x4/Dense0":
            weight = weight.flip(2, 3).flatten(1)
        elif name == "4x4/Dense1":
            weight = weight.T
        else:
            # Theano's convolutions flip their kernels.
            weight = weight.T[:, :, None, None] if "RGB" in name else weight.flip(2, 3)
        layers[name] = (weight, bias)
    return Weights(layers, stages, float(_tensor(state["toplevel_params"]["cur_lod"])))


def _theano_order(stages: int, generator: bool) -> Iterator[str]:
    if generator:
        yield from ("4x4/Dense", "4x4/Conv")
        for stage in range(3, stages + 1):
            yield from (f"{side(stage)}/Conv0", f"{side(stage)}/Conv1")
        yield from (f"ToRGB_lod{lod}" for lod in range(stages - 1))
    else:
        yield "FromRGB_lod0"
        for lod, stage in enumerate(range(stages, 2, -1), 1):
            yield from (f"{side(stage)}/Conv0", f"{side(stage)}/Conv1", f"FromRGB_lod{lod}")
        yield from ("4x4/Conv", "4x4/Dense0", "4x4/Dense1")
