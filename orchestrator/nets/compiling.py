"""`train.compile`: the whole network as one graph, with its weights' names unchanged."""

from typing import Any

import torch
from torch import nn


def compile_in_place(model: nn.Module) -> None:
    """`Module.compile` skips the code in torch.nn, and so every layer of a plain Sequential."""

    def call(*inputs: Any, **named: Any) -> Any:
        return model._call_impl(*inputs, **named)

    model._compiled_call_impl = torch.compile(call)


def is_compiled(model: nn.Module) -> bool:
    return model._compiled_call_impl is not None
