"""Writes that survive a crash: a reader sees the old content or the new, never a part.

A local folder appears and goes by a rename. S3 has none, so there a folder counts only while it
has its JSON record, which is written last and removed first.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.errors import OrchestratorError
from orchestrator.store.paths import AnyPath
from orchestrator.store.s3 import impatient
from orchestrator.store.s3_path import Content, S3Path

_STAGING_PREFIX = ".partial-"
_BEING_REMOVED = ".being-removed"
_guards: list[tuple[str, Callable[[], None]]] = []


@contextmanager
def guarded(folder: AnyPath, require: Callable[[], None]) -> Iterator[None]:
    """In this block, `require` is called before each change below `folder`: a lease's fence."""
    guard = (f"{folder}/", require)
    _guards.append(guard)
    try:
        yield
    finally:
        _guards.remove(guard)


def before_changing(path: AnyPath) -> None:
    for prefix, require in list(_guards):
        if str(path).startswith(prefix):
            require()


def write_synced(path: AnyPath, content: Content, mode: str = "wb") -> None:
    if isinstance(path, S3Path):
        if mode == "ab" and not callable(content):
            content = (read_if_present(path) or b"") + content
        return path.write_bytes(content, lambda: before_changing(path))
    before_changing(path)
    with path.open(mode) as file:
        file.writelines(content() if callable(content) else [content])
        file.flush()
        return os.fsync(file.fileno())


def read_if_present(path: AnyPath) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.read_bytes()
    if isinstance(path, Path):
        _forget_misses(path.parent)
        with suppress(FileNotFoundError, NotADirectoryError):
            return path.read_bytes()
    return None


def _forget_misses(folder: Path) -> None:
    """NFS remembers for up to a minute that a name was missing, unless its folder is opened."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: AnyPath, content: bytes) -> None:
    if isinstance(path, S3Path):
        write_synced(path, content)
        return
    aside = _aside(path)
    try:
        write_synced(aside, content)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def remove_file(path: AnyPath) -> None:
    if isinstance(path, S3Path):
        return path.unlink(True, lambda: before_changing(path))
    before_changing(path)
    return path.unlink(missing_ok=True)


def share_file(source: AnyPath, path: AnyPath) -> None:
    """Copies a file that never changes. That takes no space where hard links work."""
    if isinstance(source, Path) and isinstance(path, Path):
        # Whatever refuses the link, the copy either works or raises the real error.
        with suppress(OSError):
            return os.link(source, path)
    return write_synced(path, source.read_bytes())


@contextmanager
def staged_folder(path: AnyPath) -> Iterator[AnyPath]:
    """Yields an empty folder that becomes `path` if the block ends well. Write its record last."""
    if isinstance(path, S3Path):
        remove_folder(path)
        yield path
        return
    aside = _aside(path)
    aside.mkdir(parents=True)
    try:
        yield aside
        _sync_folder(aside)
        remove_folder(path)
        aside.rename(path)
    except BaseException:
        shutil.rmtree(aside, ignore_errors=True)
        raise
    _sync_folder(path.parent)


def remove_folder(path: AnyPath) -> None:
    """A crash cannot leave half a folder that still counts."""
    before_changing(path)
    if isinstance(path, S3Path):
        if files := path.files_below():
            records = list(filter(_is_record, files))
            if len(records) > 1:  # The folders in it must stop counting together.
                write_synced(path / _BEING_REMOVED, b"")
            for record in records:
                remove_file(record)
            path.remove_tree(lambda: before_changing(path))
        return
    aside = _aside(path)
    try:
        path.rename(aside)
    except FileNotFoundError:
        return
    # NFS keeps a file that someone has open. `remove_leftovers` gets it later.
    shutil.rmtree(aside, ignore_errors=True)


def whole_folders(parent: AnyPath, prefix: str = "") -> list[AnyPath]:
    """The folders in `parent` whose names begin with `prefix`, and whose writing has ended."""
    if isinstance(parent, Path):
        return list(parent.glob(f"{prefix or '[!.]'}*"))
    if parent / _BEING_REMOVED in (files := parent.files_below()):
        return []
    found = {file.parent for file in files if _is_record(file)}
    return [path for path in found if path.parent == parent and path.name.startswith(prefix)]


def files_below(folder: AnyPath) -> dict[str, AnyPath]:
    """By their names relative to `folder`. Hidden files and folders are left out."""
    files: Iterable[AnyPath] = (
        (path for path in folder.rglob("*") if path.is_file())
        if isinstance(folder, Path)
        else folder.files_below()
    )
    named = {str(file).removeprefix(f"{folder}/"): file for file in files}
    return {name: file for name, file in named.items() if "/." not in f"/{name}"}


def is_whole(folder: AnyPath) -> bool:
    if isinstance(folder, Path):
        _forget_misses(folder.parent)
        return folder.is_dir()
    return any(map(_is_record, folder.glob("*")))


def leftovers_in(folder: AnyPath) -> list[AnyPath]:
    """The local folders whose writing or removal was cut short."""
    found = folder.glob(f"{_STAGING_PREFIX}*") if isinstance(folder, Path) else ()
    return [path for path in found if path.is_dir()]


def remove_leftovers(folder: AnyPath) -> None:
    """Clears what a killed writer left. The caller must be the folder's only writer."""
    before_changing(folder)
    if isinstance(folder, S3Path):
        files = [file for file in folder.files_below() if file.parent.parent == folder]
        for unfinished in {f.parent for f in files} - {f.parent for f in files if _is_record(f)}:
            remove_folder(unfinished)
        return
    for path in folder.glob(f"{_STAGING_PREFIX}*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


@contextmanager
def working_copy(folder: AnyPath) -> Iterator[tuple[Path, Callable[[], None]]]:
    """For users' code: yields a local folder, and a function that stores what has changed in it."""
    if isinstance(folder, Path):
        yield folder, lambda: None
        return
    with tempfile.TemporaryDirectory(prefix="artifacts-", ignore_cleanup_errors=True) as aside:
        local = Path(aside).resolve()
        for name, file in files_below(folder).items():
            # An object's name may begin with '/'.
            if (copy := (local / name).resolve()).is_relative_to(local):
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(file.read_bytes())
        stored = _versions(local)

        def store() -> None:
            present = _versions(local)
            for name in stored.keys() - present.keys():
                remove_file(folder / name)
                del stored[name]
            for name, version in present.items():
                if stored.get(name) != version:
                    replace_file(folder / name, (local / name).read_bytes())
                    stored[name] = version

        try:
            yield local, store
        except Exception as error:
            try:  # The files may tell why it failed.
                with impatient():
                    store()
            except (OSError, OrchestratorError) as second:
                error.add_note(f"Its files could not be stored either: {second}")
            raise
        store()


def _versions(folder: Path) -> dict[str, tuple[int, int]]:
    stats = {name: file.stat() for name, file in files_below(folder).items()}
    return {name: (stat.st_mtime_ns, stat.st_size) for name, stat in stats.items()}


def _is_record(file: AnyPath) -> bool:
    return file.name.endswith(".json")


def _aside(path: Path) -> Path:
    return path.with_name(_STAGING_PREFIX + secrets.token_hex(6))
