"""The installed packages that this process has imported, with their versions."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata

from orchestrator.locations import cache_dir
from orchestrator.store.files import replace_file
from orchestrator.store.runs import Outcome

_FORMAT_VERSION = 1


def with_packages(outcome: Outcome) -> Outcome:
    return outcome.model_copy(update={"packages": imported_packages()})


def imported_packages() -> dict[str, str]:
    by_module = _installed()
    modules = (name for name in list(sys.modules) if name in by_module)
    return dict(sorted(pair for name in modules for pair in by_module[name].items()))


@cache
def _installed() -> dict[str, dict[str, str]]:
    """By module, and kept on disk, since each trial with a process of its own asks anew.

    Among 189 packages that takes 1 ms, and `metadata.packages_distributions` 0.11 s.
    """
    records = [
        f"{folder}/{name}"
        for folder in sys.path
        if os.access(folder, os.R_OK) and os.path.isdir(folder)
        for name in sorted(os.listdir(folder))
        if name.endswith((".dist-info", ".egg-info"))
    ]
    key = hashlib.sha256(os.fsencode("\0".join(dict.fromkeys(records)))).hexdigest()[:16]
    file = cache_dir() / f"packages-{_FORMAT_VERSION}-{key}.json"
    with suppress(OSError, ValueError):  # It is made again.
        return dict(json.loads(file.read_bytes()))
    found: dict[str, dict[str, str]] = {}
    for package in metadata.distributions():
        about = package.metadata
        for module in _modules_of(package) if about and "Name" in about else ():
            # The first on the path is the one that is imported.
            found.setdefault(module, {}).setdefault(about["Name"], about["Version"])
    with suppress(OSError):  # A cache that is full or read-only costs only time.
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, json.dumps(found).encode())
    return found


def _modules_of(package: metadata.Distribution) -> set[str]:
    files = {line.partition(",")[0] for line in (package.read_text("RECORD") or "").splitlines()}
    modules = set()
    for parts in (file.split("/") for file in files if file.endswith((".py", ".so"))):
        # A namespace such as `google` is shared, so there the next part of the name decides.
        is_namespace = len(parts) > 1 and f"{parts[0]}/__init__.py" not in files
        modules.add(".".join(part.partition(".")[0] for part in parts[: 1 + is_namespace]))
    # An editable install lists no modules among its files.
    named = (package.read_text("top_level.txt") or "").split()
    usual = package.name.lower().replace("-", "_")
    return modules | {m for m in (*named, usual) if not any(x.startswith(f"{m}.") for x in modules)}
