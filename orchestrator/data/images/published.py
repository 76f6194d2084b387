"""Datasets with official files, which the user points to or which are downloaded."""

import hashlib
import http.client
import multiprocessing.pool
import urllib.parse
import urllib.request
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock

from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import DataInfo
from orchestrator.data.in_memory import InMemoryData
from orchestrator.data.limits import MAX_UNPACKED_BYTES
from orchestrator.errors import BadInput
from orchestrator.locations import cache_dir
from orchestrator.redact import redact_text

# Long enough for a name lookup that loses two packets, which costs 5 s each.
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
    target.parent.mkdir(parents=True, exist_ok=True)
    partial, failures = target.with_name(f".{target.name}.partial"), []
    with FileLock(target.with_name(f".{target.name}.lock")):
        if target.exists():
            return
        for url in (f"{mirror.rstrip('/')}/{target.name}" for mirror in mirrors):
            try:
                _save(url, partial, sha256)
                partial.replace(target)
                return
            except (OSError, ValueError, http.client.HTTPException) as error:
                failures.append(redact_text(f"  {url}: {getattr(error, 'reason', error)}"))
            finally:
                partial.unlink(missing_ok=True)
        raise OSError("\n".join(failures) or "  data.mirrors is empty")


def _save(url: str, path: Path, sha256: str) -> None:
    from rich.console import Console
    from rich.progress import wrap_file

    with _open(url) as response, path.open("w+b") as file:
        size, name = int(response.headers["Content-Length"] or 0), url.rpartition("/")[2]
        with wrap_file(response, size, description=name, console=Console(stderr=True)) as shown:
            while file.tell() <= MAX_UNPACKED_BYTES and file.write(shown.read(1 << 18)):
                pass
        file.seek(0)
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            raise ValueError("the download is cut or has the wrong checksum")


def _open(url: str) -> Any:
    """Gives up within seconds. A socket timeout would not cover a name lookup that hangs."""
    parts = urllib.parse.urlsplit(url)
    passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    if parts.username:
        user, password = map(urllib.parse.unquote, (parts.username, parts.password or ""))
        passwords.add_password(None, url, user, password, is_authenticated=True)
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
    with multiprocessing.pool.ThreadPool(1) as pool:  # Its thread does not hold up the exit.
        answer = pool.apply_async(opener.open, (url, None, _STALL_SECONDS))
        answer.wait(_CONNECT_SECONDS)
        if not answer.ready():
            raise TimeoutError(f"no answer in {_CONNECT_SECONDS} s")
        return answer.get()
