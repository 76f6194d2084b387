"""Draws text from a language model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orchestrator.data.text.vocabulary import UNKNOWN_ID, Vocabulary
from orchestrator.errors import BadInput
from orchestrator.nets.memory import Memory, carrying
from orchestrator.tasks.classification import scorer

_PROBED_STEPS = 8


@dataclass(frozen=True)
class TextSampler:
    # In evaluation mode.
    model: nn.Module
    vocabulary: Vocabulary
    window: int
    device: torch.device

    def unknown(self, prompt: str) -> list[str]:
        return sorted(set(self.vocabulary.split(prompt)) - set(self.vocabulary.tokens))

    @torch.no_grad()
    def sample(self, prompt: str, length: int, temperature: float, seed: int) -> str:
        """The prompt and `length` more tokens. A temperature of 0 takes the likeliest each time."""
        vocabulary, generator = self.vocabulary, torch.Generator().manual_seed(seed)
        given = vocabulary.split(prompt)
        # Without a prompt, the text starts as if after a line end, or else after any known token.
        ids = vocabulary.ids(given) or [vocabulary.ids("\n")[0] or UNKNOWN_ID + 1]
        start, stepwise = len(ids), self._keeps_all_in_its_state()
        memory: Memory = {}
        fed = 0
        for _ in range(length):
            if stepwise:
                scores, fed = self._scores(ids[fed:], memory)[-1], len(ids)
            else:
                scores = self._window_scores(ids[-self.window :])[-1]
            ids.append(_draw(scores, temperature, generator))
        return vocabulary.join([*given, *(vocabulary.tokens[number] for number in ids[start:])])

    def _scores(self, ids: list[int], memory: Memory | None) -> Tensor:
        with carrying(memory):
            scores: Tensor = scorer(self.model)(torch.tensor([ids], device=self.device))
        return scores[0].cpu().double()

    def _window_scores(self, ids: list[int]) -> Tensor:
        """The network may need a whole window. What follows the text cannot affect it."""
        return self._scores(ids + [UNKNOWN_ID] * (self.window - len(ids)), None)[: len(ids)]

    def _keeps_all_in_its_state(self) -> bool:
        """Whether a token at a time gives what a window does. Attention and convolution do not."""
        ids = [n % len(self.vocabulary.tokens) for n in range(min(self.window, _PROBED_STEPS))]
        memory: Memory = {}
        try:
            one_by_one = torch.cat([self._scores([number], memory) for number in ids])
        except RuntimeError:
            return False
        whole = self._window_scores(ids)
        return one_by_one.shape == whole.shape and torch.allclose(one_by_one, whole, atol=1e-3)


def _draw(scores: Tensor, temperature: float, generator: torch.Generator) -> int:
    scores[UNKNOWN_ID] = -torch.inf
    if not scores.max().isfinite():
        raise BadInput("The model's scores are not finite. Sample an earlier checkpoint.")
    if temperature == 0:
        return int(scores.argmax())
    chances = ((scores - scores.max()) / temperature).softmax(0)
    return int(torch.multinomial(chances, 1, generator=generator))
