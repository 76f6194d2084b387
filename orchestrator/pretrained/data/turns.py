"""A message, in the forms of many trainers and services, as the one turn that templates take."""

import json
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from orchestrator.errors import BadInput
from orchestrator.pretrained.data.records import (
    Fields,
    is_turn,
    keys_with_text,
    parsed,
    present,
    shown,
    take,
)

Turn: TypeAlias = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# What says whether something is to be learnt, and what says that it is not.
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
_MARKS = (*_WEIGHTS, "loss", "loss_mask", "step_loss_mask", "train", "training", "trainable")
_MARKS_OF_RECORDS = ("kto_tag", "label")
_MASKS = ("mask", "masked", "rejected")
_MARKS_OF_STRETCHES = ("train_detail", "training_detail")
MARK_KEYS = (*_MARKS, *_MARKS_OF_RECORDS, *_MASKS, *_MARKS_OF_STRETCHES)
_ROLE_KEYS = ("role", "from", "speaker")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(("model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("function", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
# The keys of an object that holds a prompt and its answer.
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("user", "bot"), ("input", "output"))
# A part's kind, by its `type` or else by its key.
_KINDS = {
    "text": "text",
    **dict.fromkeys(REASONING_KEYS, "thought"),
    **dict.fromkeys(("tool_call", "tool_use", "toolUse", "functionCall"), "call"),
    **dict.fromkeys(("tool_result", "toolResult", "functionResponse"), "result"),
}


@dataclass
class TurnReader:
    """For one file. It takes each key out as it reads it, so that the rest can be named."""

    # Of the record that is being read.
    place: str = ""
    unread: set[str] = field(default_factory=set)
    # The numbers under 'label', which may be marks or classes.
    labels: set[float] = field(default_factory=set)

    def turns(self, value: Any, role: str) -> list[Turn]:
        """Of a text, of one message or of a list of them. Each says whether it is `wanted`."""
        if isinstance(value, dict):
            if role == "system" and "parts" in value:  # Gemini's role for it means nothing.
                value = [value | {"role": role}]
            elif is_turn(value) or _role(take(dict(value), _ROLE_KEYS)):
                value = [value]
            elif _is_plain_text(value):
                value = [{"role": role, "content": [value]}]
            else:  # A model may be taught to read or to write JSON.
                value = [{"role": role, "content": _as_text(value)}]
        elif not isinstance(value, list) or (value and _is_part(value[0])):
            value = [{"role": role, "content": value}]
        turns: list[Turn] = []
        for turn in (t for entry in value for given in _unpaired(entry) for t in self._turn(given)):
            # Calls that are listed one by one belong to one answer.
            is_call = turn.pop("is_call", False) and "tool_calls" in turn
            if is_call and turns and turns[-1]["role"] == "assistant":
                for key in turn.keys() & {"tool_calls", *REASONING_KEYS}:
                    turns[-1][key] = turns[-1][key] + turn[key] if key in turns[-1] else turn[key]
                turns[-1]["wanted"] = self._agreed([turns[-1]["wanted"], turn["wanted"]])
            else:
                turns.append(turn)
        return turns

    def tools(self, value: Any) -> list[Fields]:
        tools = []
        for tool in map(self._object, self._list(value, "tools")):
            for one in map(self._object, tool.get("functionDeclarations") or [tool]):
                bare = {"parameters" if k == "input_schema" else k: one[k] for k in one}
                bare.pop("type", None)
                tools.append(one if "function" in one else {"type": "function", "function": bare})
        return tools

    def is_wanted(self, fields: Fields) -> bool:
        """Of a record, a turn or a part."""
        verdicts = []
        for key in MARK_KEYS:
            mark = fields.get(key)
            if isinstance(mark, str):
                # As a label, yes and no are classes.
                word = mark.strip().lower()
                mark = word == "yes" if word in ("yes", "no") and key != "label" else parsed(word)
            if mark and isinstance(mark, list) and key not in (*_MARKS_OF_RECORDS, "rejected"):
                raise self.bad(f"'{key}' marks parts of an answer, but one is learnt whole or not")
            if not isinstance(mark, int | float):
                continue
            if key == "label" and not isinstance(mark, bool):
                self.labels.add(mark)
            elif key.startswith("mask") and not isinstance(mark, bool):
                raise self.bad(
                    f"'{key}': {mark} may mean either. Write true for what is not learnt"
                )
            elif mark in (0, 1):
                verdicts.append(bool(mark) != (key in _MASKS))
            elif key in _WEIGHTS:
                raise self.bad(f"'{key}' is {mark}, but an answer is either learnt (1) or not (0)")
            del fields[key]
        return all(verdicts)

    def bad(self, problem: str) -> BadInput:
        return BadInput(f"{self.place}: {problem}.")

    def _agreed(self, verdicts: list[bool]) -> bool:
        if len(set(verdicts)) > 1:
            raise self.bad("only a part of an answer is marked, but one is learnt whole or not")
        return all(verdicts)

    def _turn(self, given: Any) -> list[Turn]:
        """The results of tools that are parts of a message come before it, as turns."""
        fields = present(given)
        named = take(fields, _ROLE_KEYS)
        content = take(fields, keys := ("content", "value", "text", "parts"))
        calls = self._list(take(fields, ("tool_calls", "function_call")), "tool_calls")
        thought = str(take(fields, REASONING_KEYS) or "")
        # An answer that is null counts as empty.
        is_null = _role(named) in ("assistant", "tool") and given.keys() & set(keys)
        if named is None or (content is None and not (calls or thought or is_null)):
            raise self.bad(
                f"each message needs a 'role' and text as its 'content', found {shown(given)}"
            )
        if not (role := _role(named)):
            raise self.bad(f"the role {shown(named)} is not system, user, assistant or tool")
        turn: Turn = {"role": role}
        if role == "call":
            turn, calls = {"role": "assistant", "is_call": True}, calls + self._calls(content)
            content = None
        elif role == "tool":
            turn |= {key: fields.pop(key) for key in ("name", "tool_call_id") if key in fields}
            has_results = isinstance(content, list) and "result" in map(_kind, content)
            content = content if has_results else _as_text(content)
        parts, wanted = self._parts(content, turn["role"] == "assistant")
        turn["content"] = "".join(parts["text"])
        turn["wanted"] = turn["role"] != "assistant" or (self.is_wanted(fields) and wanted)
        if calls := calls + [call for part in parts["call"] for call in self._calls(part)]:
            turn["tool_calls"] = list(map(self._call, calls))
        if thought := thought + "".join(parts["thought"]):
            # Each family of templates asks for it by another name.
            turn |= dict.fromkeys(REASONING_KEYS, thought)
        self.unread |= {f"{key} (of a turn)" for key in keys_with_text(fields)}
        results = list(map(_result, parts["result"]))
        return results if results and not turn["content"] else [*results, turn]

    def _parts(self, content: Any, is_answer: bool) -> tuple[dict[str, list[Any]], bool]:
        """By their kind, and whether they are to be learnt."""
        parts: dict[str, list[Any]] = {kind: [] for kind in _KINDS.values()}
        verdicts = []
        for part in content if isinstance(content, list) else [content] * (content is not None):
            if isinstance(part, str | int | float):
                parts["text"].append(_as_text(part))
                continue
            fields, kind = present(part), _kind(part)
            verdicts.append(not is_answer or self.is_wanted(fields))
            fields.pop("type", None)
            if kind == "result":
                said = take(fields, ("toolResult", "functionResponse")) or fields
            else:
                said = take(fields, ("value", "content", *_KINDS))
            if kind in ("call", "result"):
                parts[kind].append(said or fields)
            elif kind and isinstance(said, str):
                parts[kind].append(said)
                self.unread |= {f"{key} (of a part)" for key in keys_with_text(fields)}
            else:
                raise self.bad(f"a message needs text as its 'content', found {shown(part)}")
        return parts, self._agreed(verdicts)

    def _calls(self, value: Any) -> list[Any]:
        return self._list(value, "a tool call")

    def _call(self, given: Any) -> Fields:
        call = self._object(given)
        function = self._object(call.get("function", call))
        arguments = self._object(take(function, ("arguments", "parameters", "input", "args")) or {})
        if not isinstance(name := function.get("name"), str):
            raise self.bad(f"a tool call needs a 'name', found {shown(given)}")
        own_id = {"id": found} if (found := take(call, ("id", "toolUseId"))) else {}
        return {"type": "function", "function": {"name": name, "arguments": arguments}, **own_id}

    def _list(self, value: Any, what: str) -> list[Any]:
        value = parsed(value) or []
        if not isinstance(value, list | dict):
            raise self.bad(f"{what} should be a JSON list, found {shown(value)}")
        return value if isinstance(value, list) else [value]

    def _object(self, value: Any) -> Fields:
        if not isinstance(value := parsed(value), dict):
            raise self.bad(f"tools and their arguments are JSON objects, found {shown(value)}")
        return dict(value)


def _unpaired(entry: Any) -> list[Any]:
    """The messages of an entry, which may hold a prompt together with its answer."""
    if isinstance(entry, list) and len(entry) == 2:
        entry = {"user": entry[0], "assistant": entry[1]}
    for asked, answered in _EXCHANGES if isinstance(entry, dict) and "role" not in entry else ():
        if asked in entry and answered in entry:
            rest = {k: v for k, v in entry.items() if k not in ("system", asked, answered)}
            system = [{"role": "system", "content": entry["system"]}] if entry.get("system") else []
            answer = rest | {"role": "assistant", "content": entry[answered]}
            return [*system, {"role": "user", "content": entry[asked]}, answer]
    return [entry]


def _role(named: Any) -> str | None:
    return _ROLES.get(str(named).strip().casefold())


def _kind(part: Any) -> str | None:
    fields = present(part)
    if fields.get("thought") is True:
        return "thought"
    name = fields.get("type") or next((key for key in fields if key in _KINDS), "text")
    return _KINDS.get(str(name).removeprefix("input_").removeprefix("output_"))


def _is_part(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else set()
    return keys == {"text"} or ("type" in keys and keys.isdisjoint(_ROLE_KEYS))


def _as_text(value: Any) -> str:
    """A tool may give back any data."""
    if isinstance(value, list) and value and all(map(_is_plain_text, value)):
        return "".join(part[key] for part in value for key in part.keys() - {"type"})
    if isinstance(value, str) or value is None:
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _is_plain_text(part: Any) -> bool:
    if not isinstance(part, dict) or part.get("type", "text") != "text":
        return False
    keys = list(part.keys() - {"type"})
    return keys in (["text"], ["value"], ["content"]) and isinstance(part[keys[0]], str)


def _result(part: Any) -> Turn:
    fields = present(part)
    names = {"name": fields.get("name"), "tool_call_id": take(fields, ("tool_use_id", "toolUseId"))}
    content = _as_text(take(fields, ("content", "response")) if fields else part)
    return {"role": "tool", "content": content, "wanted": True, **present(names)}
