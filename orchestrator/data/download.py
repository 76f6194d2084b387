"""Fetches a file from the first mirror that has it whole."""

import hashlib
import http.client
import multiprocessing.pool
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

    def fetch(self, folder: Path) -> None:
        """The file appears under its name only once its checksum is right."""
        folder.mkdir(parents=True, exist_ok=True)
        target, partial = folder / self.name, folder / f".{self.name}.partial"
        with FileLock(folder / f".{self.name}.lock"):
            if target.exists():
                return
            failures = []
            for url in (f"{mirror.rstrip('/')}/{self.name}" for mirror in self.mirrors):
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
        from rich.progress import wrap_file

        with _open(url) as response, path.open("w+b") as file:
            size, console = int(response.headers["Content-Length"] or 0), Console(stderr=True)
            with wrap_file(response, size, description=self.name, console=console) as shown:
                while file.tell() <= MAX_UNPACKED_BYTES and file.write(shown.read(1 << 18)):
                    pass
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != self.sha256:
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
