"""Where each tensor of one forward pass came from, and how often it was read.

Watching a real pass works on any module, also one with control flow that torch.fx cannot trace.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orchestrator.surgery.agreement import evaluating, tensors_in

_METADATA = {"__get__", "__len__", "size", "dim", "numel"}


@dataclass(eq=False)
class Value:
    # Held so that no other tensor takes its id.
    tensor: Tensor
    # A watched module, or the name of a function.
    producer: nn.Module | str
    # What that module was given.
    source: "Value | None" = None
    reads: int = 0


class Dataflow(TorchFunctionMode):
    """`watched` modules take one tensor and give one, and each call of one is a single step."""

    def __init__(
        self, model: nn.Module, inputs: tuple[Any, ...], watched: Iterable[nn.Module]
    ) -> None:
        super().__init__()
        # The result of each call.
        self.calls: dict[nn.Module, list[Value]] = defaultdict(list)
        self._values: dict[int, Value] = {}
        self._inside = False
        with ExitStack() as hooks:
            for module in watched:
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave, with_kwargs=True))
            inputs = copy.deepcopy(inputs)
            with evaluating(model), self:
                self._read(model(*inputs))

    def was_read(self, tensor: Tensor) -> bool:
        """Whether anything but a watched module's own arithmetic used this parameter or buffer."""
        return id(tensor) in self._values

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._inside:
            name, made = getattr(func, "__name__", "a function"), list(tensors_in(result))
            if made or name not in _METADATA:
                self._read([args, kwargs])
            for tensor in made:
                self._values[id(tensor)] = Value(tensor, name)
        return result

    def _read(self, given: Any) -> list[Value]:
        values = [self._values.setdefault(id(t), Value(t, "an input")) for t in tensors_in(given)]
        for value in values:
            value.reads += 1
        return values

    def _enter(self, *_: object) -> None:
        self._inside = True

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            # Identity and dropout hand back the very tensor that they were given.
            output = output.view_as(output)
            value = self._values[id(output)] = Value(output, module, self._read([args, kwargs])[0])
            self.calls[module].append(value)
        else:
            self._read([args, kwargs])
        self._inside = False
        return output
