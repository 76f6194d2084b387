"""Datasets with official files, which the user points to or which are downloaded."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path

from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import DataInfo
from orchestrator.data.download import DownloadFailed, RemoteFile
from orchestrator.data.in_memory import InMemoryData
from orchestrator.errors import BadInput
from orchestrator.locations import cache_dir


class PublishedData(InMemoryData):
    # Base URLs to try in place of the built-in ones.
    mirrors: list[str] | None = None

    @abstractmethod
    def remote_files(self) -> list[RemoteFile]: ...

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

    def _remote(self) -> list[RemoteFile]:
        if self.mirrors is None:
            return self.remote_files()
        return [replace(file, mirrors=tuple(self.mirrors)) for file in self.remote_files()]

    def _downloaded(self) -> Path:
        folder = cache_dir() / "downloads" / self.name
        try:
            if folder.is_dir() and self.locate(folder):
                return folder
        except BadInput:
            pass  # Some files are there, and the others are fetched below.
        if not self.download:
            raise BadInput(
                f"{self.name} is not on this machine, and data.download is false.\n"
                + self._advice(folder)
            )
        try:
            for file in self._remote():
                file.fetch(folder)
        except (DownloadFailed, OSError) as error:
            raise BadInput(
                f"{self.name} is not on this machine, and could not be downloaded:\n{error}\n"
                + self._advice(folder)
            ) from None
        return folder

    def _advice(self, folder: Path | None) -> str:
        files = self.remote_files()
        where = folder if folder and not folder.is_file() else "a folder"
        return (
            f"Put {', '.join(file.name for file in files)} (from {files[0].mirrors[0]}) in "
            f"{where}, or point data.path=DIR at a copy.\nTo try the experiment on the embedded "
            "digits instead, use data=digits, as in: +exp=cifar data=digits"
        )
