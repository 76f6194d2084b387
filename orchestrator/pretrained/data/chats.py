"""Prompts and answers, or whole chats, from JSON Lines to tokens with the answers marked."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from orchestrator.errors import BadInput
from orchestrator.pretrained.data.raw_text import read_text
from orchestrator.pretrained.loading import reading

Chat: TypeAlias = list[dict[str, Any]]

PROMPT_KEYS = ("prompt", "question", "instruction", "input")
ANSWER_KEYS = ("answer", "completion", "response", "output")
PASSAGE_KEYS = ("input", "context")
# For a model that has no chat template: a line for each prompt, and an end token after each answer.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token or '\n' if message.role == 'assistant' else '\n' }}{% endfor %}"
)


@dataclass(frozen=True)
class ChatKeys:
    """The keys that the user named, if any."""

    prompt: str | None
    answer: str | None


def read_records(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Each line's value, after the words for its place. A file may also be one JSON list."""
    text = read_text(path, encoding)
    listed = text.lstrip().startswith("[")
    for number, line in enumerate([text] if listed else text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            raise BadInput(
                f"{path}, line {number + error.lineno - 1}: it is not JSON ({error.msg}). Each "
                'line should be an object such as {"prompt": "...", "answer": "..."}.'
            ) from None
        for entry, record in enumerate(value if listed else [value], 1):
            place = f"{path}, entry {entry}" if listed else f"{path}, line {number}"
            yield place, record


def is_document(record: Any) -> bool:
    """Whether it is plain text, as {"text": "..."}."""
    if not isinstance(record, dict) or record.keys() & {"messages", *ANSWER_KEYS}:
        return False
    return isinstance(record.get("text"), str)


def read_documents(path: Path, encoding: str | None) -> Iterator[str]:
    for place, record in read_records(path, encoding):
        if not is_document(record):
            raise BadInput(f"{place}: like the first, it should have only a 'text' to learn from.")
        yield record["text"]


def read_chats(path: Path, keys: ChatKeys, encoding: str | None) -> Iterator[tuple[str, Chat]]:
    for place, record in read_records(path, encoding):
        yield place, _chat_of(record, keys, place)


def _chat_of(record: Any, keys: ChatKeys, place: str) -> Chat:
    fields = record if isinstance(record, dict) else {}
    if "messages" in fields and not (keys.prompt or keys.answer):
        return _checked(fields["messages"], place)
    prompts = [key for key in ([keys.prompt] if keys.prompt else PROMPT_KEYS) if key in fields]
    answers = [key for key in ([keys.answer] if keys.answer else ANSWER_KEYS) if key in fields]
    if not (prompts and answers):
        raise BadInput(
            f"{place}: it needs the keys '{keys.prompt or 'prompt'}' and "
            f"'{keys.answer or 'answer'}', or 'messages', but has: {', '.join(fields) or 'none'}. "
            "data.prompt and data.answer name other keys."
        )
    chat = asking(fields, prompts[0], with_passage=not keys.prompt)
    return _checked(chat + _turns(fields[answers[0]], "assistant"), place)


def asking(fields: dict[str, Any], prompt_key: str, with_passage: bool) -> Chat:
    """The turns before the answer, for training and for `predict` alike."""
    system = _turns(fields["system"], "system") if fields.get("system") else []
    prompt = _turns(fields[prompt_key], "user")
    last = prompt[-1] if prompt and isinstance(prompt[-1], dict) else {}
    # An instruction or a question often comes with the passage that it is about.
    for key in PASSAGE_KEYS if with_passage and isinstance(last.get("content"), str) else ():
        if key != prompt_key and isinstance(fields.get(key), str) and fields[key]:
            last["content"] += f"\n\n{fields[key]}"
    return system + prompt


def _turns(value: Any, role: str) -> Chat:
    if isinstance(value, list):
        return value
    return [{"role": role, "content": str(value) if type(value) in (int, float) else value}]


def _checked(chat: Any, place: str) -> Chat:
    for turn in chat if isinstance(chat, list) else [None]:
        if not (isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str)):
            raise BadInput(
                f"{place}: each message needs a 'role' and text as its 'content', found "
                f"{json.dumps(turn if isinstance(chat, list) else chat)[:80]}."
            )
    if not any(turn["role"] == "assistant" for turn in chat[1:]):
        raise BadInput(f"{place}: it has no prompt with an answer in the role 'assistant'.")
    return list(chat)


def rendered(tokenizer: Any, chat: Chat, to_answer: bool) -> str:
    """The text that the model sees. `to_answer` adds whatever opens the next answer."""
    template = None if tokenizer.chat_template else PLAIN_TEMPLATE
    return str(
        tokenizer.apply_chat_template(
            chat, chat_template=template, tokenize=False, add_generation_prompt=to_answer
        )
    )


def tokenised(tokenizer: Any, chat: Chat, place: str) -> tuple[list[int], list[bool]]:
    """The tokens, and for each whether it is part of an answer or of what ends one."""
    with reading(f"{place}: the model's chat template does not take it"):
        text, spans = rendered(tokenizer, chat, to_answer=False), []
        for number, turn in enumerate(chat):
            if number and turn["role"] == "assistant":
                spans.append(_span(tokenizer, chat[: number + 1], text))
        tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        offsets = tokens["offset_mapping"]
    scored = [any(start < last and first < end for start, end in spans) for first, last in offsets]
    return tokens["input_ids"], scored


def _span(tokenizer: Any, chat: Chat, text: str) -> tuple[int, int]:
    """Where the last turn of `chat` lies in the `text` of the whole conversation."""
    before, through = rendered(tokenizer, chat[:-1], True), rendered(tokenizer, chat, False)
    start = len(os.path.commonprefix([before, text]))  # noqa: RUF071 (they are no paths)
    if text.startswith(through):
        return start, len(through)
    # Some templates write the last turn differently from the earlier ones.
    answer = chat[-1]["content"].strip()
    start = text.index(answer, max(start - len(answer), 0))
    end, closing = start + len(answer), tokenizer.eos_token or ""
    return start, end + len(closing) * text.startswith(closing, end)
