"""The records of a JSON file, in their many forms, as chats in the one form that templates take."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

from orchestrator.data.remarks import listed
from orchestrator.errors import BadInput
from orchestrator.pretrained.data.raw_text import read_text

Turn: TypeAlias = dict[str, Any]

CHAT_KEYS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents")
PROMPT_KEYS = ("prompt", "question", "instruction", "input", "query")
ANSWER_KEYS = ("answer", "completion", "response", "output")
PASSAGE_KEYS = ("input", "context")
SYSTEM_KEYS = ("system", "system_prompt", "system_message")
TOOL_KEYS = ("tools", "functions")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# What says whether a turn or a record is to be learnt, and what says that it is not.
_MARKS = ("weight", "loss_weight", "loss", "train", "training", "trainable", "kto_tag", "label")
_MASKS = ("mask", "masked")
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}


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


def read_records(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Each line's value, after the words for its place. A file may also be one JSON list."""
    text = read_text(path, encoding)
    is_list = text.lstrip().startswith("[")
    for number, line in enumerate([text] if is_list else text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            raise BadInput(
                f"{path}, line {number + error.lineno - 1}: it is not JSON ({error.msg}). Each "
                'line should be an object such as {"prompt": "...", "answer": "..."}.'
            ) from None
        except RecursionError:
            raise BadInput(f"{path}, line {number}: its JSON is nested too deeply.") from None
        for entry, record in enumerate(value if is_list else [value], 1):
            place = f"{path}, entry {entry}" if is_list else f"{path}, line {number}"
            yield place, record


def is_document(record: Any) -> bool:
    """Whether it is plain text, as {"text": "..."}."""
    if not isinstance(record, dict) or record.keys() & {"messages", *ANSWER_KEYS}:
        return False
    if any(isinstance(record.get(key), list) for key in CHAT_KEYS):
        return False
    return isinstance(record.get("text"), str)


def read_documents(path: Path, encoding: str | None, remarks: list[str]) -> Iterator[str]:
    unread: set[str] = set()
    for place, record in read_records(path, encoding):
        if not is_document(record):
            raise BadInput(f"{place}: like the first, it should have only a 'text' to learn from.")
        yield record.pop("text")
        unread |= _keys_with_text(record)
    remarks += _naming(unread, path)


@dataclass
class ChatReader:
    """For one file. It takes each key out as it reads it, so that the rest can be named."""

    keys: ChatKeys
    # Answers that the file marks as not to be learnt, and those that say nothing.
    marked: int = 0
    empty: list[str] = field(default_factory=list)
    _unread: set[str] = field(default_factory=set)
    _labels: set[Any] = field(default_factory=set)
    _place: str = ""

    def chat(self, record: Any, place: str) -> Chat:
        fields, self._place = _present(record) if isinstance(record, dict) else {}, place
        if not self.keys.answer and any(key.startswith("rejected") for key in fields):
            raise self._bad(
                "it is a preference pair, and training on those (as by DPO) is not supported. To "
                "learn only the better answers, name their key, as in data.answer=chosen"
            )
        if media := _keys_with_text(fields).intersection(_MEDIA_KEYS):
            raise self._bad(f"it has '{min(media)}', but the model is given only text")
        wanted = [self.keys.answer] if self.keys.answer else ANSWER_KEYS
        answer = next((key for key in wanted if isinstance(record, dict) and key in record), None)
        given = fields.pop(answer, None) if answer else None
        turns = self._prompt(fields)
        is_whole = bool(turns) and "whole" in turns[0]
        has_answer = is_whole and turns[-1]["role"] == "assistant" and not self.keys.answer
        if is_whole and (given is None or has_answer):
            fields |= {answer: given} if answer else {}
        elif answer and (turns or _are_turns(given)):
            answers = self._turns(given, "assistant")
            # The answer's key may hold the whole chat once more.
            repeats = turns and any(turns[0]["content"] == t["content"] for t in answers[:-1])
            turns = answers if repeats else turns + answers
        else:
            raise self._bad(
                f"it needs the keys '{self.keys.prompt or 'prompt'}' and "
                f"'{self.keys.answer or 'answer'}', or 'messages', but has: "
                f"{listed(list(record)) if isinstance(record, dict) else 'none'}. "
                "data.prompt and data.answer name other keys"
            )
        chat = self._joined(fields, turns)
        learnt = self._learnt(chat.turns, self._is_wanted(fields))
        self._unread |= _keys_with_text(fields)
        return replace(_bare(chat), learnt=learnt)

    def question(self, record: dict[str, Any], place: str) -> Chat:
        """The turns before the answer, for `predict`."""
        fields, self._place = _present(record), place
        turns = self._prompt(fields)
        while turns and turns[-1]["role"] == "assistant":
            turns.pop()
        return _bare(self._joined(fields, turns or self._turns("", "user")))

    def remarks(self, path: Path) -> list[str]:
        """Once the whole file is read."""
        if self._labels and self._labels <= {0, 1, -1} and self._labels != {1}:
            raise BadInput(
                f"{path}: its 'label' of 0 or 1 may be a class, or may mark the bad answers. Write "
                "true and false for the latter, or else rename the key."
            )
        marked = f"{path}: {self.marked:,} answer(s) are marked as not to be learnt, and left out."
        return _naming(self._unread, path) + ([marked] if self.marked else [])

    def _prompt(self, fields: dict[str, Any]) -> list[Turn]:
        """A whole chat, or else a prompt with its history and its passage."""
        whole = next((key for key in CHAT_KEYS if _are_turns(fields.get(key))), None)
        if not self.keys.prompt and (whole or "messages" in fields):
            given = _parsed(fields.pop(whole or "messages"))
            if not (given and isinstance(given, list)):
                raise self._bad(f"'messages' should be a list of turns, found {_shown(given)}")
            return [turn | {"whole": True} for turn in self._turns(given, "user")]
        prompt = _take(fields, (self.keys.prompt,) if self.keys.prompt else PROMPT_KEYS)
        if prompt is None or not (turns := self._turns(prompt, "user")):
            return []
        for key in PASSAGE_KEYS:
            if isinstance(fields.get(key), str) and (passage := fields.pop(key)):
                turns[-1]["content"] += f"\n\n{passage}"
        history = []
        for entry in self._list(fields.pop("history", []), "history"):
            is_pair = isinstance(entry, list) and len(entry) == 2
            pairs = zip(entry, ("user", "assistant"), strict=True) if is_pair else [([entry], "")]
            history += [turn for said, role in pairs for turn in self._turns(said, role)]
        # Answers inside a prompt are there to be read.
        return history + [turn | {"context": True} for turn in turns]

    def _joined(self, fields: dict[str, Any], turns: list[Turn]) -> Chat:
        if turns[0]["role"] != "system" and (system := _take(fields, SYSTEM_KEYS)):
            turns = self._turns(system, "system") + turns
        tools = [
            tool if "function" in tool else {"type": "function", "function": tool}
            for tool in map(self._object, self._list(_take(fields, TOOL_KEYS), "tools"))
        ]
        # Templates match a result to its call by an id, which some want nine characters long.
        unanswered: list[dict[str, Any]] = []
        for number, turn in enumerate(turns):
            for position, call in enumerate(turn.get("tool_calls", ())):
                call.setdefault("id", f"call{number:03}{position:02}")
            unanswered = list(turn.get("tool_calls", unanswered))
            if turn["role"] == "tool" and unanswered:
                own = (call for call in unanswered if call["id"] == turn.get("tool_call_id"))
                unanswered.remove(call := next(own, unanswered[0]))
                turn.setdefault("tool_call_id", call["id"])
                turn.setdefault("name", call["function"]["name"])
        return Chat(turns, tools or None)

    def _learnt(self, turns: list[Turn], is_wanted: bool) -> tuple[int, ...]:
        asked = next((n for n, turn in enumerate(turns) if turn["role"] != "assistant"), len(turns))
        answers = [
            (number, turn)
            for number, turn in enumerate(turns)
            if number > asked and turn["role"] == "assistant" and "context" not in turn
        ]
        if not answers:
            raise self._bad("it has no prompt with an answer in the role 'assistant'")
        learnt = []
        for number, turn in answers:
            if not (is_wanted and turn["wanted"]):
                self.marked += 1
            elif turn["content"].strip() or turn.keys() & {"tool_calls", *_REASONING_KEYS}:
                learnt.append(number)
            else:
                self.empty.append(self._place)
        return tuple(learnt)

    def _is_wanted(self, fields: dict[str, Any]) -> bool:
        verdicts = [not fields.pop(key) for key in _MASKS if isinstance(fields.get(key), bool)]
        for key in _MARKS:
            mark = fields.get(key)
            if isinstance(mark, str):
                mark = _parsed(mark.lower())
            if not isinstance(mark, int | float):
                continue
            if key == "label" and not isinstance(mark, bool):
                self._labels.add(mark)
            elif mark in (0, 1):
                verdicts.append(bool(mark))
                del fields[key]
            elif key.endswith("weight"):
                raise self._bad(f"'{key}' is {mark}, but an answer is either learnt (1) or not (0)")
        return all(verdicts)

    def _turns(self, value: Any, role: str) -> list[Turn]:
        """Of a text, of one turn or of a list of them."""
        if isinstance(value, dict):
            value = [value]
        elif not isinstance(value, list) or (value and _is_part(value[0])):
            value = [{"role": role, "content": value}]
        return list(map(self._turn, value))

    def _turn(self, given: Any) -> Turn:
        fields = _present(given) if isinstance(given, dict) else {}
        named = _take(fields, ("role", "from", "speaker"))
        content = _take(fields, ("content", "value", "text", "parts"))
        calls = self._list(_take(fields, ("tool_calls", "function_call")), "tool_calls")
        thoughts = [str(_take(fields, _REASONING_KEYS) or "")]
        if named is None or (content is None and not calls):
            raise self._bad(
                f"each message needs a 'role' and text as its 'content', found {_shown(given)}"
            )
        if not (role := _ROLES.get(str(named).strip().casefold())):
            raise self._bad(f"the role {_shown(named)} is not system, user, assistant or tool")
        if role == "call":
            role, content, calls = "assistant", "", calls + self._list(content, "a tool call")
        if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
            content = json.dumps(content, ensure_ascii=False)
        texts: list[str] = []
        for part in content if isinstance(content, list) else ["" if content is None else content]:
            kind, said = self._part(part)
            if kind in ("tool_call", "tool_use"):
                calls += self._list(said, "a tool call")
            else:
                (texts if kind == "text" else thoughts).append(said)
        turn = {"role": role, "content": "".join(texts), "wanted": True}
        if role == "assistant":
            turn["wanted"] = self._is_wanted(fields)
        if calls:
            turn["tool_calls"] = list(map(self._call, calls))
        if thought := "".join(thoughts):  # Each family of templates asks for it by another name.
            turn |= dict.fromkeys(_REASONING_KEYS, thought)
        if role == "tool":
            turn |= {key: fields.pop(key) for key in ("name", "tool_call_id") if key in fields}
        self._unread |= {f"{key} (of a turn)" for key in _keys_with_text(fields)}
        return turn

    def _part(self, part: Any) -> tuple[str, Any]:
        """Its kind, and its text or call."""
        if type(part) in (str, int, float):
            return "text", str(part)
        fields = _present(part) if isinstance(part, dict) else {}
        kind = str(fields.get("type", "text")).removeprefix("input_").removeprefix("output_")
        said = _take(fields, ("text", "value", "content", *_REASONING_KEYS))
        if kind in ("tool_call", "tool_use"):
            return kind, said or fields
        if kind not in ("text", *_REASONING_KEYS) or not isinstance(said, str):
            raise self._bad(f"a message needs text as its 'content', found {_shown(part)}")
        return kind, said

    def _call(self, given: Any) -> dict[str, Any]:
        call = self._object(given)
        function = self._object(call.get("function", call))
        arguments = self._object(_take(function, ("arguments", "parameters", "input")) or {})
        if not isinstance(name := function.get("name"), str):
            raise self._bad(f"a tool call needs a 'name', found {_shown(given)}")
        own_id = {"id": call["id"]} if call.get("id") else {}
        return {"type": "function", "function": {"name": name, "arguments": arguments}, **own_id}

    def _list(self, value: Any, what: str) -> list[Any]:
        value = _parsed(value) or []
        if not isinstance(value, list | dict):
            raise self._bad(f"{what} should be a JSON list, found {_shown(value)}")
        return value if isinstance(value, list) else [value]

    def _object(self, value: Any) -> dict[str, Any]:
        if not isinstance(value := _parsed(value), dict):
            raise self._bad(f"tools and their arguments are JSON objects, found {_shown(value)}")
        return dict(value)

    def _bad(self, problem: str) -> BadInput:
        return BadInput(f"{self._place}: {problem}.")


def _bare(chat: Chat) -> Chat:
    """Without the reader's notes on its turns."""
    notes = ("wanted", "context", "whole")
    return replace(chat, turns=[{k: t[k] for k in t if k not in notes} for t in chat.turns])


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """A file that was a table gives every record every key."""
    return {key: value for key, value in fields.items() if value is not None}


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _parsed(value: Any) -> Any:
    """Nested data is often stored as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _are_turns(value: Any) -> bool:
    return isinstance(value := _parsed(value), list) and any(isinstance(v, dict) for v in value)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and "type" in value and not value.keys() & {"role", "from"}


def _are_parts(value: Any) -> bool:
    return isinstance(value, list) and all(_is_part(v) and v["type"] == "text" for v in value)


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:80]


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(value.strip())


def _keys_with_text(fields: dict[str, Any]) -> set[str]:
    return {key for key, value in fields.items() if _holds_text(value)}


def _naming(unread: set[str], path: Path) -> list[str]:
    names = listed([repr(key) for key in sorted(unread)], 40)
    return [f"{path}: the text under {names} is not read."] if unread else []
