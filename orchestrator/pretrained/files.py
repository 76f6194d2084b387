"""A pretrained model's small files, which travel in every checkpoint: its config and tokenizer."""

import base64
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypeAlias

from pydantic import Field

from orchestrator.errors import BadInput
from orchestrator.pretrained.download import SMALL_FILES, VOCABULARIES

_MOST_BYTES = 1 << 28

# By name, compressed and in base64. A name cannot lead out of the folder that it is unpacked in.
Files: TypeAlias = dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], str]


def pack(folder: Path) -> Files:
    patterns = SMALL_FILES + VOCABULARIES * (not (folder / "tokenizer.json").exists())
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {
        path.name: base64.b64encode(zlib.compress(path.read_bytes())).decode()
        for path in paths
        if not path.name.startswith(".")
    }


def content(files: Files, name: str) -> bytes:
    try:
        return zlib.decompressobj().decompress(base64.b64decode(files[name]), _MOST_BYTES)
    except (KeyError, ValueError, zlib.error):
        raise BadInput(
            f"The checkpoint's copy of {name} is damaged. Restore manifest.json from a copy."
        ) from None


@contextmanager
def unpacked(files: Files) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name in files:
            Path(folder, name).write_bytes(content(files, name))
        yield Path(folder)
