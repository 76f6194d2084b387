"""Every operation that differs between a disk and S3. A write survives a crash: a reader sees the
old content or the new, never a part.

A local folder appears and goes by a rename. S3 has none, so there a folder counts only while it
has its JSON record, which is written last and removed first.
"""

import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from orchestrator.errors import BadInput, OrchestratorError, StorageError
from orchestrator.locations import cache_dir
from orchestrator.store.outages import impatient
from orchestrator.store.paths import AnyPath
from orchestrator.store.s3_path import Content, S3Path

_STAGING_PREFIX = ".partial-"
_BEING_REMOVED = ".being-removed"
# What is left of a withdrawn folder has a name that begins so, or in S3 this file.
_WITHDRAWN = ".removed"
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


def _only_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def close_to_others(path: AnyPath) -> None:
    """In S3, the bucket's policy decides who reads."""
    if isinstance(path, Path) and (mode := path.stat().st_mode) & 0o077:
        with suppress(PermissionError):  # It is someone else's, or its file system has no modes.
            path.chmod(mode & ~0o077)


def write_synced(path: AnyPath, content: Content, mode: str = "wb", private: bool = False) -> None:
    if isinstance(path, S3Path):
        if mode == "ab" and isinstance(content, bytes):
            content = (read_if_present(path) or b"") + content
        return path.write_bytes(content, lambda: before_changing(path))
    before_changing(path)
    with open(path, mode, opener=_only_for_owner if private else None) as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        return os.fsync(file.fileno())


def write_unfenced(path: AnyPath, content: bytes, create: bool) -> None:
    """For a lease's own file. Without `create`, one that a contender has removed stays away."""

    def require_file() -> None:
        with impatient():
            if not path.is_file():
                raise FileNotFoundError(str(path))

    if isinstance(path, S3Path):
        return path.write_bytes(content, None if create else require_file)
    with open(os.open(path, os.O_WRONLY | (os.O_CREAT if create else 0), 0o666), "wb") as file:
        file.write(content)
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


def read_end(path: AnyPath, size: int) -> bytes:
    if isinstance(path, S3Path):
        return path.read_bytes()[-size:]
    with path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - size, 0))
        return file.read()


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


def replace_file(path: AnyPath, content: bytes, private: bool = False) -> None:
    if isinstance(path, S3Path):
        write_synced(path, content)
        return
    aside = _aside(path)
    try:
        write_synced(aside, content, private=private)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def spare_of(path: AnyPath) -> Path | None:
    """Where a second copy goes. S3 never cuts an object short, and needs none."""
    return path.with_name(f".{path.name}.spare") if isinstance(path, Path) else None


def open_log(path: AnyPath) -> tuple[IO[bytes], Callable[[], None]]:
    """A local file to append to, and a function that stores it at `path`."""
    if isinstance(path, Path):  # A program may print anything.
        return open(path, "a+b", buffering=0, opener=_only_for_owner), lambda: None
    file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
    file.write(read_if_present(path) or b"")

    def store() -> None:
        replace_file(path, os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0))

    return file, store


def require_writable(folder: AnyPath) -> None:
    """It need not exist. Nothing is left behind."""
    if isinstance(folder, Path):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise BadInput(f"{existing} is not a folder that can be written to.")
        return
    probe = folder / f".probe-{secrets.token_hex(6)}"
    try:
        with impatient():
            probe.write_bytes(b"?")
            probe.unlink()
    except StorageError as error:
        reason = str(error).removeprefix(f"{probe}: ")
        raise BadInput(f"{folder} cannot be written: {reason}") from None


def remove_file(path: AnyPath) -> None:
    if isinstance(path, S3Path):
        return path.unlink(fence=lambda: before_changing(path))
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
    else:
        with staged_on_disk(path) as aside:
            yield aside


@contextmanager
def staged_on_disk(path: Path) -> Iterator[Path]:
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


def move_away(folder: AnyPath, record: str, to: AnyPath) -> None:
    """It stops counting, and keeps its content. In S3 it stays where it is, without `record`."""
    if isinstance(folder, Path) and isinstance(to, Path):
        to.parent.mkdir(exist_ok=True)
        folder.rename(to)
    else:
        remove_file(folder / record)


