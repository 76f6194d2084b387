"""Runs a script with the source files that it had when its run began.

While they are unchanged it runs in the project itself. Otherwise it runs in a mirror, which has the
stored files and links to everything else. What it adds there is moved to the project afterwards.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from orchestrator.trainables.script.scripts import source_of
from orchestrator.usercode.bundle import Code


def stored_files(code: Code, directory: str) -> dict[Path, str]:
    """By their paths in a project that now lies in `directory`."""
    files = {}
    for sources in code.modules.values():
        for name, text in sources.files.items():
            path = Path(sources.folder, name)
            if path.is_relative_to(code.directory):
                path = Path(directory, path.relative_to(code.directory))
            files[Path(os.path.abspath(path))] = text
    return files


def edited(files: dict[Path, str]) -> list[Path]:
    return [path for path, text in files.items() if source_of(path) != text]


class Snapshot:
    def __init__(self, code: Code, directory: str, mirror: Path) -> None:
        """The hook for imports reads `mirror` too, since Python may import long after its start."""
        self._files, self._mirror = stored_files(code, directory), mirror
        self.is_mirrored = self.is_stale()
        for path, text in self._files.items():
            (copy := self._in_mirror(path)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, "utf-8")
            copy.chmod(0o700)
        self._in_mirror(Path(directory)).mkdir(parents=True, exist_ok=True)
        self._folders = [Path(folder) for folder, _, _ in os.walk(mirror)]
        for folder in self._folders if self.is_mirrored else ():
            if os.access(original := self._original(folder), os.R_OK):
                for name in set(os.listdir(original)) - set(os.listdir(folder)):
                    (folder / name).symlink_to(original / name)

    def is_stale(self) -> bool:
        return bool(edited(self._files))

    def edited_among(self, paths: Iterable[Path]) -> list[Path]:
        return edited({p: self._files[p] for p in paths if p in self._files and p.exists()})

    def text_of(self, path: Path) -> str | None:
        return self._files.get(Path(os.path.abspath(path)))

    def folder(self, directory: str) -> str:
        return str(self._in_mirror(Path(directory))) if self.is_mirrored else directory

    def word(self, word: str) -> str:
        """An absolute path would lead out of the mirror."""
        head, equals, path = word.rpartition("=")
        if self.is_mirrored and Path(path) in self._files:
            return f"{head}{equals}{self._in_mirror(Path(path))}"
        return word

    def close(self) -> None:
        for folder in self._folders if self.is_mirrored else ():
            for path in folder.iterdir() if folder.is_dir() else ():
                original = self._original(path)
                if path in self._folders or (path.is_symlink() and path.readlink() == original):
                    continue
                if original in self._files and source_of(path) == self._files[original]:
                    continue
                original.parent.mkdir(parents=True, exist_ok=True)
                if original.is_dir() and path.is_dir():
                    shutil.copytree(path, original, dirs_exist_ok=True)
                else:
                    shutil.move(path, original)

    def _in_mirror(self, path: Path) -> Path:
        return self._mirror / os.path.abspath(path).lstrip(os.sep)

    def _original(self, path: Path) -> Path:
        return os.sep / path.relative_to(self._mirror)
