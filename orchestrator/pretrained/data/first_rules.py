"""`data.version=1`: chats as releases up to 0.2.0 tokenised them, for the runs that they stored."""

import os
from typing import Any

from orchestrator.errors import BadInput
from orchestrator.pretrained.data.chats import (
    ANSWER_KEYS,
    PASSAGE_KEYS,
    PROMPT_KEYS,
    Chat,
    ChatKeys,
)
from orchestrator.pretrained.data.templates import Template, Tokenised
from orchestrator.pretrained.loading import reading


def tokenised(template: Template, record: Any, keys: ChatKeys, place: str) -> Tokenised:
    def rendered(turns: list[Any], to_answer: bool = False) -> str:
        return template.apply(Chat(turns), to_answer)

    with reading(f"{place}: it is no chat that data.version=1 reads"):
        chat, spans = _turns(record, keys), []
        text = rendered(chat)
        for number, turn in enumerate(chat):
            if not number or turn["role"] != "assistant":
                continue
            before, through = rendered(chat[:number], True), rendered(chat[: number + 1])
            start, end = len(os.path.commonprefix([before, text])), len(through)  # noqa: RUF071
            if not text.startswith(through):
                answer, closing = turn["content"].strip(), template.tokenizer.eos_token or ""
                start = text.index(answer, max(start - len(answer), 0))
                end = start + len(answer)
                end += len(closing) if text.startswith(closing, end) else 0
            spans.append((start, end))
        if not spans:
            raise BadInput(f"{place}: it has no prompt with an answer in the role 'assistant'.")
        return template.tokens(text, spans)._replace(unopened="")


def _turns(record: dict[str, Any], keys: ChatKeys) -> list[Any]:
    def turns(key: str, role: str) -> list[Any]:
        value = record[key]
        return value if isinstance(value, list) else [{"role": role, "content": str(value)}]

    if "messages" in record and not (keys.prompt or keys.answer):
        return turns("messages", "user")
    prompt = keys.prompt or next(key for key in PROMPT_KEYS if key in record)
    answer = keys.answer or next(key for key in ANSWER_KEYS if key in record)
    chat = (turns("system", "system") if record.get("system") else []) + turns(prompt, "user")
    for key in () if keys.prompt else PASSAGE_KEYS:
        if key != prompt and isinstance(record.get(key), str) and record[key]:
            chat[-1]["content"] += f"\n\n{record[key]}"
    return chat + turns(answer, "assistant")
