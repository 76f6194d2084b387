"""A `transformers` model as a network that gives logits, and saves only what has changed."""

import importlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from orchestrator.cuda import is_cuda, is_large

# Running a model one more time costs about as much as this many tokens do.
_TOKENS_WORTH_A_CALL = 96
# The base's weights on a GPU, by their address on the host, for as long as a trial holds both.
_copies: WeakValueDictionary[tuple[int, torch.Size, torch.device], Tensor] = WeakValueDictionary()


class Pretrained(nn.Module):
    """Its modules have the names that `transformers` gives them.

    A pretrained weight shares the base's memory and stays out of the state dict, until the module
    is told to `own` it or it is loaded.
    """

    wrapped: Any

    def __init__(self, model: Any, pretrained: Collection[str], half: bool) -> None:
        super().__init__()
        vars(self)["wrapped"] = model
        self._modules, self._parameters = model._modules, model._parameters
        self._buffers = model._buffers
        self._non_persistent_buffers_set = model._non_persistent_buffers_set
        self._half = half
        self._base = {n: t.data for n, t in self.all_weights().items() if n in pretrained}
        self._untouched = set(self._base)
        self._held: list[Tensor] = []
        self._keeps_masks = False
        self.eval()

    def forward(self, inputs: Any = None, /, **named: Tensor) -> Tensor:
        """Takes a batch of images, or what a tokenizer gives, as one mapping or by keyword."""
        if isinstance(inputs, Tensor):
            named[self.wrapped.main_input_name] = inputs
        elif inputs is not None:
            named |= inputs
        with self.precision(next(iter(named.values())).device.type):
            return self._logits(named)

    def try_short_cuts(self) -> None:
        """Before it trains or is scored, on the CPU."""
        from orchestrator.pretrained.cpu_linear import speed_up_linear_layers

        speed_up_linear_layers(self.wrapped)

    def precision(self, device: str) -> AbstractContextManager[Any]:
        """Frozen weights in bf16 meet trained ones in fp32, which takes autocast."""
        return torch.autocast(device, torch.bfloat16) if self._half else nullcontext()

    def _logits(self, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self._run(inputs).logits
        return logits.float()

    def _run(self, inputs: dict[str, Tensor], part: Any = None) -> Any:
        no_cache = {"use_cache": False} if getattr(self.wrapped.config, "use_cache", 0) else {}
        with _masks_kept() if self._keeps_masks else nullcontext():
            return (part or self.wrapped)(**inputs, **no_cache)

    def to(self, *where: Any, **options: Any) -> Self:
        """On a GPU, the trials of one process share the weights that none of them changes."""
        if where and isinstance(device := where[0], torch.device) and is_cuda(device):
            self._keeps_masks = not is_large(self)
            self._share_on(device)
        return super().to(*where, **options)

    def _share_on(self, device: torch.device) -> None:
        shared: dict[int, nn.Parameter] = {}
        for name, weight in self.all_weights().items():
            if name in self._untouched and weight.is_cpu and isinstance(weight, nn.Parameter):
                key = weight.data_ptr(), weight.shape, device
                if (copy := _copies.get(key)) is None:
                    copy = _copies[key] = nn.Parameter(weight.detach().to(device), False)
                self._held += [weight, copy]
                shared[id(weight)] = nn.Parameter(copy.detach(), weight.requires_grad)
        for module in self.wrapped.modules():
            held = module._parameters
            held.update({name: shared[id(p)] for name, p in held.items() if id(p) in shared})

    def to_fp32(self) -> None:
        self._half = False
        self.wrapped.float()

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.wrapped.train(mode)
        return self

    def own(self, names: Collection[str], copy: bool = True) -> None:
        """These weights may change from now on. Without `copy`, the base changes with them."""
        for name, weight in self.all_weights().items():
            if name in names and name in self._untouched:
                self._untouched.remove(name)
                if copy:
                    weight.data = weight.data.to(torch.float32, copy=True)

    def all_weights(self) -> dict[str, Tensor]:
        """Tied weights are named once, and an adapter does not rename the layer that it adapts."""
        weights: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.wrapped.state_dict(keep_vars=True).items():
            weights.setdefault(id(tensor), (name.replace(".base_layer.", "."), tensor))
        return dict(weights.values())

    def state_dict(  # type: ignore[override]
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Tensor]:
        state = {} if destination is None else destination
        for name, tensor in self.all_weights().items():
            if name not in self._untouched:
                state[prefix + name] = tensor if keep_vars else tensor.detach()
        return state

    @torch.no_grad()
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """A pretrained weight that `state_dict` lacks gets the base's value."""
        weights = self.all_weights()
        missing = [name for name in weights if name not in state_dict and name not in self._base]
        unexpected = [name for name in state_dict if name not in weights]
        if strict and (missing or unexpected):
            raise RuntimeError(f"The state dict lacks {missing}, and has {unexpected} to spare.")
        self.own(state_dict)
        for name, weight in weights.items():
            if name in state_dict:
                weight.copy_(state_dict[name])
            elif name in self._base and name not in self._untouched:
                weight.copy_(self._base[name])
        return _IncompatibleKeys(missing, unexpected)


@contextmanager
def _masks_kept() -> Iterator[None]:
    """transformers drops the mask of a batch without padding, except in a capture.

    Attention would then take another kernel in an eager step than in a replayed one.
    """
    masking: Any = importlib.import_module("transformers.masking_utils")
    is_tracing, masking.is_tracing = masking.is_tracing, lambda tensor=None: True
    try:
        yield
    finally:
        masking.is_tracing = is_tracing


class PretrainedForText(Pretrained):
    """On a CPU, padding costs as much as text does. So short and long texts run apart."""

    def _logits(self, inputs: dict[str, Tensor]) -> Tensor:
        mask = inputs.get("attention_mask")
        if mask is None or mask.device.type != "cpu" or not mask[:, 0].all():
            return super()._logits(inputs)
        lengths, order = mask.sum(1).sort(stable=True)
        parts, start = [], 0
        for stop in _cuts(lengths):
            rows, width = order[start:stop], int(lengths[stop - 1])
            parts.append(super()._logits({key: t[rows, :width] for key, t in inputs.items()}))
            start = stop
        return torch.cat(parts)[order.argsort()]


def _cuts(lengths: Tensor) -> list[int]:
    """Where each group of the ascending `lengths` ends."""
    saved = torch.arange(1, len(lengths) + 1) * (lengths[-1] - lengths)
    if saved.max() < _TOKENS_WORTH_A_CALL:
        return [len(lengths)]
    cut = int(saved.argmax()) + 1
    return _cuts(lengths[:cut]) + [cut + stop for stop in _cuts(lengths[cut:])]
