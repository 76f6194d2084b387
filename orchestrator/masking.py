"""Finds secrets, and masks them in whatever leaves a run's folder.

A secret is known by its name (`db.password`, `--api-key`, `HF_TOKEN`) or by its form. Its value is
then remembered for the rest of the process, and masked under any other name too. A record lists
those that it holds, so they are still known once the environment has changed.
"""

import json
import mmap
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from orchestrator.redact import MASK, redact_text

# A shorter value would match other text, so it is masked only beside its name.
_SHORTEST = 8
# Source code gives many ordinary strings such a name as `cache_key`.
_SHORTEST_IN_CODE = 16
_SURE = re.compile(
    r"(pass(word|wd|phrase|code)s?|secrets?|credentials?|authorization"
    r"|(api|access|secret|private|auth|account|license|signing|encryption|subscription|service"
    r"|wandb|openai|hf|hub|github|gh|gitlab|bearer|refresh|session|bot|slack|sas)_?(key|token)|api_?keys)"
    r"(_(id|hash|value|base64))?$"
)
# `sort_key` and `eos_token` are none, so here the value decides.
_DOUBTFUL = re.compile(
    r"(^|_)(key|token|auth|pass|pwd?|jwt|creds|cookie|pat|dsn|webhook(_url)?|connection_string)$"
)
_ABOUT_A_SECRET = re.compile(r"_(FILE|PATH|DIR|MODE|SOCK|NAME|TYPE|URL|LENGTH|SIZE|COUNT)$")
# A placeholder, a variable, a version or a switch.
_NO_VALUE = re.compile(
    r"|\*\*\*.*|\$?\{.*\}|\$[A-Z_]+|\$\(.*|-?\d+(\.\d+)+\S{0,12}|(?i:null|none|true|false)"
)
_WORDS = re.compile(r"([a-z]{1,12}\d{0,3}|\d{1,3})([_./-]([a-z]{1,12}\d{0,3}|\d{1,3}))*")
_MARKUP = re.compile(r"<.*>|\[.*\]|.*\s.*", re.DOTALL)
_FLAG = re.compile(r"--?[\w.-]+")
_NAMED = re.compile(
    r"""(?<![\w.-])(?=(?P<name>[\w.-]{1,80}+)(?P<sign>["']?\]?[ \t]{0,8}[=:][ \t]{0,8}|[ \t])"""
    r"""(?:"(?P<double>[^"\n]{1,4000})"|'(?P<single>[^'\n]{1,4000})'"""
    r"""|(?P<bare>(?:Bearer |Basic |Token )?[^\s"'=][^\s"']{0,4000})))"""
)
_BY_FORM = re.compile(
    r"\b(?:(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abpr]-)(?=[\w-]{0,200}[A-Z\d])[\w-]{30,}"
    r"|A[KS]IA[A-Z\d]{16}\b|(?<=Bearer )[\w.~+/=-]{8,})"
    r"|\b(?:eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}|AIza[\w-]{35})"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
# Letters and digits that are neither a path nor the name of a variable.
_RANDOM = r"(?=[\w+/.-]{0,200}\d)(?![A-Z\d]+_[A-Z\d_]+\b)[^\W_][\w+/.-]{11,4000}+={0,2}+"
# Whatever the language puts between them, as in `token: str = "`, `"API_KEY", "` or `</key>`.
_NEAR_A_NAME = re.compile(
    r"(?<![\w.-])(?=(?P<name>[\w.-]{1,80}+)"
    r"(?:\W{1,40}?(?:values?|default|type|str|Optional|None|[bru])\b){0,4}\W{1,40}+"
    rf"(?P<value>{_RANDOM})(?![\w:(=]))"
)
_LOGIN = re.compile(
    rf"(?:\bwandb login (?:--\w+ )?|(?<!\S)(?:-u|--user) [\w.@-]+:)(?P<value>{_RANDOM})"
)
_LITERAL = re.compile(r"(?s)(\"{3}|'{3}).*?\1|([\"'])(?:(?!\2)[^\\\n]|\\.)*+\2|#[^\n]*")
_URI_PASSWORD = re.compile(r"(?<=://)(?:[\w.%-]*:[^\s\"'{}]+|\w{20,})(?=@)")
_HINT = re.compile(
    r"(?i)pass|pw|jwt|secret|cred|auth|key|token|cookie|pat(?![a-z])|dsn|webhook|connection|bearer"
)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_remembered: set[str] = set()


def remember(values: Iterable[str]) -> None:
    _remembered.update(value for value in values if len(value) >= _SHORTEST)


def known_secrets() -> list[str]:
    """With those of the environment, and as JSON writes them. The longest come first."""
    variables = {
        value
        for name in filter(_is_secret_variable, os.environ)
        if len(value := os.environ.get(name, "")) >= _SHORTEST
        and not (os.path.isabs(value) and os.path.exists(value))
    }
    values = variables | _remembered
    forms = values | {json.dumps(value)[1:-1] for value in values}
    return sorted(forms, key=lambda form: (-len(form), form))


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """Those that JSON-like data gives away by a name or a form."""
    if isinstance(value, dict | list | tuple):
        for _, inner, item in _children(value, name):
            yield from secrets_in(item, inner)
    elif _is_secret(name, value):
        yield str(value)
    elif isinstance(value, str):
        yield from _secrets_in_text(value, is_code=False)


def secrets_in_code(code: dict[str, Any] | None) -> Iterator[str]:
    """In a run's copy of the user's source files."""
    for sources in (code or {}).get("modules", {}).values():
        for name, text in sources["files"].items():
            yield from _secrets_in_text(text, is_code=name.endswith(".py"))


def known_secrets_in(file: Path) -> list[str]:
    if not (known := known_secrets()) or not file.stat().st_size:
        return []
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as view:
        return [value for value in known if view.find(value.encode(errors="replace")) >= 0]


def masked(value: Any) -> Any:
    """A copy of JSON-like data."""
    return _masked(value, "", known_secrets())


def masked_command(command: str) -> str:
    return shlex.join(masked(shlex.split(command)))


def masked_code(code: dict[str, Any]) -> dict[str, Any]:
    """Only literals are masked by their names, so that it still runs."""
    copy: dict[str, Any] = json.loads(without_known(json.dumps(code)))
    for sources in copy.get("modules", {}).values():
        for name, text in sources["files"].items():
            sources["files"][name] = _without_spans(text, is_code=True)
    return copy


def masked_file(name: str, text: str, by_name: bool = True) -> str:
    """A run's own config stays valid YAML."""
    if name.endswith(("config.yaml", "space.yaml")):
        if not _may_hold_secret(text):  # To parse it takes as long as a small trial's epoch.
            return text
        with suppress(yaml.YAMLError):
            # An alias could stand for a huge tree, and what is written here has none.
            tokens = yaml.scan(text, _Loader) if "*" in text else ()
            if not any(isinstance(token, yaml.AliasToken) for token in tokens):
                tree = yaml.load(text, _Loader)
                if (hidden := masked(tree)) != tree:
                    return yaml.safe_dump(hidden, sort_keys=False, allow_unicode=True)
                return text
    return str(masked(text)) if by_name else without_known(text)


def _may_hold_secret(yaml_text: str) -> bool:
    """YAML may fold, quote or escape a value, so a known one is sought by its first word."""
    starts = (re.split(r"\W", value, maxsplit=1)[0] for value in known_secrets())
    signs = "://", "\\", *starts
    found = any(sign.search(yaml_text) for sign in (_HINT, _BY_FORM, _LOGIN))
    return found or any(sign in yaml_text for sign in signs)


def without_known(text: str, known: Iterable[str] | None = None) -> str:
    """For text whose own `name: value` pairs must stay, such as source code or a vocabulary."""
    for value in known_secrets() if known is None else known:
        text = text.replace(value, MASK)
    return text


def _masked(value: Any, name: str, known: list[str]) -> Any:
    if isinstance(value, dict | list | tuple):
        items = {key: _masked(item, inner, known) for key, inner, item in _children(value, name)}
        return items if isinstance(value, dict) else list(items.values())
    if _is_secret(name, value):
        return MASK
    if not isinstance(value, str):
        return value
    return _without_spans(without_known(redact_text(value), known), is_code=False)


def _without_spans(text: str, is_code: bool) -> str:
    parts, done = [], 0
    for start, end in sorted(_spans(text, is_code)):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _children(value: Any, name: str) -> Iterator[tuple[Any, str, Any]]:
    """Each with its key, and the name that it goes by: after a flag, that flag."""
    if isinstance(value, dict):
        is_sure = _kind(name) is _SURE
        for key, item in value.items():
            yield key, name if is_sure or key in ("value", "values") else str(key), item
        return
    for index, (before, item) in enumerate(pairwise(["", *value])):
        follows_flag = _FLAG.fullmatch(str(before)) and not _FLAG.fullmatch(str(item))
        is_named = isinstance(before, str) and (follows_flag or _is_telling(before, item))
        yield index, before if is_named else name, item


@lru_cache(maxsize=4096)
def _kind(name: str) -> re.Pattern[str] | None:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    plain = "_".join(words).lower()
    return next((kind for kind in (_SURE, _DOUBTFUL) if kind.search(plain)), None)


@lru_cache(maxsize=4096)
def _is_secret_variable(name: str) -> bool:
    """As API_KEY_STAGING is, and TOKEN_PATH is not."""
    if _kind(name):
        return name != "PWD"
    heads = (name[: gap.start()] for gap in re.finditer("_", name))
    return name.isupper() and not _ABOUT_A_SECRET.search(name) and any(map(_kind, heads))


def _is_telling(name: str, value: Any) -> bool:
    """A name with a sure part, such as `password_db`, and a value that nobody would make up."""
    if not (isinstance(value, str) and len(name) <= 80 and _has_sure_part(name)):
        return False
    return bool(re.fullmatch(_RANDOM, value)) and not _WORDS.fullmatch(value)


@lru_cache(maxsize=4096)
def _has_sure_part(name: str) -> bool:
    if not re.fullmatch(r"[\w.-]+", name) or _ABOUT_A_SECRET.search(name.upper().replace("-", "_")):
        return False
    last = name.strip(".-").rpartition(".")[2]
    heads = (last[: gap.start()] for gap in re.finditer("[_-]|$", last))
    is_variable = name.isupper() and _is_secret_variable(name)
    return is_variable or last == "token" or any(_kind(head) is _SURE for head in heads)


def _is_secret(name: str, value: Any, shortest: int = _SHORTEST) -> bool:
    if _is_telling(name, value):
        return True
    if type(value) not in (str, int) or not _is_secret_variable(name):
        return False
    if _NO_VALUE.fullmatch(text := str(value)):
        return False
    if _kind(name) is _SURE:
        return True
    may_be_words = name.lstrip("+-").lower() != "token"
    is_ordinary = _MARKUP.fullmatch(text) or (may_be_words and _WORDS.fullmatch(text))
    return isinstance(value, str) and len(text) >= shortest and not is_ordinary


@lru_cache(maxsize=1024)
def _secrets_in_text(text: str, is_code: bool) -> list[str]:
    """Cached, since every checkpoint holds the same source files."""
    return [text[start:end] for start, end in _spans(text, is_code)]


def _spans(text: str, is_code: bool) -> Iterator[tuple[int, int]]:
    yield from (found.span() for found in _BY_FORM.finditer(text))
    if is_code:  # Any other text has lost them before it is stored.
        yield from (found.span() for found in _URI_PASSWORD.finditer(text))
    yield from (found.span("value") for found in _LOGIN.finditer(text))
    if not _HINT.search(text):
        return
    for found in _NEAR_A_NAME.finditer(text):
        start, end = found.span("value")
        if _is_telling(found["name"], found["value"]) and (not is_code or _is_text(text, start)):
            yield start, end
    for found in _NAMED.finditer(text):
        name, part = found["name"], found.lastgroup or ""
        if (found["sign"].isspace() and not name.startswith("--")) or (is_code and part == "bare"):
            continue
        value = found[part]
        is_flag = found["sign"].isspace() and value.startswith("--")
        if not is_flag and _is_secret(name, value, _SHORTEST_IN_CODE if is_code else _SHORTEST):
            yield found.start(part), found.start(part) + len(value)


def _is_text(source: str, place: int) -> bool:
    """Whether that place of Python source is in a string or a comment."""
    following = (found for found in _LITERAL.finditer(source) if found.end() > place)
    return (literal := next(following, None)) is not None and literal.start() < place
