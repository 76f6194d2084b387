"""Draws text from a pretrained language model."""

from typing import Any

import torch

from orchestrator.errors import BadInput
from orchestrator.pretrained.module import Pretrained


@torch.no_grad()
def continuation(
    model: Pretrained, ids: list[int], length: int, temperature: float, seed: int, ends: list[int]
) -> list[int]:
    """Up to `length` more tokens, without the one among `ends` that stops them.

    A temperature of 0 takes the likeliest each time. Nothing else reshapes the chances.
    """
    limit = getattr(model.wrapped.config, "max_position_embeddings", None) or len(ids) + length
    device, generator = model.wrapped.device, torch.Generator().manual_seed(seed)
    text, unread = list(ids), ids[-limit:]
    cache: Any = None
    held = 0
    for _ in range(length):
        if held + len(unread) > limit:  # It goes on from the later half of what it has seen.
            cache, held, unread = None, 0, text[-limit // 2 :]
        with model.precision(device.type):
            past = {} if cache is None else {"cache": cache}
            output = model.wrapped(torch.tensor([unread], device=device), use_cache=True, **past)
        scores = output.logits[0, -1].cpu().double()
        if not scores.max().isfinite():
            raise BadInput("The model's scores are not finite. Sample an earlier checkpoint.")
        if temperature:
            chances = ((scores - scores.max()) / temperature).softmax(0)
            token = int(torch.multinomial(chances, 1, generator=generator))
        else:
            token = int(scores.argmax())
        if token in ends:
            break
        text.append(token)
        if (cache := getattr(output, "cache", None)) is None:
            unread = text[-limit:]
        else:
            held, unread = held + len(unread), [token]
    return text[len(ids) :]
