"""The base of every stored JSON file: versioned, and free of credentials."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from orchestrator.errors import BadInput
from orchestrator.redact import redact
from orchestrator.store.files import replace_file

FORMAT_VERSION = 1


class Part(BaseModel):
    """A section of a record."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())


class Record(Part):
    FILE: ClassVar[str]
    DAMAGED: ClassVar[type[BadInput]] = BadInput

    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise BadInput(
                    f"{path} has format version {content['format_version']}, which is newer than "
                    f"this release reads (up to {FORMAT_VERSION}). Upgrade orchestrator."
                )
            return cls.model_validate(content)
        except FileNotFoundError:
            raise cls.DAMAGED(f"{path} is missing.") from None
        except (ValueError, ValidationError, KeyError, TypeError, RecursionError) as error:
            reason = str(error).splitlines()[0]
            raise cls.DAMAGED(f"{path} is damaged ({reason}). Restore it from a copy.") from None

    @classmethod
    def read_if_present(cls, folder: Path) -> Self | None:
        return cls.read(folder) if (folder / cls.FILE).exists() else None

    def encode(self) -> bytes:
        # The user's source must run again as it was, whatever in it looks like a URI.
        fields = self.model_dump(mode="json").items()
        content = {key: value if key == "code" else redact(value) for key, value in fields}
        return json.dumps(content).encode() + b"\n"

    def write(self, folder: Path) -> None:
        replace_file(folder / self.FILE, self.encode())
