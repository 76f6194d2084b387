"""Several copies of one network, with their weights stacked, evaluated by one `vmap` call."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orchestrator.training.engine import Tensors

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)


class _Dropouts(TorchFunctionMode):
    """Has `instead` make every dropout call, whether a layer or the user's own code makes it."""

    def __init__(self, instead: Callable[[Callable[..., Tensor], Tensor, bool], Tensor]) -> None:
        self._instead = instead

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DROPOUTS and kwargs["training"] and kwargs["p"]:
            return self._instead(partial(func, **kwargs), args[0], kwargs["inplace"])
        return func(*args, **(kwargs or {}))


class StackedModel:
    """`model` gives only the structure. Each member draws the masks that its seed would alone."""

    def __init__(
        self,
        model: nn.Module,
        members: Sequence[Tensors],
        seeds: Sequence[int],
    ) -> None:
        self._model = model.train()
        own = model.state_dict(keep_vars=True)
        # Tied weights have several names, and one stack.
        first = {id(tensor): name for name, tensor in reversed(own.items())}
        self._stack_of = {name: first[id(tensor)] for name, tensor in own.items()}
        self._state = {
            name: torch.stack([member[name] for member in members])
            for name in dict.fromkeys(self._stack_of.values())
        }
        self.parameters = {
            name: stack.requires_grad_()
            for name, stack in self._state.items()
            if own[name].requires_grad
        }
        self._generator = torch.default_generator
        self._draws = [self._generator.manual_seed(seed).get_state() for seed in seeds]
        # By batch size, a function for each dropout call that draws its mask.
        self._dropouts: dict[int, list[Callable[[], Tensor]]] = {}
        self._forward = torch.vmap(self._one)

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """Takes a batch per member, and returns outputs shaped members x batch x anything."""
        outputs: Tensor = self._forward(self._state, self._masks(inputs[0]), torch.stack([*inputs]))
        return outputs

    def members(self) -> list[Tensors]:
        """Each one's state dict."""
        rows = {name: stack.detach().unbind() for name, stack in self._state.items()}
        return [
            {name: rows[stack][member] for name, stack in self._stack_of.items()}
            for member in range(len(self._draws))
        ]

    def _one(self, state: Tensors, masks: list[Tensor], inputs: Tensor) -> Any:
        remaining = iter(masks)

        def masked(_: Any, x: Tensor, in_place: bool) -> Tensor:
            return x.mul_(next(remaining)) if in_place else x * next(remaining)

        with _Dropouts(masked) if masks else nullcontext():
            return torch.func.functional_call(self._model, state, inputs)

    def _masks(self, batch: Tensor) -> list[Tensor]:
        if len(batch) not in self._dropouts:
            self._dropouts[len(batch)] = self._find_dropouts(batch)
        dropouts, masks = self._dropouts[len(batch)], []
        for member, draws in enumerate(self._draws if dropouts else ()):
            self._generator.set_state(draws)
            masks.append([draw() for draw in dropouts])
            self._draws[member] = self._generator.get_state()
        return [torch.stack(of_one_call) for of_one_call in zip(*masks, strict=True)]

    def _find_dropouts(self, batch: Tensor) -> list[Callable[[], Tensor]]:
        found = []

        def note(dropout: Callable[..., Tensor], x: Tensor, in_place: bool) -> Tensor:
            # The memory layout decides where the random numbers fall.
            ones = torch.ones_like(x)
            found.append(lambda: dropout(ones.clone() if in_place else ones))
            return x

        with torch.no_grad(), _Dropouts(note):
            self._model(batch.clone())
        return found
