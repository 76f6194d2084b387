"""Imports from a run's copy of the user's modules. `resolve` is the only way to a `_target_`."""

import importlib
import importlib.abc
import importlib.util
import linecache
import os
import sys
from contextlib import AbstractContextManager, chdir, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from orchestrator.errors import BadInput, nearest
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.tracebacks import user_errors


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.ExecutionLoader):
    """While it is installed, the copy's modules hide any others of the same names."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self._paths: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        for sources in code.modules.values():
            for file, text in sources.files.items():
                parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
                for depth in range(1, len(parts)):
                    implied = os.path.join(sources.folder, *parts[:depth], "__init__.py")
                    self._paths.setdefault(".".join(parts[:depth]), implied)
                self._paths[".".join(parts)] = path = os.path.join(sources.folder, file)
                self._texts[path] = text
        self._set_aside: dict[str, ModuleType] = {}
        self._added_folders: set[str] = set()

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in self._paths:
            return None
        return importlib.util.spec_from_file_location(fullname, self._paths[fullname], loader=self)

    def get_filename(self, fullname: str) -> str:
        return self._paths[fullname]

    def get_source(self, fullname: str) -> str:
        return self._texts.get(self._paths[fullname], "")

    def is_package(self, fullname: str) -> bool:
        return os.path.basename(self._paths[fullname]) == "__init__.py"

    def install(self) -> None:
        self._swap_modules()
        sys.meta_path.insert(0, self)
        # For processes that the user's code spawns, which start without this importer.
        self._added_folders = {s.folder for s in self.code.modules.values()} - set(sys.path)
        sys.path += self._added_folders
        for path, text in self._texts.items():
            linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)

    def remove(self) -> None:
        self._swap_modules()
        sys.meta_path.remove(self)
        sys.path[:] = [folder for folder in sys.path if folder not in self._added_folders]
        for path in self._texts:
            linecache.cache.pop(path, None)

    def _swap_modules(self) -> None:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self.code.modules]
        leaving = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self._set_aside)
        self._set_aside = leaving


# The last one is kept, so that the same code is not imported a second time.
_importer: _Importer | None = None


def active_code() -> Code | None:
    return _importer.code if _importer and _importer in sys.meta_path else None


def activate(code: Code | None) -> None:
    """Makes `code` the one that targets come from. The caller answers for trusting it."""
    global _importer
    if _importer and active_code():
        _importer.remove()
    if code:
        if _importer is None or _importer.code.digest != code.digest:
            _importer = _Importer(code)
        _importer.install()


def in_code_directory() -> AbstractContextManager[None]:
    """Where the command was typed, if this machine has that folder."""
    code = active_code()
    return chdir(code.directory) if code and os.path.isdir(code.directory) else nullcontext()


def resolve(target: str, key: str) -> Any:
    """What a dotted name stands for. `key` is where the config names it."""
    if active_code() is None:
        raise BadInput(f"{key}: {target} is Python code, and nothing has vouched for it here.")
    first, *rest = target.split(".")
    with user_errors(f"{key}: importing {target}"):
        found = _module(first)
        if found is None:
            raise BadInput(
                f"{key}: there is no module '{first}'. Put {first}.py in the folder that "
                "--config-dir names, or install it."
            )
        for part in rest:
            inner = getattr(found, part, None)
            if inner is None and hasattr(found, "__path__"):
                inner = _module(f"{found.__name__}.{part}")
            if inner is None:
                guess = nearest(part, dir(found))
                raise BadInput(
                    f"{key}: {getattr(found, '__file__', None) or target.rpartition('.')[0]} has "
                    f"no '{part}'." + (f" Did you mean {guess}?" if guess else "")
                )
            found = inner
    if not callable(found):
        raise BadInput(f"{key}: {target} is no class or function. Write module.Name.")
    return found


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None
