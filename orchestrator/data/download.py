"""Fetches a file from the first mirror that has it whole."""

import hashlib
import http.client
import queue
import threading
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from orchestrator.data.limits import MAX_UNPACKED_BYTES
from orchestrator.redact import redact_text

_CONNECT_SECONDS = 4
_STALL_SECONDS = 30


class DownloadFailed(Exception):
    """The message has a line for each mirror."""


@dataclass(frozen=True)
class RemoteFile:
    name: str
    sha256: str
    mirrors: tuple[str, ...]

    @property
    def urls(self) -> list[str]:
        return [f"{mirror.rstrip('/')}/{self.name}" for mirror in self.mirrors]

    def fetch(self, folder: Path) -> None:
        """The file appears under its name only once its checksum is right."""
        folder.mkdir(parents=True, exist_ok=True)
        target, partial = folder / self.name, folder / f".{self.name}.partial"
        with FileLock(folder / f".{self.name}.lock"):
            if target.exists():
                return
            failures = []
            for url in self.urls:
                try:
                    self._save(url, partial)
                    partial.replace(target)
                    return
                except (OSError, ValueError, http.client.HTTPException) as error:
                    failures.append(redact_text(f"  {url}: {getattr(error, 'reason', error)}"))
                finally:
                    partial.unlink(missing_ok=True)
            raise DownloadFailed("\n".join(failures) or "  data.mirrors is empty")

    def _save(self, url: str, path: Path) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

        digest = hashlib.sha256()
        columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn())
        with (
            _open(url) as response,
            path.open("wb") as file,
            Progress(*columns, console=Console(stderr=True)) as progress,
        ):
            bar = progress.add_task(self.name, total=getattr(response, "length", None))
            while file.tell() <= MAX_UNPACKED_BYTES and (chunk := response.read(1 << 18)):
                file.write(chunk)
                digest.update(chunk)
                progress.advance(bar, len(chunk))
        if digest.hexdigest() != self.sha256:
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
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def connect() -> None:
        try:
            answers.put(opener.open(url, timeout=_STALL_SECONDS))
        except Exception as error:
            answers.put(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        answer = answers.get(timeout=_CONNECT_SECONDS)
    except queue.Empty:
        raise TimeoutError(f"no answer in {_CONNECT_SECONDS} s") from None
    if isinstance(answer, Exception):
        raise answer
    return answer
