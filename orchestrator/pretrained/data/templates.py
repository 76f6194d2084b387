"""A chat as the model's own template writes it, and which of its tokens are the answers'.

Few templates have the `{% generation %}` marks that transformers' own mask needs, and that mask
knows no turn that is not to be learnt. So an answer is what the template adds for it.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import BadInput
from orchestrator.pretrained.data.chats import Chat
from orchestrator.pretrained.data.turns import Turn
from orchestrator.pretrained.loading import reading

# For a model that has no chat template: a line for each prompt, and an end token after each answer.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token or '\n' if message.role == 'assistant' else '\n' }}{% endfor %}"
)
# Some templates write the date, and a run must get the same tokens on the day that it is resumed.
_FIXED_DATE = (
    "{%- macro strftime_now(form) -%}{{ form | replace('%Y', '2025') | replace('%m', '01')"
    " | replace('%d', '01') | replace('%b', 'Jan') | replace('%B', 'January') }}{%- endmacro -%}"
)
# Stands in for a turn's text, to find where the template puts it.
_MARK = "Zq7Xw4Jv"
_PROMPT, _CALL_ID = {"role": "user", "content": _MARK.lower()}, "call00000"
_THOUGHT_TAGS = re.compile(r"</?think>")


class Tokenised(NamedTuple):
    ids: NDArray[np.int32]
    scored: NDArray[np.bool_]
    # How many tokens it takes to reach the end of each answer.
    answer_ends: list[int]
    # The end of the template's opening of an answer, if the last one here goes without it.
    unopened: str = ""


class _Ending(NamedTuple):
    # The token after which an answer is over.
    token: str | None
    # What a last answer lacks of it, and what the template writes needlessly after it.
    lacking: str = ""
    surplus: str = ""


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        names = sorted(
            filter(str.strip, {*added, *tokenizer.all_special_tokens}), key=len, reverse=True
        )
        self._control = re.compile(rf"\s*({'|'.join(map(re.escape, names)) or '(?!)'})")

    def apply(self, chat: Chat, to_answer: bool, preamble: str = "") -> str:
        tokenizer, template = self.tokenizer, PLAIN_TEMPLATE
        if tokenizer.chat_template:
            template = tokenizer.get_chat_template(tools=chat.tools)
        text: str = tokenizer.apply_chat_template(
            chat.turns,
            tools=chat.tools,
            chat_template=preamble + template if "strftime_now" in template else template,
            tokenize=False,
            add_generation_prompt=to_answer,
        )
        return text

    def text(self, chat: Chat, to_answer: bool = False) -> str:
        """What the model sees. `to_answer` adds whatever opens the next answer."""
        try:
            return self.apply(chat, to_answer, _FIXED_DATE)
        except TypeError:  # Some templates join a call's arguments to their text as they are.
            turns = list(map(_with_arguments_as_text, chat.turns))
            return self.apply(replace(chat, turns=turns), to_answer, _FIXED_DATE)

    @cached_property
    def ending(self) -> _Ending:
        chat = Chat([_PROMPT, {"role": "assistant", "content": _MARK}, _PROMPT])
        with reading("model.hub: its chat template does not take a prompt and an answer"):
            tail, onward = (self.text(c).partition(_MARK)[2] for c in (chat.until(2), chat))
            always_opens = self.text(chat.until(1)) == self.text(chat.until(1), to_answer=True)
        if closing := self._control.search(tail):
            return _Ending(closing[1], surplus=tail[closing.end() :] if always_opens else "")
        if following := self._control.match(onward, len(tail)):  # The next turn's role ends it.
            return _Ending(following[1], lacking=following[0])
        return _Ending(self.tokenizer.eos_token, lacking=self.tokenizer.eos_token or "")

    @cached_property
    def ending_of_calls(self) -> _Ending:
        """An answer that calls a tool may end in another token, which hands over to the tool."""
        called = {"name": _MARK, "arguments": {}}
        tool = {
            "name": _MARK,
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }
        calls = [{"type": "function", "id": _CALL_ID, "function": called}]
        answer = {"role": "assistant", "content": "", "tool_calls": calls}
        result = {"role": "tool", "content": "", "tool_call_id": _CALL_ID, "name": _MARK}
        chat = Chat([_PROMPT, answer, result], [{"type": "function", "function": tool}])
        try:
            closed, onward = self._closed(chat.until(2)), self.text(chat)
        except Exception:  # A template that takes no tools may say so in any way.
            return self.ending
        _, found, tail = closed.rpartition(_PROMPT["content"])[2].rpartition(_MARK)
        if not found or (self.ending.token or "") in tail:
            return self.ending
        if self.ending.lacking:
            following = onward.startswith(closed) and self._control.match(onward, len(closed))
            return _Ending(following[1], lacking=following[0]) if following else self.ending
        last = self._control.findall(tail)[-1:]
        return _Ending(last[0]) if last and tail.rstrip().endswith(last[0]) else self.ending

    def lead(self, unopened: str) -> str:
        """What a plain answer begins with, such as an empty thought or the name of a channel."""
        chat = Chat([_PROMPT, {"role": "assistant", "content": _MARK}])
        opened, whole = self._opening.removesuffix(unopened), self._after_prompt(chat)
        return whole.partition(_MARK)[0].removeprefix(opened) if whole.startswith(opened) else ""

    def exported(self, unopened: str) -> Any:
        """The template, or those that have names, opening an answer as it was in training."""
        given = self.tokenizer.chat_template or PLAIN_TEMPLATE
        if not unopened:
            return given
        end = (
            "{% endset %}{% if add_generation_prompt and whole.endswith("
            f"{json.dumps(self._opening, ensure_ascii=False)}"
            ") %}{{ whole[:-" + str(len(unopened)) + "] }}{% else %}{{ whole }}{% endif %}"
        )

        def shortened(template: str) -> str:
            # Jinja drops a line end after a tag, and one at the end of a template.
            return "{% set whole %}\n" + template.removesuffix("\n") + end

        if isinstance(given, str):
            return shortened(given)
        return {name: shortened(template) for name, template in given.items()}

    @property
    def _opening(self) -> str:
        return self._after_prompt(Chat([_PROMPT]), to_answer=True)

    def _after_prompt(self, chat: Chat, to_answer: bool = False) -> str:
        return self.text(chat, to_answer).partition(_PROMPT["content"])[2]

    def tokenised(self, chat: Chat, place: str) -> list[Tokenised]:
        """One sequence, unless the template drops a part of an answer once a prompt follows it.

        Such an answer is learnt as the last of a shorter chat, which is how the model gives it.
        """
        sequences: list[Tokenised] = []
        chat, waiting = self._without_own_tokens(chat, place), sorted(chat.learnt)
        with reading(f"{place}: the model's chat template does not take it"):
            while waiting:
                chat = chat.until(waiting[-1] + 1)
                text = self._closed(chat)
                spans = {n: span for n in waiting[:-1] if (span := self._span(chat, n, text))}
                start, unopened = self._start(chat, text)
                if lost := _lost(chat.turns[-1], text[start:]) or self._lost_context(chat, text):
                    raise BadInput(
                        f"{place}: the model's chat template leaves out {lost}. Choose a model.hub "
                        "whose template writes that, or change the data."
                    )
                waiting = [number for number in waiting[:-1] if number not in spans]
                calls = "tool_calls" in chat.turns[-1]
                text += (self.ending_of_calls if calls else self.ending).lacking
                tokens = self.tokens(text, [*spans.values(), (start, len(text))])
                sequences.append(tokens._replace(unopened=tokens.unopened + unopened))
        return sequences[::-1]

    def tokens(self, text: str, spans: list[tuple[int, int]]) -> Tokenised:
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        first, last = np.array(tokens["offset_mapping"]).reshape(-1, 2).T
        within = [(start < last) & (first < end) for start, end in spans]
        ends = [int(np.flatnonzero(mask).max(initial=0)) + 1 for mask in within]
        # The opening's last space may be a part of the answer's first token.
        joined = text[first[within[-1]].min(initial=len(text)) : spans[-1][0]]
        return Tokenised(np.array(tokens["input_ids"], np.int32), np.any(within, 0), ends, joined)

    def _without_own_tokens(self, chat: Chat, place: str) -> Chat:
        """The template adds them, and a file may have them already."""
        ends = filter(None, (self.tokenizer.eos_token, self.ending.token))
        closing = re.compile(rf"(?:(?:{'|'.join(map(re.escape, ends)) or '(?!)'})\s*)+\Z")
        start, turns = self.tokenizer.bos_token or "", []
        for turn in chat.turns:
            content = closing.sub("", turn["content"].removeprefix(start))
            is_opened = turn["role"] == "user" and self._control.match(content)
            if is_opened and (token := self.ending.token) and token in content:
                raise BadInput(
                    f"{place}: its prompt went through a chat template already, and would get "
                    'its tokens twice. Give the bare turns, or the whole as {"text": "..."}.'
                )
            turns.append(turn | {"content": content})
        return replace(chat, turns=turns)

    def _closed(self, chat: Chat) -> str:
        return self.text(chat).removesuffix(self.ending.surplus)

    def _start(self, chat: Chat, text: str) -> tuple[int, str]:
        """Where the last turn begins in the chat's `text`, and what it skips of its opening."""
        asked = len(chat.turns) - 1
        before, after = self.text(chat.until(asked), to_answer=True), text
        if text.startswith(before):
            return len(before), ""
        # Earlier turns may be written differently now, so only what follows the prompt counts.
        marked = chat.saying(asked - 1, _MARK)
        if _MARK in (whole := self._closed(marked)):
            before = self.text(marked.until(asked), to_answer=True).rpartition(_MARK)[2]
            after = whole.rpartition(_MARK)[2]
        shared = re.sub(r"<[^<>\s]*\Z", "", os.path.commonprefix([before, after]))  # noqa: RUF071
        return len(text) - len(after) + len(shared), before[len(shared) :]

    def _span(self, chat: Chat, number: int, text: str) -> tuple[int, int] | None:
        """Where an earlier answer lies in the chat's `text`, if all of it is there."""
        turn, so_far = chat.turns[number], chat.until(number + 1)
        if text.startswith(through := self._closed(so_far)):
            start, end = self._start(so_far, through)[0], len(through)
            closing = self._control.match(text, end) if self.ending.lacking else None
            end = closing.end() if closing else end
        else:
            head, found, rest = self.text(chat.saying(number, _MARK)).partition(_MARK)
            rest = rest.removesuffix(self.ending.surplus)
            start, end = len(head), len(text) - len(rest)
            closing = self._control.match(text, end)
            if not (found and closing and text.startswith(head) and text.endswith(rest)):
                return None
            # What a last answer begins with, such as the name of a channel, is the answer's too.
            marked = so_far.saying(number, _MARK)
            last = self._closed(marked)
            lead = last[self._start(marked, last)[0] :].partition(_MARK)[0]
            start, end = len(head.removesuffix(lead)), closing.end()
            if closing[1] != self.ending.token:  # Only history is closed so. It stops nothing.
                end = closing.start()
            elif not self.ending.lacking and text.startswith("\n", end):
                end += 1
        return None if _lost(turn, text[start:end]) else (start, end)

    def _lost_context(self, chat: Chat, text: str) -> str | None:
        for number, turn in enumerate(chat.turns):
            # A template may also quote or edit a text, and the mark then shows that it is used.
            is_doubtful = turn["role"] != "assistant" and turn["content"].strip() not in text
            if is_doubtful and _MARK not in self.text(chat.saying(number, _MARK)):
                return f"the turn of the role '{turn['role']}'"
        if chat.tools and text == self._closed(replace(chat, tools=None)):
            return "the 'tools'"
        return None


def _lost(answer: Turn, text: str) -> str | None:
    """The first part of an answer that `text` lacks."""
    written = "".join(text.split())
    for what, part in _parts(answer):
        forms = part, json.dumps(part)[1:-1], json.dumps(part, ensure_ascii=False)[1:-1]
        if not any("".join(form.split()) in written for form in forms):
            return f"{what} ({part.strip()[:40]!r})"
    return None


def _parts(answer: Turn) -> Iterator[tuple[str, str]]:
    yield "an answer's reasoning", answer.get("reasoning_content", "")
    *thoughts, said = _THOUGHT_TAGS.split(answer["content"])
    yield from (("an answer's reasoning", thought) for thought in thoughts)
    yield "an answer's text", said
    for call in answer.get("tool_calls", ()):
        for word in (call["function"]["name"], *call["function"]["arguments"]):
            yield "an answer's tool call", word


def _with_arguments_as_text(turn: Turn) -> Turn:
    def spelt(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": spelt(call["function"])} for call in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn
