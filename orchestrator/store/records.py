"""The base of every stored JSON file: versioned, and private if it holds a secret."""

import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from orchestrator.errors import BadInput, DamagedRecord
from orchestrator.masking import known_secrets, remember, secrets_in, secrets_in_code
from orchestrator.redact import redact
from orchestrator.store import damage
from orchestrator.store.files import (
    close_to_others,
    read_if_present,
    remove_file,
    replace_file,
    spare_of,
)
from orchestrator.store.migrations import FORMAT_VERSION, migrate_record
from orchestrator.store.paths import AnyPath

# With `config`, these hold what users wrote, as opposed to their data and their programs' output.
_WRITTEN = ("template", "pending_changes", "params", "tags")


class Part(BaseModel):
    """A section of a record."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, protected_namespaces=(), ser_json_inf_nan="constants"
    )


class Record(Part):
    FILE: ClassVar[str]
    # Nothing else could replace it, so a second copy is kept.
    HAS_SPARE: ClassVar[bool] = False
    # What follows if a damaged one is taken to be absent. None: it cannot be done without.
    IF_LOST: ClassVar[str | None] = None
    # It may hold secrets that nothing gives away.
    IS_PRIVATE: ClassVar[bool] = False

    # That of the file which it was read from.
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: AnyPath) -> Self:
        if (record := cls.read_if_present(folder)) is None:
            raise DamagedRecord(folder / cls.FILE, "is missing")
        return record

    @classmethod
    def is_in(cls, folder: AnyPath) -> bool:
        spare = cls._spare(folder)
        return (folder / cls.FILE).is_file() or bool(spare and spare.is_file())

    @classmethod
    def read_if_present(cls, folder: AnyPath) -> Self | None:
        path, fault = folder / cls.FILE, None
        try:
            if record := cls._read(path):
                return record
        except ValueError as error:
            fault = f"is damaged ({error})"
        if (spare := cls._spare(folder)) and spare.is_file():
            with suppress(ValueError):  # Then the first is reported, below.
                if copy := cls._read(spare):
                    text = f"{fault or 'is missing'}. Its spare copy is used."
                    damage.note(path, text, lambda: copy.write(folder))
                    return copy
        if fault and cls.IF_LOST is None:
            raise DamagedRecord(path, fault)
        if fault:
            damage.note(path, f"{fault}. {cls.IF_LOST}", lambda: remove_file(path))
        return None

    @classmethod
    def _spare(cls, folder: AnyPath) -> Path | None:
        return spare_of(folder / cls.FILE) if cls.HAS_SPARE else None

    @classmethod
    def _read(cls, path: AnyPath) -> Self | None:
        """Raises ValueError if it is damaged."""
        if (text := read_if_present(path)) is None:
            return None
        try:
            content = json.loads(text)
            if content["format_version"] > FORMAT_VERSION:
                raise BadInput(
                    f"{path} has format version {content['format_version']}, which is newer than "
                    f"this release reads (up to {FORMAT_VERSION}). Upgrade orchestrator."
                )
            is_listed = content["format_version"] > 1
            remember(content.get("secrets", ()) if is_listed else _named_secrets(content))
            migrate_record(cls.FILE, content)
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(str(error).splitlines()[0]) from None

    def encode(self) -> bytes:
        content = self.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
        if "://" in (text := json.dumps(content)):
            # The user's source must run again as it was, whatever in it looks like a URI.
            content = {k: value if k == "code" else redact(value) for k, value in content.items()}
            text = json.dumps(content)
        named = set(_named_secrets(content))
        remember(named)
        if held := named | {value for value in known_secrets() if json.dumps(value)[1:-1] in text}:
            text = json.dumps({"secrets": sorted(held), **content})
        return text.encode() + b"\n"

    @property
    def wants_spare(self) -> bool:
        return True

    def write(self, folder: AnyPath) -> None:
        content = self.encode()
        if has_secrets := lists_secrets(content):
            close_to_others(folder)  # With whatever the user's program writes there.
        replace_file(folder / self.FILE, content, private := has_secrets or self.IS_PRIVATE)
        if self.wants_spare and (spare := self._spare(folder)):
            if private:
                spare.touch(0o600)
                close_to_others(spare)
            # A spare that a crash cuts short does no harm, so it costs no wait for the disk.
            spare.write_bytes(content)


def lists_secrets(encoded: bytes) -> bool:
    return encoded.startswith(b'{"secrets"')


def _named_secrets(content: dict[str, Any]) -> list[str]:
    swept = {dimension["key"]: dimension.get("choices") for dimension in content.get("space", ())}
    command = (content.get("provenance") or {}).get("command")
    sections = ({name: section} for name, section in (content.get("config") or {}).items())
    parts = [*sections, [*map(content.get, _WRITTEN), swept, command]]
    found = (secret for part in parts for secret in _secrets_in_json(json.dumps(part)))
    return [*found, *secrets_in_code(content.get("code"))]


@lru_cache(maxsize=256)
def _secrets_in_json(text: str) -> tuple[str, ...]:
    """Cached, since a run's checkpoints and a sweep's trials share most sections of a config."""
    return tuple(secrets_in(json.loads(text)))
