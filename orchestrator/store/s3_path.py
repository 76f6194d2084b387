"""As much of `pathlib.Path` as run folders need, for S3.

It is no `os.PathLike`, so that code which expects a local file fails instead of writing to "s3:".
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from orchestrator.errors import BadInput
from orchestrator.store.s3 import client_for

_ADDRESS = re.compile(r"s3://([A-Za-z0-9][\w.-]*)(/.*)?", re.DOTALL)
_THREADS = 16
_MOST_BYTES_IN_ONE_REQUEST = 8 << 20
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
Fence: TypeAlias = Callable[[], None] | None
# A large file comes in pieces.
Content: TypeAlias = bytes | Iterable[bytes | memoryview]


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
        with suppress(FileNotFoundError):
            return "/" in self.key and bool(self._head())
        return False

    def is_dir(self) -> bool:
        return bool(self.files_below())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> ObjectStat:
        """For a path that came from a listing, as of that listing."""
        return self._listed or self._head()

    def read_bytes(self) -> bytes:
        with client_for(self.key) as client:
            return bytes(client.get_object(**self._object)["Body"].getvalue())

    def write_bytes(self, content: Content, fence: Fence = None) -> None:
        """A reader sees the old content or the new."""
        pieces, size = iter([content] if isinstance(content, bytes) else content), 0
        first: list[bytes | memoryview] = []
        with client_for(self.key, fence) as client:
            for piece in pieces:
                first.append(piece)
                if (size := size + len(piece)) > _MOST_BYTES_IN_ONE_REQUEST:
                    stream = io.BufferedReader(_Stream(chain(first, pieces)))
                    client.upload_fileobj(stream, **self._object)
                    return
            client.put_object(Body=b"".join(first), **self._object)

    def unlink(self, missing_ok: bool = True, fence: Fence = None) -> None:
        """S3 does not say whether it was there."""
        with suppress(FileNotFoundError), client_for(self.key, fence) as client:
            client.delete_object(**self._object)

    def remove_tree(self, fence: Fence = None) -> None:
        overlapped(lambda path: path.unlink(fence=fence), self._list())

    def files_below(self) -> list["S3Path"]:
        """Some tools mark a folder by an empty object whose name ends in a slash."""
        return [path for path in self._list() if path.name]

    def glob(self, pattern: str) -> Iterator["S3Path"]:
        first, _, rest = pattern.partition("/")
        found = [p for p in self._list(Delimiter="/") if p.name and fnmatchcase(p.name, first)]
        if not rest:
            yield from found
        elif re.search(r"[*?[/]", rest):
            for folder in found:
                yield from folder.glob(rest)
        else:
            wanted = [folder / rest for folder in found if not folder._listed]
            present = overlapped(S3Path.is_file, wanted)
            yield from (path for path, is_there in zip(wanted, present, strict=True) if is_there)

    @property
    def _object(self) -> dict[str, str]:
        bucket, _, name = self.key.partition("/")
        return {"Bucket": bucket, "Key": name}

    def _head(self) -> ObjectStat:
        with client_for(self.key) as client:
            found = client.head_object(**self._object)
        return ObjectStat(found["ContentLength"], _nanoseconds(found["LastModified"]))

    def _list(self, **options: str) -> list["S3Path"]:
        bucket, _, prefix = f"{self.key}/".partition("/")
        found = []
        with client_for(self.key) as client:
            paginator = client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=bucket, Prefix=prefix, **options):
                for item in page.get("CommonPrefixes", ()):
                    found.append(S3Path(f"{bucket}/{item['Prefix'].removesuffix('/')}"))
                for item in page.get("Contents", ()):
                    stat = ObjectStat(item["Size"], _nanoseconds(item["LastModified"]))
                    found.append(S3Path(f"{bucket}/{item['Key']}", stat))
        return found


def _nanoseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1000) * 1_000_000


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes | memoryview]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


def overlapped(ask: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> list[ResultT]:
    """Many round trips at once."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        futures = [pool.submit(copy_context().run, ask, item) for item in items]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
