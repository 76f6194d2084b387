"""A record, in its many forms, as a chat in the one form that templates take, or as a document."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from orchestrator.data.remarks import listed
from orchestrator.errors import BadInput
from orchestrator.pretrained.data.records import (
    Fields,
    Records,
    keys_with_text,
    naming,
    parsed,
    present,
    shown,
    take,
)
from orchestrator.pretrained.data.turns import MARK_KEYS, REASONING_KEYS, Turn, TurnReader

CHAT_KEYS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents")
PROMPT_KEYS = ("prompt", "question", "instruction", "input", "query")
ANSWER_KEYS = ("answer", "completion", "response", "output")
PASSAGE_KEYS = ("input", "context")
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "systemInstruction")
TOOL_KEYS = ("tools", "functions")
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_KNOWN_KEYS = {*CHAT_KEYS, *PROMPT_KEYS, *ANSWER_KEYS, *PASSAGE_KEYS, *SYSTEM_KEYS, *TOOL_KEYS}
_KNOWN_KEYS |= {*MARK_KEYS, *_MEDIA_KEYS, "history", "text"}
_WORSE_ANSWER = re.compile(r"rejected|non_preferred|dispreferred|^response_k$")
_FLAGS = ("true", "false", "0", "1")


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[Any] | None = None
    # The positions of the answers that are to be learnt.
    learnt: tuple[int, ...] = ()

    def until(self, count: int) -> Self:
        return replace(self, turns=self.turns[:count])

    def saying(self, number: int, content: str) -> Self:
        turns = [t | {"content": content} if n == number else t for n, t in enumerate(self.turns)]
        return replace(self, turns=turns)


@dataclass(frozen=True)
class ChatKeys:
    """The keys that the user named, if any."""

    prompt: str | None
    answer: str | None

    def respelt(self, record: Any) -> Any:
        """With `Question` as `question`, unless the user named it or the record has both."""
        if not isinstance(record, dict):
            return record

        def spelt(key: str) -> str:
            usual = key.strip().casefold()
            is_known = usual in _KNOWN_KEYS and key not in (self.prompt, self.answer)
            return usual if is_known and usual not in record else key

        return {spelt(key): value for key, value in record.items()}


def is_document(record: Any) -> bool:
    """Whether it is plain text, as {"text": "..."}."""
    if not isinstance(record, dict) or record.keys() & {"messages", *ANSWER_KEYS}:
        return False
    if any(isinstance(record.get(key), list) for key in CHAT_KEYS):
        return False
    return isinstance(record.get("text"), str)


def documents(records: Records, path: Path, remarks: list[str], reads_marks: bool) -> Iterator[str]:
    reader, marked = TurnReader(), 0
    for reader.place, record in records:
        if not is_document(record):
            raise reader.bad("like the first, it should have only a 'text' to learn from")
        text = record.pop("text")
        # The label of a document is its class.
        label = {"label": record.pop("label", None)}
        if reads_marks and not reader.is_wanted(record):
            marked += 1
        else:
            yield text
        reader.unread |= keys_with_text(record | label)
    remarks += naming(reader.unread, path) + _left_out(marked, "text", path)


@dataclass
class ChatReader:
    """For one file."""

    keys: ChatKeys
    # Answers that the file marks as not to be learnt, and those that are empty or missing.
    marked: int = 0
    empty: list[str] = field(default_factory=list)
    _has_answers: bool = False
    _reader: TurnReader = field(default_factory=TurnReader)

    def chat(self, record: Any, place: str) -> Chat:
        reader, fields = self._reader, present(record)
        reader.place = place
        self._refuse_other_kinds(fields)
        wanted = [self.keys.answer] if self.keys.answer else ANSWER_KEYS
        named = [key for key in wanted if isinstance(record, dict) and key in record]
        answer = next((key for key in named if key in fields), named[0] if named else None)
        given = fields.pop(answer, None) if answer else None
        turns, is_whole = self._prompt(fields)
        has_answer = turns and turns[-1]["role"] == "assistant" and not self.keys.answer
        if is_whole and (given is None or has_answer):
            fields |= {answer: given} if answer else {}
        elif answer and (turns or _are_turns(given)):
            answers = reader.turns(given, "assistant")
            # The answer's key may hold the whole chat once more.
            repeats = turns and any(turns[0]["content"] == t["content"] for t in answers[:-1])
            turns = answers if repeats else turns + answers
        else:
            raise reader.bad(
                f"it needs the keys '{self.keys.prompt or 'prompt'}' and "
                f"'{self.keys.answer or 'answer'}', or 'messages', but has: "
                f"{listed(list(record)) if isinstance(record, dict) else 'none'}. "
                "data.prompt and data.answer name other keys"
            )
        chat = self._joined(fields, turns)
        learnt = self._learnt(chat.turns, reader.is_wanted(fields))
        reader.unread |= keys_with_text(fields)
        return replace(_bare(chat), learnt=learnt)

    def question(self, record: Fields, place: str) -> Chat:
        """The turns before the answer, for `predict`."""
        fields, self._reader.place = present(record), place
        turns, _ = self._prompt(fields)
        while turns and turns[-1]["role"] == "assistant":
            turns.pop()
        return _bare(self._joined(fields, turns or self._reader.turns("", "user")))

    def remarks(self, path: Path) -> list[str]:
        """Once the whole file is read."""
        if self.empty and not self._has_answers:
            raise BadInput(
                f"{self.empty[0]}: it has no prompt with an answer in the role 'assistant', and "
                "nor has any other record."
            )
        if (labels := self._reader.labels) and labels <= {0, 1, -1} and labels != {1}:
            raise BadInput(
                f"{path}: its 'label' of 0 or 1 may be a class, or may mark the bad answers. Write "
                "true and false for the latter, or else rename the key."
            )
        return naming(self._reader.unread, path) + _left_out(self.marked, "answer", path)

    def _refuse_other_kinds(self, fields: Fields) -> None:
        texts = keys_with_text(fields)
        worse = (key for key in texts if _WORSE_ANSWER.search(key.lower()))
        # As text in a table, "true" is a mark.
        if not self.keys.answer and any(str(fields[k]).lower() not in _FLAGS for k in worse):
            better = re.compile("chosen|^preferred|^response_j$", re.IGNORECASE)
            raise self._reader.bad(
                "it is a preference pair, and training on those (as by DPO) is not supported. To "
                "learn only the better answers, name their key, as in "
                f"data.answer={min(filter(better.search, texts), default='chosen')}"
            )
        if media := texts.intersection(_MEDIA_KEYS):
            raise self._reader.bad(f"it has '{min(media)}', but the model is given only text")

    def _prompt(self, fields: Fields) -> tuple[list[Turn], bool]:
        """Its turns, and whether they are a whole chat, not a prompt with history and passage."""
        reader = self._reader
        if isinstance(inner := fields.get("input"), dict) and "messages" in inner:
            fields |= present(fields.pop("input"))
        whole = next((key for key in CHAT_KEYS if _are_turns(fields.get(key))), None)
        whole = whole or next((key for key in CHAT_KEYS if fields.get(key) == []), None)
        if not self.keys.prompt and (whole or "messages" in fields):
            if not isinstance(given := parsed(fields.pop(whole or "messages")), list):
                raise reader.bad(f"'messages' should be a list of turns, found {shown(given)}")
            if given or not fields.keys() & set(PROMPT_KEYS):
                return reader.turns(given, "user"), True
        prompt = take(fields, (self.keys.prompt,) if self.keys.prompt else PROMPT_KEYS)
        if prompt is None or not (turns := reader.turns(prompt, "user")):
            return [], False
        for key in PASSAGE_KEYS:
            if isinstance(fields.get(key), str | int | float):
                texts = turns[-1]["content"], str(fields.pop(key))
                turns[-1]["content"] = "\n\n".join(filter(None, texts))
        if not isinstance(history := parsed(fields.pop("history", None)) or [], list):
            raise reader.bad(f"history should be a JSON list, found {shown(history)}")
        # Answers inside a prompt are there to be read.
        return reader.turns(history, "user") + [turn | {"context": True} for turn in turns], False

    def _joined(self, fields: Fields, turns: list[Turn]) -> Chat:
        if turns and turns[0]["role"] != "system" and (system := take(fields, SYSTEM_KEYS)):
            turns = self._reader.turns(system, "system") + turns
        # Templates match a result to its call by an id, which some want nine characters long.
        unanswered: list[Fields] = []
        for number, turn in enumerate(turns):
            for position, call in enumerate(turn.get("tool_calls", ())):
                call.setdefault("id", f"call{number:03}{position:02}")
            unanswered = list(turn.get("tool_calls", unanswered))
            if turn["role"] == "tool" and unanswered:
                own = (call for call in unanswered if call["id"] == turn.get("tool_call_id"))
                unanswered.remove(call := next(own, unanswered[0]))
                turn.setdefault("tool_call_id", call["id"])
                turn.setdefault("name", call["function"]["name"])
        return Chat(turns, self._reader.tools(take(fields, TOOL_KEYS)) or None)

    def _learnt(self, turns: list[Turn], is_wanted: bool) -> tuple[int, ...]:
        asked = next((n for n, turn in enumerate(turns) if turn["role"] != "assistant"), len(turns))
        answers = [
            (number, turn)
            for number, turn in enumerate(turns)
            if number > asked and turn["role"] == "assistant" and "context" not in turn
        ]
        self._has_answers |= bool(answers)
        if not answers:
            self.empty.append(self._reader.place)
        learnt = []
        for number, turn in answers:
            if not (is_wanted and turn["wanted"]):
                self.marked += 1
            elif turn["content"].strip() or turn.keys() & {"tool_calls", *REASONING_KEYS}:
                learnt.append(number)
            else:
                self.empty.append(self._reader.place)
        return tuple(learnt)


def _bare(chat: Chat) -> Chat:
    """Without the reader's notes on its turns."""
    notes = ("wanted", "context")
    return replace(chat, turns=[{k: t[k] for k in t if k not in notes} for t in chat.turns])


def _are_turns(value: Any) -> bool:
    return isinstance(value := parsed(value), list) and any(isinstance(v, dict) for v in value)


def _left_out(count: int, what: str, path: Path) -> list[str]:
    remark = f"{path}: {count:,} {what}(s) are marked as not to be learnt, and left out."
    return [remark] if count else []
