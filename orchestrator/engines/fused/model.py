"""Several copies of one network, with their weights stacked, evaluated by one `vmap` call."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from orchestrator.engines.engine import Tensors
from orchestrator.engines.local import channels_last
from orchestrator.tasks.classification import scorer


class _GivenMask(nn.Module):
    """Takes a dropout layer's place, so that each member can bring the mask it would draw alone."""

    mask: Tensor

    def __init__(self, ratio: float) -> None:
        super().__init__()
        self.ratio = ratio
        self.register_buffer("mask", torch.ones(()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mask


class StackedModel:
    def __init__(self, model: nn.Module, members: Sequence[Tensors]) -> None:
        self._model = channels_last(copy.deepcopy(scorer(model))).train()
        for parent in list(self._model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.Dropout) and child.p > 0:
                    setattr(parent, name, _GivenMask(child.p))
        self.state = {name: torch.stack([m[name] for m in members]) for name in members[0]}
        self.parameters = {
            name: self.state[name].requires_grad_() for name, _ in self._model.named_parameters()
        }
        self._dropouts = {n: m for n, m in self._model.named_modules() if isinstance(m, _GivenMask)}
        self._mask_layouts: dict[int, list[tuple[str, Tensor]]] = {}
        self._forward = torch.vmap(
            lambda state, x: torch.func.functional_call(self._model, state, x)
        )

    def __call__(self, inputs: Sequence[Tensor], generators: Sequence[torch.Generator]) -> Tensor:
        """Takes a batch per member, and returns scores shaped members x batch x classes."""
        masks = {
            f"{name}.mask": torch.stack([self._draw(name, like, source) for source in generators])
            for name, like in self._layouts(inputs[0])
        }
        scores: Tensor = self._forward(self.state | masks, torch.stack(list(inputs)))
        return scores

    def member(self, index: int) -> Tensors:
        return {name: stack[index].detach() for name, stack in self.state.items()}

    def _draw(self, name: str, like: Tensor, generator: torch.Generator) -> Tensor:
        kept = 1 - self._dropouts[name].ratio
        return torch.empty_like(like).bernoulli_(kept, generator=generator).div_(kept)

    def _layouts(self, batch: Tensor) -> list[tuple[str, Tensor]]:
        """What each dropout layer gets, in order. The memory layout decides where numbers fall."""
        if self._dropouts and len(batch) not in self._mask_layouts:
            seen = self._mask_layouts[len(batch)] = []
            hooks = [
                layer.register_forward_pre_hook(lambda _, x, name=name: seen.append((name, x[0])))
                for name, layer in self._dropouts.items()
            ]
            with torch.no_grad():
                self._model(batch)
            for hook in hooks:
                hook.remove()
        return self._mask_layouts.get(len(batch), [])
