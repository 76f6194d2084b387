"""Datasets with official files, which the user points to or which are downloaded."""

import logging
import shutil
import sys
import urllib.parse
import urllib.request
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from filelock import FileLock

from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import DataInfo
from orchestrator.data.in_memory import InMemoryData
from orchestrator.errors import BadInput
from orchestrator.locations import cache_dir
from orchestrator.redact import redact_text

_CONNECT_SECONDS = 15
_STALL_SECONDS = 30


class PublishedData(InMemoryData):
    # The SHA-256 of each official file.
    FILES: ClassVar[dict[str, str]]
    MIRRORS: ClassVar[tuple[str, ...]]

    # Base URLs to try in place of the built-in ones.
    mirrors: list[str] | None = None

    @abstractmethod
    def locate(self, place: Path) -> list[Path] | None:
        """The dataset's files at `place`, or None if there is no trace of them."""

    @abstractmethod
    def read(self, files: list[Path]) -> Decoded:
        """Checks the files' structure. They need not be the official bytes."""

    def decode(self, fitted: DataInfo | None) -> Decoded:
        place = Path(self.path) if self.path else self._downloaded()
        if not place.exists():
            raise BadInput(f"data.path: {place} does not exist. {self._advice(None)}")
        files = self.locate(place)
        if files is None:
            raise BadInput(f"data.path: {place} holds no {self.name} files. {self._advice(place)}")
        return decode_once((self.name, place), files, lambda: self.read(files))

    def _downloaded(self) -> Path:
        folder = cache_dir() / "downloads" / self.name
        with suppress(BadInput):  # Some files are there, and the others are fetched below.
            if folder.is_dir() and self.locate(folder):
                return folder
        if not self.download:
            raise BadInput(
                f"{self.name} is not on this machine, and data.download is false.\n"
                + self._advice(folder)
            )
        try:
            for name, sha256 in self.FILES.items():
                fetch(folder / name, sha256, self.MIRRORS if self.mirrors is None else self.mirrors)
        except OSError as error:
            raise BadInput(
                f"{self.name} is not on this machine, and could not be downloaded:\n{error}\n"
                + self._advice(folder)
            ) from None
        return folder

    def _advice(self, folder: Path | None) -> str:
        where = folder if folder and not folder.is_file() else "a folder"
        return (
            f"Put {', '.join(self.FILES)} (from {self.MIRRORS[0]}) in "
            f"{where}, or point data.path=DIR at a copy.\nTo try the experiment on the embedded "
            "digits instead, use data=digits, as in: +exp=cifar data=digits"
        )


def fetch(target: Path, sha256: str, mirrors: Sequence[str]) -> None:
    """The file appears only once its checksum is right. An `OSError` has a line for each mirror."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)  # It would show a mirror's password.
    download = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(),
        chunk_size=1 << 18,
        timeout=(_CONNECT_SECONDS, _STALL_SECONDS),
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    with FileLock(target.with_name(f".{target.name}.lock")):
        if target.exists():
            return
        for url in (f"{mirror.rstrip('/')}/{target.name}" for mirror in mirrors):
            getter = _copy if url.startswith("file:") else download
            try:
                pooch.retrieve(url, sha256, target.name, target.parent, downloader=getter)
            except (OSError, ValueError) as error:
                failures.append(redact_text(f"  {url}: {_reason(error)}"))
            else:
                # pooch makes it private, and several users may share the cache.
                target.chmod(target.parent.stat().st_mode & 0o666)
                return
        raise OSError("\n".join(failures) or "  data.mirrors is empty")


def _copy(url: str, into: str, _: object) -> None:
    shutil.copyfile(urllib.request.url2pathname(urllib.parse.urlsplit(url).path), into)


def _reason(error: BaseException) -> BaseException:
    """requests wraps the cause in several layers of its own and urllib3's."""
    cause = error.__cause__ or error.__context__
    return _reason(cause) if cause else error