def withdraw(folder: AnyPath, record: str) -> AnyPath:
    """The first step in removing a run or a sweep. Returns what is left for `clear`."""
    if isinstance(folder, Path):
        return folder.rename(folder.with_name(f"{_WITHDRAWN}-{folder.name}"))
    write_synced(folder / _WITHDRAWN, b"")
    remove_file(folder / record)
    return folder


def withdrawn_in(parent: AnyPath, record: str) -> list[AnyPath]:
    if isinstance(parent, Path):
        return list(parent.glob(f"{_WITHDRAWN}-*"))
    marked = (mark.parent for mark in parent.glob(f"*/{_WITHDRAWN}"))
    return [folder for folder in marked if not (folder / record).is_file()]


def clear(withdrawn: AnyPath) -> None:
    if isinstance(withdrawn, Path):
        shutil.rmtree(withdrawn, ignore_errors=True)  # NFS keeps a file that someone has open.
    else:
        withdrawn.remove_tree()


def size_of(folders: Iterable[AnyPath]) -> int:
    """The bytes that removing them frees. A file that is also linked from elsewhere frees none."""
    total, links = 0, dict[int, int]()
    for folder in folders:
        if isinstance(folder, S3Path):
            total += sum(file.stat().st_size for file in folder.files_below())
            continue
        for found in (file.lstat() for file in folder.rglob("*") if file.is_file()):
            links[found.st_ino] = links.get(found.st_ino, 0) + 1
            total += found.st_size * (links[found.st_ino] == found.st_nlink)
    return total


def folders_with(parent: AnyPath, record: str, counts: Callable[[Path], bool]) -> list[AnyPath]:
    """On a disk a folder appears whole, so one that has lost its record may still count."""
    if isinstance(parent, Path):
        # Another user's run is closed if it holds a secret.
        return [f for f in parent.glob("[!.]*") if os.access(f, os.X_OK) and counts(f)]
    return [file.parent for file in parent.glob(f"[!.]*/{record}")]


def has_folders(parent: AnyPath) -> bool:
    """Whether any was written there, and `parent` has not been removed since."""
    return parent.is_dir() if isinstance(parent, Path) else bool(whole_folders(parent))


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
    # Always the same path, since frameworks store that of their best checkpoint.
    local = (cache_dir() / "working" / hashlib.sha256(str(folder).encode()).hexdigest()).resolve()
    with ExitStack() as afterwards:
        shutil.rmtree(local, ignore_errors=True)
        local.mkdir(mode=0o700, parents=True)
        afterwards.callback(shutil.rmtree, local, ignore_errors=True)
        for file in folder.files_below():
            # An object's name may begin with '/'.
            copy = (local / str(file).removeprefix(f"{folder}/")).resolve()
            if copy.is_relative_to(local):
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(file.read_bytes())
        stored = _versions(local)

        def store() -> None:
            """The code may be running. Old files go only once all the new ones are stored."""
            present, is_whole = _versions(local), True
            for name, version in present.items():
                if stored.get(name) != version:
                    try:
                        write_synced(folder / name, _pieces(local / name, version))
                        stored[name] = version
                    except _Changed:
                        is_whole = False
            for name in stored.keys() - present.keys() if is_whole else ():
                remove_file(folder / name)
                del stored[name]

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


def stamp_of(folder: AnyPath, names_in: Callable[[Path], list[str]]) -> bytes | None:
    """Changes with any of the named files. None if there are none, or a look at each is dear."""
    if isinstance(folder, S3Path) or not (names := names_in(folder)):
        return None
    states: list[object] = [names]
    for name in names:
        try:
            found = os.stat(f"{folder}/{name}")
            states.append((found.st_ctime_ns, found.st_size))
        except (FileNotFoundError, NotADirectoryError):
            states.append(None)
    return hashlib.sha256(repr(states).encode()).hexdigest().encode()


class _Changed(Exception):
    """A file was written to or removed while it was being stored."""


def _pieces(path: Path, version: tuple[int, int]) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")
            if _version(os.fstat(file.fileno())) != version:
                raise _Changed
    except FileNotFoundError:
        raise _Changed from None


def _version(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_mtime_ns, stat.st_size


def _versions(folder: Path) -> dict[str, tuple[int, int]]:
    versions = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if path.is_file():
                    versions[str(path.relative_to(folder))] = _version(path.stat())
    return versions


def _is_record(file: AnyPath) -> bool:
    return file.name.endswith(".json")


def _aside(path: Path) -> Path:
    return path.with_name(_STAGING_PREFIX + secrets.token_hex(6))
