"""A run's copy of the user's modules, so that every worker and every resume runs the same code."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from orchestrator.errors import BadInput
from orchestrator.schema import Config
from orchestrator.trees import TARGET, Tree

MAX_SOURCE_BYTES = 8 << 20
_NEVER_COPIED = {*sys.stdlib_module_names, "__main__", "orchestrator", "torch", "numpy"}
# A search space is not yet a choice, and a script reads its parameters by itself.
_NO_CALLS = ("sweep", "params")


class Sources(Config):
    """A top-level module or package."""

    # Where it was found. `__file__` and tracebacks still point there.
    folder: str
    # The text of each file, by its path in the folder.
    files: dict[str, str]


class Code(Config):
    format_version: Literal[1] = 1
    # Relative paths in the code and its arguments start here.
    directory: str
    targets: list[str]
    modules: dict[str, Sources] = {}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.to_tree(), sort_keys=True).encode()).hexdigest()

    @cached_property
    def needs(self) -> set[str]:
        """The top-level modules that its targets lie in, and those that its files import."""
        texts = (text for sources in self.modules.values() for text in sources.files.values())
        imported = {name for text in texts for name in _imports(text)}
        return imported | {target.partition(".")[0] for target in self.targets}

    def edited_files(self) -> list[Path]:
        """The originals that are still there, and no longer equal their copies."""
        return [
            path
            for sources in self.modules.values()
            for name, text in sources.files.items()
            if (path := Path(sources.folder, name)).is_file() and _read(path) != text
        ]


def calls_in(config: Tree) -> Iterator[Tree]:
    """Every mapping that has a `_target_`."""
    waiting: list[Any] = [section for key, section in config.items() if key not in _NO_CALLS]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            if TARGET in value:
                yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def targets_in(config: Tree) -> set[str]:
    return {str(call[TARGET]) for call in calls_in(config)}


def users_targets(config: Tree) -> list[str]:
    """Those that name neither PyTorch's code nor this package's."""
    return sorted(t for t in targets_in(config) if not t.startswith(("torch.", "orchestrator.")))


def gather(
    targets: Collection[str], folders: Sequence[Path], directory: str, saved: Sequence[Code] = ()
) -> Code:
    """The modules that the targets lie in, and those that they import in turn.

    Each is sought in `folders`, then in the `saved` copies, then in the working directory.
    What is in none of them counts as installed.
    """
    kept = {name: sources for code in saved for name, sources in code.modules.items()}
    # A stored run names these, and must not get them from a folder that may be a download.
    inherited = {name for code in saved for name in code.needs}
    modules: dict[str, Sources] = {}
    waiting, seen = [target.partition(".")[0] for target in targets], set(_NEVER_COPIED)
    while waiting:
        if (name := waiting.pop()) in seen or not name.isidentifier():
            continue
        seen.add(name)
        here = [] if name in inherited else [Path.cwd()]
        if found := _find(name, folders) or kept.get(name) or _find(name, here):
            modules[name] = found
            waiting += (module for text in found.files.values() for module in _imports(text))
    return Code(directory=directory, targets=sorted(targets), modules=modules)


def imported_by(source: str, folders: Sequence[Path], known: Collection[str]) -> dict[str, Sources]:
    """The modules in `folders` that a script imports, as far as they can be copied."""
    modules: dict[str, Sources] = {}
    for name in set(_imports(source)) - _NEVER_COPIED - {*known}:
        with suppress(BadInput):  # The script then imports it from where it lies.
            if name.isidentifier() and (found := _find(name, folders)):
                modules[name] = found
    return modules


def _find(name: str, folders: Sequence[Path]) -> Sources | None:
    for folder in map(Path.resolve, folders):
        package, module = folder / name, folder / f"{name}.py"
        if module.is_file() and not (package / "__init__.py").is_file():
            return _copy(folder, iter([module]))
        # As in Python, a folder without __init__.py gives way to an installed package.
        if (package / "__init__.py").is_file() or (package.is_dir() and not _is_installed(name)):
            sources = _copy(folder, _python_files(package))
            if sources.files:
                return sources
    return None


def _is_installed(name: str) -> bool:
    spec = importlib.machinery.PathFinder.find_spec(name)
    return spec is not None and spec.origin is not None


def _python_files(package: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(package):
        folders[:] = sorted(name for name in folders if name.isidentifier())
        paths = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        yield from (path for path in paths if path.stem.isidentifier() and path.is_file())


def _copy(folder: Path, paths: Iterator[Path]) -> Sources:
    files, size = {}, 0
    for path in paths:
        if (size := size + path.stat().st_size) > MAX_SOURCE_BYTES:
            raise BadInput(
                f"{path}: a run keeps a copy of at most {MAX_SOURCE_BYTES >> 20} MiB of each of "
                "your packages. Install this one on every node, and move it out of the folder."
            )
        files[path.relative_to(folder).as_posix()] = _read(path)
    return Sources(folder=str(folder), files=files)


def _read(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (SyntaxError, UnicodeError, OSError) as error:
        raise BadInput(f"{path} cannot be read as Python ({error}). Save it as UTF-8.") from None


def _imports(source: str) -> Iterator[str]:
    """The top-level names that a file imports, also inside functions and by `import_module`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Importing it will show the user where.
    for node in ast.walk(tree):
        names: list[object] = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [node.module]
        elif isinstance(node, ast.Call) and node.args and _is_import_call(node.func):
            names = [n.value for n in ast.walk(node.args[0]) if isinstance(n, ast.Constant)]
        yield from (str(name).partition(".")[0] for name in names)


def _is_import_call(callee: ast.expr) -> bool:
    return getattr(callee, "attr", getattr(callee, "id", "")) in ("import_module", "__import__")
