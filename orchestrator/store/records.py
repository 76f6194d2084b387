"""The base of every stored JSON file: versioned, and free of credentials."""

import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from orchestrator.errors import BadInput
from orchestrator.redact import redact
from orchestrator.store.files import read_if_present, replace_file
from orchestrator.store.paths import AnyPath

FORMAT_VERSION = 1


class Part(BaseModel):
    """A section of a record."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())


class Record(Part):
    FILE: ClassVar[str]
    DAMAGED: ClassVar[type[BadInput]] = BadInput

    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: AnyPath) -> Self:
        if (record := cls.read_if_present(folder)) is None:
            raise cls.DAMAGED(f"{folder / cls.FILE} is missing.")
        return record

    @classmethod
    def read_if_present(cls, folder: AnyPath) -> Self | None:
        path = folder / cls.FILE
        try:
            return cls._read(path)
        except BadInput:
            # S3 is asked for the size and then the content, and a writer may have come between.
            return cls._read(path)

    @classmethod
    def _read(cls, path: AnyPath) -> Self | None:
        if (text := read_if_present(path)) is None:
            return None
        try:
            content = json.loads(text)
            if content["format_version"] > FORMAT_VERSION:
                raise BadInput(
                    f"{path} has format version {content['format_version']}, which is newer than "
                    f"this release reads (up to {FORMAT_VERSION}). Upgrade orchestrator."
                )
            _mark_first_data_rules(content)
            return cls.model_validate(content)
        except (ValueError, ValidationError, KeyError, TypeError, RecursionError) as error:
            reason = str(error).splitlines()[0]
            raise cls.DAMAGED(f"{path} is damaged ({reason}). Restore it from a copy.") from None

    def encode(self) -> bytes:
        # The user's source must run again as it was, whatever in it looks like a URI.
        fields = self.model_dump(mode="json").items()
        content = {key: value if key == "code" else redact(value) for key, value in fields}
        return json.dumps(content).encode() + b"\n"

    def write(self, folder: AnyPath) -> None:
        replace_file(folder / self.FILE, self.encode())


def _mark_first_data_rules(content: dict[str, Any]) -> None:
    """Release 0.1.0 stored no `data.version`. Its runs go on reading their files as they did."""

    def unmarked(tree: Any) -> bool:
        data = tree.get("data") if isinstance(tree, dict) else None
        versioned = isinstance(data, dict) and data.get("name") in ("table", "image_folder")
        return versioned and "version" not in tree["data"]

    if unmarked(content.get("config")):
        variants = [v["tree"] for v in content.get("template", {}).get("variants", [])]
        for tree in filter(unmarked, [content["config"], *variants]):
            tree["data"]["version"] = 1
