"""As much of `pathlib.Path` as run folders need, for S3.

It is no `os.PathLike`, so that code which expects a local file fails instead of writing to "s3:".
"""

import errno
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from orchestrator.errors import BadInput, StorageError
from orchestrator.store import s3

_ADDRESS = re.compile(r"s3://([A-Za-z0-9][\w.-]*)(/.*)?", re.DOTALL)
_READER_THREADS = 16
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
Guard: TypeAlias = Callable[[], None] | None
# A large file is a function that gives its pieces, from the start each time it is called.
Content: TypeAlias = bytes | Callable[[], Iterable[bytes | memoryview]]


class ObjectStat(NamedTuple):
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True, order=True)
class S3Path:
    # The bucket, and the object's name in it.
    key: str
    _listed: ObjectStat | None = field(default=None, compare=False, repr=False)

    @classmethod
    def parse(cls, address: str) -> Self:
        found = _ADDRESS.fullmatch(address)
        if not found or "?" in address:
            raise BadInput(
                f"{address} is neither a folder nor of the form s3://BUCKET/FOLDER. Credentials "
                "and the server's address go in AWS_* environment variables."
            )
        parts = [found[1], *filter(None, (found[2] or "").split("/"))]
        if {".", ".."} & set(parts):
            raise BadInput(f"{address}: S3 has no '.' or '..'. Write the address out.")
        return cls("/".join(parts))

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "S3Path":
        return S3Path(self.key.rpartition("/")[0] or self.key)

    @property
    def parents(self) -> list["S3Path"]:
        return [self.parent, *self.parent.parents] if "/" in self.key else []

    def as_uri(self) -> str:
        return str(self)

    def resolve(self) -> Self:
        return self

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder exists as soon as it has a file."""

    def is_file(self) -> bool:
        if "/" in self.key:
            with suppress(FileNotFoundError):
                # One request, where get_file_info would go on to look for a folder.
                s3.call(self.key, lambda files: files.open_input_file(self.key).close())
                return True
        return False

    def is_dir(self) -> bool:
        return bool(self.files_below())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> ObjectStat:
        """For a path that came from a listing, as of that listing."""
        if self._listed:
            return self._listed
        info = s3.call(self.key, lambda files: files.get_file_info(self.key))
        if not info.is_file:
            raise self._missing()
        return ObjectStat(info.size, info.mtime_ns)

    def read_bytes(self) -> bytes:
        def read(files: Any) -> bytes:
            with files.open_input_file(self.key) as file:
                return bytes(file.read())

        try:
            return s3.call(self.key, read)
        except FileNotFoundError:
            raise self._missing() from None

    def write_bytes(self, content: Content, before_each_try: Guard = None) -> None:
        """A reader sees the old content or the new."""

        def write(files: Any) -> None:
            with files.open_output_stream(self.key, compression=None) as file:
                for piece in content() if callable(content) else [content]:
                    file.write(piece)

        self._change(write, before_each_try)

    def unlink(self, missing_ok: bool = False, before_each_try: Guard = None) -> None:
        try:
            self._change(lambda files: files.delete_file(self.key), before_each_try)
        except FileNotFoundError:
            if not missing_ok:
                raise self._missing() from None

    def remove_tree(self, before_each_try: Guard = None) -> None:
        with suppress(FileNotFoundError):
            self._change(lambda files: files.delete_dir(self.key), before_each_try)

    def _change(self, action: Callable[[Any], None], before_each_try: Guard) -> None:
        def attempt(files: Any) -> None:
            if before_each_try:
                before_each_try()
            action(files)

        s3.call(self.key, attempt)

    def require_bucket(self) -> None:
        """Listing a bucket that does not exist finds nothing, as in an empty one."""
        bucket = self.key.partition("/")[0]
        with suppress(StorageError):  # A policy may allow only a part of the bucket.
            if s3.call(bucket, lambda files: files.get_file_info(bucket)).type.name == "NotFound":
                raise BadInput(f"{self}: there is no bucket '{bucket}'.")

    def files_below(self) -> list["S3Path"]:
        return [path for path in self._list(recursive=True) if path._listed]

    def glob(self, pattern: str) -> Iterator["S3Path"]:
        first, _, rest = pattern.partition("/")
        found = [path for path in self._list() if fnmatchcase(path.name, first)]
        if not rest:
            yield from found
        elif re.search(r"[*?[/]", rest):
            for folder in found:
                yield from folder.glob(rest)
        else:
            wanted = [folder / rest for folder in found if not folder._listed]
            present = read_many(S3Path.is_file, wanted, self)
            yield from (path for path, is_there in zip(wanted, present, strict=True) if is_there)

    def _list(self, recursive: bool = False) -> list["S3Path"]:
        from pyarrow.fs import FileSelector

        selector = FileSelector(self.key, allow_not_found=True, recursive=recursive)
        return [
            S3Path(info.path, ObjectStat(info.size, info.mtime_ns) if info.is_file else None)
            for info in s3.call(self.key, lambda files: files.get_file_info(selector))
        ]

    def _missing(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "No such object", str(self))


def read_many(
    read: Callable[[ItemT], ResultT], items: Sequence[ItemT], folder: object
) -> list[ResultT]:
    """Overlaps the round trips if `folder`, where `read` reads, is in S3."""
    if not isinstance(folder, S3Path):
        return [read(item) for item in items]
    pool = ThreadPoolExecutor(_READER_THREADS)
    try:
        futures = [pool.submit(copy_context().run, read, item) for item in items]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
