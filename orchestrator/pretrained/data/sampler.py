"""Text from a pretrained language model, for a prompt in the form that it was trained on."""

from dataclasses import dataclass

from orchestrator.errors import BadInput
from orchestrator.pretrained.data.chats import Chat
from orchestrator.pretrained.data.inputs import settings
from orchestrator.pretrained.data.templates import Template
from orchestrator.pretrained.files import Files
from orchestrator.pretrained.loading import load_tokenizer, reading
from orchestrator.pretrained.module import Pretrained
from orchestrator.pretrained.sampling import continuation
from orchestrator.pretrained.source import CONFIG

_ANSWER_TOKENS = 256


@dataclass(frozen=True)
class PretrainedSampler:
    # In evaluation mode.
    model: Pretrained
    files: Files
    # Whether it learnt to answer prompts, or to go on with a text.
    chat: bool
    # What the template writes before an answer, but the model never saw there.
    unopened: str = ""

    def unknown(self, prompt: str) -> list[str]:
        """A tokenizer has a way to spell anything."""
        return []

    def sample(self, prompt: str, length: int, temperature: float, seed: int) -> str:
        """The answer alone if the model learnt from chats, and else the prompt and what follows."""
        if self.chat and not prompt:
            raise BadInput("--prompt: this model learnt to answer prompts. Give one.")
        added, _ = self._added(prompt, length, temperature, seed)
        return added if self.chat else prompt + added

    def answer(self, prompt: str | Chat) -> tuple[str, bool]:
        return self._added(prompt, _ANSWER_TOKENS, temperature=0, seed=0)

    def _added(
        self, prompt: str | Chat, length: int, temperature: float, seed: int
    ) -> tuple[str, bool]:
        """The text, and whether it was cut off at `length`."""
        tokenizer, chat = load_tokenizer(self.files), self.chat
        with reading("--prompt: the model's chat template does not take it"):
            text = self._opened(prompt) if chat else prompt
            ids = tokenizer(text, add_special_tokens=not chat, verbose=False).input_ids
        start = tokenizer.bos_token_id
        ids = ids or [tokenizer.pad_token_id if start is None else start]
        new = continuation(self.model, ids, length, temperature, seed, end_ids(self.files, chat))
        # Decoded together, since a first token alone may lose the space before it.
        before, after = (tokenizer.decode(t, skip_special_tokens=True) for t in (ids, ids + new))
        added = str(after[len(before) :])
        if chat:
            lead = tokenizer.encode(
                Template(tokenizer).lead(self.unopened), add_special_tokens=False
            )
            added = added.strip().removeprefix(tokenizer.decode(lead, True).strip()).lstrip()
        return added, len(new) == length

    def _opened(self, prompt: str | Chat) -> str:
        chat = Chat([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
        text = Template(load_tokenizer(self.files)).text(chat, to_answer=True)
        return text.removesuffix(self.unopened)


def end_ids(files: Files, chat: bool) -> list[int]:
    """The tokens that end a text. In a chat, the one that closes an answer may be another."""
    tokenizer = load_tokenizer(files)
    name = "generation_config.json" if "generation_config.json" in files else CONFIG
    named = settings(files, name).get("eos_token_id")
    ends = [*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id]
    if chat:
        template = Template(tokenizer)
        closings = filter(None, (template.ending.token, template.ending_of_calls.token))
        ends += tokenizer.convert_tokens_to_ids(list(closings))
    return [end for end in dict.fromkeys(ends) if end is not None]
