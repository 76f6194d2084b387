"""The strict base of every config, the registry of kinds, and readable validation errors."""

import importlib
import pkgutil
from typing import Annotated, Any, Generic, Self, TypeVar, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from orchestrator.errors import BadInput, nearest, suggest
from orchestrator.features import REGISTRATIONS
from orchestrator.trees import TARGET, Tree, flatten

Count = Annotated[int, Field(ge=1)]
Processes = Annotated[int, Field(ge=1, le=100_000)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
# YAML reads a name such as 2024 as a number.
Text = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) is int else v)]


class Config(BaseModel):
    """Frozen, strictly typed, and closed to unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        strict=True,
        extra="forbid",
        allow_inf_nan=False,
        # A value that the user passes on, such as clip=inf, would otherwise become null.
        ser_json_inf_nan="constants",
        defer_build=True,
        serialize_by_alias=True,
        protected_namespaces=(),
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config.get("extra") == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in known:
                    context = {"key": str(key), "known": known}
                    raise PydanticCustomError("unknown_key", "unknown key {key}", context)
        return given

    @classmethod
    def parse(cls, given: Any, prefix: str = "") -> Self:
        """Validates `given`. Errors name their key, starting with `prefix`."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise BadInput(explain(error.errors(), given, prefix)) from None

    def to_tree(self) -> Tree:
        return self.model_dump(mode="json")


ItemT = TypeVar("ItemT")
KindT = TypeVar("KindT", bound=Config)
ClassT = TypeVar("ClassT", bound=type)


class Registry(Generic[ItemT]):
    """Classes chosen by a short name.

    One registers itself with `@REGISTRY.register(name)`. Each of `packages` is a module that
    does so, or a package with such modules directly in it. `features.py` lists more.
    """

    def __init__(self, noun: str, *packages: str) -> None:
        self._noun, self._packages = noun, (*packages, *REGISTRATIONS.get(noun, ()))
        self._classes: dict[str, type[ItemT]] = {}
        self._discovered = False

    def register(self, *names: str) -> "_Registration":
        return _Registration(self._classes, names)

    def classes(self) -> dict[str, type[ItemT]]:
        if not self._discovered:
            for package in self._packages:
                folders = getattr(importlib.import_module(package), "__path__", [])
                for module in pkgutil.iter_modules(folders):
                    importlib.import_module(f"{package}.{module.name}")
            self._discovered = True
        return self._classes

    def named(self, name: Any, key: str) -> type[ItemT]:
        if name not in (classes := self.classes()):
            raise BadInput(f"{key}: unknown {self._noun} '{name}'. {suggest(str(name), classes)}")
        return classes[name]


class ConfigRegistry(Registry[KindT]):
    """Config classes chosen by a key of their mapping, such as `type: conv` or `name: cifar10`."""

    def __init__(self, noun: str, tag: str, *packages: str) -> None:
        super().__init__(noun, *packages)
        self._tag = tag
        self._own: Any = None

    def register_own(self, kind: ClassT) -> ClassT:
        """The kind of every mapping that has a `_target_` in place of a name."""
        self._own = kind
        return kind

    def validate(self, given: Any) -> KindT:
        classes = self.classes()
        if isinstance(given, (*classes.values(), self._own or ())):
            return cast(KindT, given)
        if self._own and isinstance(given, dict) and TARGET in given:
            return cast(KindT, self._own.model_validate(given))
        name = given.get(self._tag) if isinstance(given, dict) else None
        if not isinstance(name, str):
            raise ValueError(
                f"a {self._noun} is a mapping with a '{self._tag}' key, found {_short(given)}"
            )
        if name not in classes:
            raise ValueError(f"unknown {self._noun} '{name}'. {suggest(name, classes)}")
        return classes[name].model_validate(given)


class _Registration:
    def __init__(self, classes: dict[str, Any], names: tuple[str, ...]) -> None:
        self._classes, self._names = classes, names

    def __call__(self, kind: ClassT) -> ClassT:
        self._classes.update(dict.fromkeys(self._names, kind))
        return kind


def explain(errors: list[ErrorDetails], given: Any, prefix: str = "") -> str:
    """One line per key that is wrong."""
    problems: dict[str, list[ErrorDetails]] = {}
    for error in errors:
        problems.setdefault(_key_of(error, given, prefix), []).append(error)
    return "\n".join(_explain_key(key, found, given) for key, found in problems.items())


def _key_of(error: ErrorDetails, node: Any, prefix: str) -> str:
    """The error's location without the labels that pydantic adds for the arms of a union."""
    parts = [prefix] if prefix else []
    for position, part in enumerate(error["loc"], 1):
        if (isinstance(node, dict) and part in node) or (
            isinstance(node, list) and isinstance(part, int)
        ):
            node = node[part]  # type: ignore[index]
            parts.append(str(part))
        elif error["type"] == "missing" and position == len(error["loc"]):
            parts.append(str(part))
    return ".".join(parts)


def _explain_key(key: str, errors: list[ErrorDetails], given: Any) -> str:
    first = errors[0]
    label = f"{key}: " if key else ""
    if first["type"] == "unknown_key":
        return _explain_unknown(key, first["ctx"]["key"], first["ctx"]["known"], given)
    if first["type"] == "missing":
        return f"{label}a value is needed. Set it with {key}=..."
    if first["type"] == "value_error":
        return label + str(first["ctx"]["error"])
    wanted = " or ".join(dict.fromkeys(e["msg"].removeprefix("Input should be ") for e in errors))
    if first["type"] == "model_type":
        wanted = "a mapping of keys"
    verb = "should be " if first["msg"].startswith("Input should be ") else ""
    return f"{label}{verb}{wanted}, found {_short(first['input'])}."


def _explain_unknown(parent: str, word: str, known: list[str], given: Any) -> str:
    def dotted(name: str) -> str:
        return f"{parent}.{name}" if parent else name

    sibling = nearest(word, known)
    misplaced = sorted((k for k in flatten(given, lists=False) if k.endswith(f".{word}")), key=len)
    guess = dotted(sibling) if sibling else next((k for k in misplaced if k != dotted(word)), None)
    hint = f" Did you mean {guess}?" if guess else ""
    return (
        f"{dotted(word)}: unknown key.{hint} {parent or 'The top level'} has: {', '.join(known)}."
    )


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
