"""A language model that takes packed rows, and makes logits only where they are scored.

Each short cut is tried on the model itself, and is taken only if it gives what the plain way does.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.text.token_stream import NO_TARGET
from orchestrator.pretrained.module import Pretrained

_Term: TypeAlias = Callable[..., Tensor]

# Logits are made for so many tokens at once, or for as many as give this number of them.
_CHUNK_TOKENS, _CHUNK_LOGITS = 256, 1 << 24
# While so few of the weights train, a second gradient takes less room than more activations do.
_SMALL_SHARE = 0.1


class LanguageModel(Pretrained):
    # Whether the sequences of a packed row cannot see each other.
    takes_packed = False
    # Whether `_head` gives the model's logits.
    _has_plain_head = False

    def forward(self, inputs: Any = None, /, scored: Any = None, **named: Tensor) -> Tensor:
        """`scored` is places in the flattened rows and their next tokens. It gives their nats."""
        if scored is None:
            return super().forward(inputs, **named)
        places, tokens = scored
        if not (tokens.is_cpu and "position_ids" in inputs and len(inputs["input_ids"]) > 1):
            return self._scored(inputs, places, tokens)
        rows = [partial(self._scored, *row) for row in _trimmed_rows(inputs, places, tokens)]
        if _size(trained := _trained(self)) > _size(self.parameters()) * _SMALL_SHARE:
            return torch.stack([row() for row in rows]).sum()
        return _sum(rows, [], trained)

    def _scored(self, inputs: dict[str, Tensor], places: Tensor, tokens: Tensor) -> Tensor:
        with self.precision(tokens.device.type):
            if not self._has_plain_head:
                return _nats(self._run(inputs).logits.flatten(0, 1).index_select(0, places), tokens)
            hidden = self._hidden(inputs).flatten(0, 1).index_select(0, places)
            layer = self.wrapped.get_output_embeddings()
            size = max(_CHUNK_TOKENS, _CHUNK_LOGITS // layer.out_features)

            def chunk(start: int, hidden: Tensor) -> Tensor:
                return _nats(self._head(hidden[start : start + size]), tokens[start : start + size])

            chunks = [partial(chunk, start) for start in range(0, max(len(tokens), 1), size)]
            return _sum(chunks, [hidden], _trained(layer))

    def _hidden(self, inputs: dict[str, Tensor]) -> Tensor:
        hidden: Tensor = self._run(inputs, self.wrapped.base_model)[0]
        return hidden

    def _head(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.wrapped.get_output_embeddings()(hidden)
        scale, cap = self._scale_and_cap
        logits = logits if scale == 1 else logits * scale
        return (logits / cap).tanh() * cap if cap else logits

    @cached_property
    def _scale_and_cap(self) -> tuple[float, float | None]:
        config = vars(self.wrapped.config.get_text_config())
        scale = (config.get("logit_scale") or 1) / (config.get("logits_scaling") or 1)
        return scale, config.get("final_logit_softcapping")

    @torch.no_grad()
    def try_short_cuts(self) -> None:
        super().try_short_cuts()
        # The same sequence after two others.
        ids = torch.tensor([[4, 5, 6, 1, 2, 3], [7, 8, 7, 1, 2, 3]])
        packed = {"input_ids": ids, "position_ids": torch.arange(3).repeat(2, 2)}
        alone, rounding = {"input_ids": ids[:1, 3:]}, 0.5 if self._half else 1e-3

        def agree(found: Callable[[], Tensor], expected: Tensor, tolerance: float) -> bool:
            try:
                logits = found().float()
            except Exception:  # An architecture may refuse either short cut in any way.
                return False
            fits = logits.shape == expected.shape
            return fits and bool((logits - expected).abs().max() <= tolerance * expected.std())

        def after_others() -> Tensor:
            logits = self._logits(packed)[:, 3:]
            is_apart = agree(lambda: logits[0], logits[1], 1e-5)
            return logits[:1] if is_apart else logits[:0]

        with self.precision("cpu"):
            expected = self._logits(alone)
            self._has_plain_head = isinstance(
                self.wrapped.get_output_embeddings(), torch.nn.Linear
            ) and agree(lambda: self._head(self._hidden(alone)), expected, 1e-5)
            # Such chunks are counted from the row's start, which a short trial cannot show.
            in_chunks = vars(self.wrapped.config.get_text_config()).get("attention_chunk_size")
            self.takes_packed = not in_chunks and agree(after_others, expected, rounding)


def _nats(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), tokens, ignore_index=NO_TARGET, reduction="sum")


def _trimmed_rows(
    inputs: dict[str, Tensor], places: Tensor, tokens: Tensor
) -> Iterator[tuple[dict[str, Tensor], Tensor, Tensor]]:
    """Each row up to its last scored place. On a CPU, padding costs as much as text does."""
    width = inputs["input_ids"].shape[1]
    for row in (rows := places // width).unique().tolist():
        own = places[rows == row] % width
        end = int(own.max()) + 1
        yield {name: t[row : row + 1, :end] for name, t in inputs.items()}, own, tokens[rows == row]


def _size(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _trained(module: torch.nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def _sum(terms: Sequence[_Term], inputs: list[Tensor], weights: list[Tensor]) -> Tensor:
    """Each term takes the `inputs`, and uses no trained weights but `weights`."""
    if len(terms) == 1 or not torch.is_grad_enabled():
        return torch.stack([term(*inputs) for term in terms]).sum()
    total: Tensor = _TermByTerm.apply(terms, len(inputs), *inputs, *weights)  # type: ignore[no-untyped-call]
    return total


class _TermByTerm(torch.autograd.Function):
    """Takes each term's gradient at once, so that its activations are neither kept nor remade."""

    @staticmethod
    def forward(context: Any, terms: Sequence[_Term], count: int, *given: Tensor) -> Tensor:
        # Detached, or a tied weight would get its gradient through the inputs twice.
        inputs = [tensor.detach().requires_grad_() for tensor in given[:count]]
        values, gradients = [], [torch.zeros_like(tensor) for tensor in given]
        for term in terms:
            with torch.enable_grad():
                value = term(*inputs)
            # As in any backward pass, each product keeps the type that it had in the forward one.
            with torch.autocast(value.device.type, enabled=False):
                own = torch.autograd.grad(value, [*inputs, *given[count:]], materialize_grads=True)
            values.append(value.detach())
            torch._foreach_add_(gradients, own)
        context.save_for_backward(*gradients)
        return torch.stack(values).sum()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> Any:
        return None, None, *(gradient * outer[0] for gradient in context.saved_tensors)
