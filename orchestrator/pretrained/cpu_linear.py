"""Linear layers that multiply through oneDNN on a CPU with AVX-512.

PyTorch multiplies fp32 matrices with MKL, which leaves AVX-512 unused on AMD's processors.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import pytorch_utils

from orchestrator.usercode.settings import default_variables

# Below these, preparing a product for its shape takes longer than it saves.
_LEAST_WEIGHTS, _LEAST_ROWS = 1 << 16, 32
# Of oneDNN's cache of kernels, and of the one that PyTorch keeps before it.
_CAPACITIES, _KERNELS_KEPT = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), 6


def _is_faster() -> bool:
    backends: Any = torch.backends
    return bool(backends.mkldnn.is_available() and backends.cpu.get_cpu_capability() == "AVX512")


@cache
def keep_few_kernels() -> None:
    """Texts have a new shape at each step, and oneDNN would keep half a megabyte for each of 1,024.

    It reads the limits at its first use, and they are not for the processes that this one starts.
    """
    if not _is_faster():
        return
    with default_variables(dict.fromkeys(_CAPACITIES, str(_KERNELS_KEPT))):
        _linear(torch.ones(1, 1), torch.ones(1, 1))


def speed_up_linear_layers(model: nn.Module) -> None:
    if not _is_faster():
        return
    faster = {nn.Linear: Linear, pytorch_utils.Conv1D: Conv1D}
    for layer in model.modules():
        if (kind := faster.get(type(layer))) and next(layer.parameters()).numel() >= _LEAST_WEIGHTS:
            layer.__class__ = kind


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if _suits(input, self.weight):
            return _linear(input, self.weight, self.bias)
        return super().forward(input)


class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weights are transposed."""

    def forward(self, x: Tensor) -> Any:
        if _suits(x, self.weight):
            return _linear(x, self.weight.T, self.bias)
        return super().forward(x)  # type: ignore[no-untyped-call]


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    return bool(
        not torch.compiler.is_compiling()
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.enabled
        and inputs.numel() >= _LEAST_ROWS * inputs.shape[-1]
    )


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Reshaped out here, since a view that a Function makes cannot be changed in place.
    outputs: Tensor = _Product.apply(inputs.flatten(0, -2), weight, bias)  # type: ignore[no-untyped-call]
    return outputs.view(*inputs.shape[:-1], len(weight))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        # Only the weight's gradient needs the inputs, which would else be held for nothing.
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> Any:
        (inputs, weight), needs = context.saved_tensors, context.needs_input_grad
        return (
            _linear(outer[0], weight.T) if needs[0] else None,
            _linear(outer[0].T, inputs.contiguous().T) if needs[1] else None,
            outer[0].sum(0) if needs[2] else None,
        )
