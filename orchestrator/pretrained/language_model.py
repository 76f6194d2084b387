"""A language model that takes packed rows, and makes logits only where they are scored.

Each short cut is tried on the model itself, and is taken only if it gives what the plain way does.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.text.token_stream import NO_TARGET
from orchestrator.pretrained.module import Pretrained

# Logits are made for so many tokens at once, or for as many as give this number of them.
_CHUNK_TOKENS, _CHUNK_LOGITS = 256, 1 << 24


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
        with self.precision(tokens.device.type):
            if not self._has_plain_head:
                return _nats(self._run(inputs).logits.flatten(0, 1).index_select(0, places), tokens)
            hidden = self._hidden(inputs).flatten(0, 1).index_select(0, places)
            layer = self.wrapped.get_output_embeddings()
            size = max(_CHUNK_TOKENS, _CHUNK_LOGITS // layer.out_features)

            def nats(hidden: Tensor, tokens: Tensor) -> Tensor:
                return _nats(self._head(hidden), tokens)

            if not torch.is_grad_enabled() or len(tokens) <= size:
                return torch.stack(list(map(nats, hidden.split(size), tokens.split(size)))).sum()
            trained = [weight for weight in layer.parameters() if weight.requires_grad]
            total: Tensor = _InChunks.apply(nats, size, tokens, hidden, *trained)  # type: ignore[no-untyped-call]
            return total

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


class _InChunks(torch.autograd.Function):
    """Takes each chunk's gradient at once, so that its logits are neither kept nor made twice."""

    @staticmethod
    def forward(
        context: Any,
        nats: Callable[[Tensor, Tensor], Tensor],
        size: int,
        tokens: Tensor,
        hidden: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        totals, of_hidden = [], []
        of_weights = [torch.zeros_like(weight) for weight in weights]
        for chunk, following in zip(hidden.detach().split(size), tokens.split(size), strict=True):
            with torch.enable_grad():
                total = nats(part := chunk.detach().requires_grad_(), following)
            own, *others = torch.autograd.grad(total, [part, *weights])
            totals.append(total.detach())
            of_hidden.append(own)
            for gradient, other in zip(of_weights, others, strict=True):
                gradient += other
        context.save_for_backward(torch.cat(of_hidden), *of_weights)
        return torch.stack(totals).sum()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> Any:
        return None, None, None, *(gradient * outer[0] for gradient in context.saved_tensors)
