"""Hydra's `_target_` convention, on plain data. Validating a config imports nothing."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from pydantic import Field, field_validator, model_serializer, model_validator

from orchestrator.errors import BadInput, nearest
from orchestrator.schema import Config
from orchestrator.trees import INHERITED, TARGET
from orchestrator.usercode.importing import resolve
from orchestrator.usercode.tracebacks import user_errors

_DIRECTIVES = ("_args_", "_partial_", "_recursive_", "_convert_", INHERITED)


class Call(Config):
    """A mapping with a `_target_`. The keys that are not in OWN_KEYS are its arguments."""

    OWN_KEYS: ClassVar[tuple[str, ...]] = ()

    target: str = Field(alias="_target_")
    arguments: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _set_arguments_apart(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        own = {key: given[key] for key in (TARGET, *cls.OWN_KEYS) if key in given}
        return own | {"arguments": {key: v for key, v in given.items() if key not in own}}

    @field_validator("target")
    @classmethod
    def _is_dotted_name(cls, target: str) -> str:
        if "." not in target or not all(map(str.isidentifier, target.split("."))):
            raise ValueError(f"should be a name such as my_module.MyClass, found {target!r}.")
        return target

    @model_serializer(mode="wrap")
    def _as_written(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        fields = dump(self)
        own = {key: fields[key] for key in self.OWN_KEYS if key in fields}
        return {TARGET: self.target, **fields.get("arguments", {}), **own}

    def resolve(self, key: str) -> Any:
        return resolve(self.target, f"{key}.{TARGET}")

    def parameters(self, key: str) -> Mapping[str, inspect.Parameter]:
        signature = _signature(self.resolve(key))
        return signature.parameters if signature else {}

    def bind(self, key: str, leading: int = 0, /, **more: Any) -> "functools.partial[Any]":
        """The target with its arguments, which the caller gives `leading` more by position."""
        function, given = self.resolve(key), self.arguments | more
        if INHERITED in given and not _takes_any(parameters := self.parameters(key)):
            given = {n: v for n, v in given.items() if n in parameters or n not in given[INHERITED]}
        if given.get("_recursive_", True):
            given = {name: _built(value, f"{key}.{name}") for name, value in given.items()}
        positional = given.get("_args_", [])
        if not isinstance(positional, list):
            raise BadInput(f"{key}._args_: should be a list, found {positional!r}.")
        named = {name: value for name, value in given.items() if name not in _DIRECTIVES}
        self._require_match(function, len(positional) + leading, named, key)
        return functools.partial(function, *positional, **named)

    def call(self, key: str, /, *leading: Any, **more: Any) -> Any:
        bound = self.bind(key, len(leading), **more)
        with user_errors(f"{key}: {self.target}"):
            return bound(*leading)

    def _require_match(self, function: Any, count: int, named: dict[str, Any], key: str) -> None:
        if (signature := _signature(function)) is None:
            return
        known = list(signature.parameters)
        if not _takes_any(signature.parameters) and (
            unknown := next((name for name in named if name not in known), None)
        ):
            guess = nearest(unknown, [*known, *self.OWN_KEYS])
            raise BadInput(
                f"{key}.{unknown}: unknown key."
                + (f" Did you mean {key}.{guess}?" if guess else "")
                + f" {self.target} takes: {', '.join(known) or 'no arguments'}."
            )
        bind = signature.bind_partial if self.arguments.get("_partial_") else signature.bind
        try:
            bind(*[None] * count, **named)
        except TypeError as error:
            raise BadInput(
                f"{key}: {self.target}({', '.join(known)}) cannot be called: {error}."
            ) from None


def _built(value: Any, key: str) -> Any:
    """A copy, in which each nested `_target_` has been called."""
    if isinstance(value, list):
        return [_built(item, f"{key}.{index}") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if TARGET not in value:
        return {name: _built(item, f"{key}.{name}") for name, item in value.items()}
    call = Call.parse(value, key)
    return call.bind(key) if value.get("_partial_") else call.call(key)


def _takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # written in C
        return None
