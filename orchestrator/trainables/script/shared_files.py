"""Notices a model that the trials of a sweep write to one place, outside their own folders."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from orchestrator.store.files import read_if_present, replace_file
from orchestrator.store.runs import RunFolder

# In the sweep's folder: for each such file, its last writer and the time of that write.
_FILE = "shared-files.json"
_MOST_ENTRIES = 2000
_MODEL = re.compile(
    r"(?i).*\.(pth?|ckpt|safetensors|keras|onnx|msgpack|pth\.tar)"
    r"|.*(model|checkpoint|ckpt|weights).*(?<!\.py)(?<!\.pyc)(?<!\.log)(?<!\.yaml)(?<!\.md)"
)


def overwritten(folder: RunFolder, directory: str, since: float) -> str | None:
    """A model that has changed since this trial began, and since another had ended with it."""
    if not (written := dict(_models(directory, str(folder.output_dir), since))):
        return None
    path, known = folder.owner.path / _FILE, {}
    with suppress(ValueError):
        known = json.loads(read_if_present(path) or b"{}")
    for name, changed in written.items():
        writer, before = known.get(name, (folder.id, changed))
        if writer != folder.id and before != changed:
            return name
    replace_file(path, json.dumps(known | {k: (folder.id, v) for k, v in written.items()}).encode())
    return None


def _models(directory: str, store: str, since: float) -> Iterator[tuple[str, float]]:
    """The nearest entries, and of each folder only some, so that a dataset hides nothing."""
    folders, left = deque([directory]), _MOST_ENTRIES
    while folders and left > 0:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for _, entry in zip(range(_MOST_ENTRIES // 8), entries, strict=False):
                left -= 1
                if entry.name.startswith((".", "__")) or entry.path.startswith(f"{store}/sweeps"):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif _MODEL.fullmatch(entry.name) and (changed := entry.stat().st_mtime) >= since:
                    yield entry.path, changed
