"""Text from a pretrained language model, for a prompt in the form that it was trained on."""

from dataclasses import dataclass
from typing import Self

from torch import nn

from orchestrator.data.dataset import DataInfo
from orchestrator.errors import BadInput
from orchestrator.pretrained.data.chats import Chat, rendered
from orchestrator.pretrained.data.language import LanguageInputs
from orchestrator.pretrained.loading import load_tokenizer, reading
from orchestrator.pretrained.module import Pretrained
from orchestrator.pretrained.sampling import continuation


@dataclass(frozen=True)
class PretrainedSampler:
    # In evaluation mode.
    model: Pretrained
    inputs: LanguageInputs

    @classmethod
    def of(cls, model: nn.Module, info: DataInfo) -> Self:
        assert isinstance(model, Pretrained) and isinstance(info.preprocessing, LanguageInputs)
        return cls(model, info.preprocessing)

    def unknown(self, prompt: str) -> list[str]:
        """A tokenizer has a way to spell anything."""
        return []

    def sample(self, prompt: str, length: int, temperature: float, seed: int) -> str:
        """The answer alone if the model learnt from chats, and else the prompt and what follows."""
        if self.inputs.chat and not prompt:
            raise BadInput("--prompt: this model learnt to answer prompts. Give one.")
        added = self.added(prompt, length, temperature, seed)
        return added if self.inputs.chat else prompt + added

    def added(self, prompt: str | Chat, length: int, temperature: float, seed: int) -> str:
        tokenizer, chat = load_tokenizer(self.inputs.files), self.inputs.chat
        with reading("--prompt: the model's chat template does not take it"):
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text = rendered(tokenizer, turns, True) if chat else prompt
            ids = tokenizer(text, add_special_tokens=not chat, verbose=False).input_ids
        start = tokenizer.bos_token_id
        ids = ids or [tokenizer.pad_token_id if start is None else start]
        new = continuation(self.model, ids, length, temperature, seed, self.inputs.end_ids())
        # Decoded together, since a first token alone may lose the space before it.
        before, after = (tokenizer.decode(t, skip_special_tokens=True) for t in (ids, ids + new))
        added = str(after[len(before) :])
        return added.strip() if chat else added
