"""A module's `get_extra_state()`, which may be any plain data, as one tensor of its state dict."""

from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.usercode.serialising import pack, unpack

_EXTRA = "_extra_state"
# Ends the name of such a tensor, whose size may change.
PACKED = f"{_EXTRA}_packed"
_LAYOUT, _TENSOR = "layout", "tensor/"


def keep_extra_state(module: nn.Module) -> None:
    for part in module.modules():
        if type(part).get_extra_state is not nn.Module.get_extra_state:
            part.register_state_dict_post_hook(_pack)
            part.register_load_state_dict_pre_hook(_unpack)


def _pack(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + _EXTRA not in state or isinstance(state[prefix + _EXTRA], Tensor):
        return
    try:
        tensors, layout = pack(state.pop(prefix + _EXTRA))
    except OrchestratorError as error:
        raise BadInput(f"model: {type(module).__name__}.get_extra_state(): {error}") from None
    named = {_TENSOR + n: t.detach().cpu().contiguous().clone() for n, t in tensors.items()}
    content = bytearray(save(named | {_LAYOUT: layout}))
    state[prefix + PACKED] = torch.frombuffer(content, dtype=torch.uint8)


def _unpack(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + PACKED in state:
        named = load(state.pop(prefix + PACKED).cpu().numpy().tobytes())
        tensors = {
            name.removeprefix(_TENSOR): tensor for name, tensor in named.items() if name != _LAYOUT
        }
        state[prefix + _EXTRA] = unpack(tensors, named[_LAYOUT])
