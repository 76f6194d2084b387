"""CIFAR-10 and CIFAR-100, in the binary or the Python layout, unpacked or as an archive."""

import tarfile
import zlib
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.cache import Decoded
from orchestrator.data.dataset import DATASETS
from orchestrator.data.images.published import PublishedData
from orchestrator.data.images.safe_pickle import load_plain
from orchestrator.data.limits import require_unpackable
from orchestrator.errors import BadInput

_PIXELS = 3 * 32 * 32
_ARCHIVE_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


@DATASETS.register("cifar10")
class Cifar(PublishedData):
    FILES = {
        "cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
    }
    MIRRORS = ("https://www.cs.toronto.edu/~kriz/", "https://cave.cs.toronto.edu/kriz/")
    CLASS_COUNT: ClassVar[int] = 10
    # The last is the test batch.
    BATCHES: ClassVar[list[str]] = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    LABEL_BYTES: ClassVar[int] = 1
    # The entries of the Python layout that hold the labels, and the classes' names.
    KEYS: ClassVar[tuple[str, str]] = ("labels", "label_names")
    # The files with those names, in the binary and in the Python layout.
    NAME_FILES: ClassVar[tuple[str, str]] = ("batches.meta.txt", "batches.meta")

    @property
    def _file_names(self) -> set[str]:
        return {*self.BATCHES, *(f"{name}.bin" for name in self.BATCHES), *self.NAME_FILES}

    def locate(self, place: Path) -> list[Path] | None:
        if place.is_file():
            return self.locate(place.parent) if place.name in self._file_names else [place]
        stem = f"cifar-{self.CLASS_COUNT}"
        layouts = ("batches-bin", "binary", "batches-py", "python")
        for folder in (place, *(place / f"{stem}-{layout}" for layout in layouts)):
            files = sorted(folder / n for n in self._file_names if (folder / n).is_file())
            if files:
                return files
        archives = (p for p in place.glob(f"{stem}-*") if p.name.endswith(_ARCHIVE_ENDINGS))
        return sorted(archives)[:1] or None

    def read(self, files: list[Path]) -> Decoded:
        if files[0].name in self._file_names:
            place, content = files[0].parent, {path.name: path.read_bytes() for path in files}
        else:
            place, content = files[0], self._unpack(files[0])
        layouts = [f"{name}.bin" for name in self.BATCHES], self.BATCHES
        members = max(layouts, key=lambda names: sum(name in content for name in names))
        if missing := [name for name in members if name not in content]:
            raise BadInput(f"{place} lacks {', '.join(missing)} of {self.name}. Get it again.")
        batches = [self._batch(content.pop(name), place / name) for name in members]
        self._require_equal_lengths(members, batches, place)
        train = map(np.concatenate, zip(*batches[:-1], strict=True))
        names = ("train_x", "train_y", "test_x", "test_y")
        arrays = dict(zip(names, (*train, *batches[-1]), strict=True))
        return Decoded(arrays, {"classes": self._class_names(content, place)})

    def _unpack(self, path: Path) -> dict[str, bytes]:
        """Into memory, so that a member's name never becomes a path."""
        content, unpacked = {}, 0
        try:
            with tarfile.open(path) as archive:
                for member in archive:
                    name = PurePosixPath(member.name).name
                    unpacked += tarfile.BLOCKSIZE + member.size
                    require_unpackable(unpacked, path, "This is not CIFAR.")
                    if member.isfile() and name in self._file_names:
                        content[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
                # The compressor's checksum is checked only at the end of the stream.
                archive.fileobj.read(1 << 20)
        except (tarfile.TarError, EOFError, OSError, zlib.error, LZMAError) as error:
            reason = str(error).splitlines()[0]
            raise BadInput(
                f"{path} is cut, corrupt or no archive ({reason}). Get it again."
            ) from None
        return content

    def _batch(self, content: bytes, source: Path) -> tuple[NDArray[Any], NDArray[Any]]:
        if source.suffix == ".bin":
            if not content or len(content) % (size := self.LABEL_BYTES + _PIXELS):
                raise BadInput(
                    f"{source} is cut: its {len(content):,} bytes are not a whole number of "
                    f"{self.LABEL_BYTES + _PIXELS:,}-byte records. Get it again."
                )
            records = np.frombuffer(content, np.uint8).reshape(-1, size)
            pixels, labels = records[:, -_PIXELS:], records[:, -_PIXELS - 1]
        else:
            pixels, labels = _entries(content, source, "data", self.KEYS[0])
        try:
            pixels, labels = np.asarray(pixels), np.asarray(labels, np.int64)
        except (ValueError, TypeError, OverflowError):
            raise BadInput(f"{source} is corrupt: its labels are not numbers.") from None
        if pixels.dtype != np.uint8 or not labels.size or pixels.shape != (labels.size, _PIXELS):
            raise BadInput(
                f"{source} holds {pixels.dtype} data shaped {pixels.shape} and {labels.size} "
                f"labels, but {self.name} has a row of {_PIXELS} bytes per label."
            )
        count = self.CLASS_COUNT
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= count))):
            raise BadInput(
                f"{source} is corrupt: image {wrong[0]} has the label {labels.flat[wrong[0]]}, "
                f"but {self.name} has 0 to {count - 1}. Get it again."
            )
        return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels.reshape(-1)

    def _require_equal_lengths(self, names: list[str], batches: list[Any], place: Path) -> None:
        """Shows a training batch that was cut exactly between two records."""
        lengths = [len(labels) for _, labels in batches[:-1]]
        if min(lengths) != max(lengths):
            raise BadInput(
                f"{place / names[lengths.index(min(lengths))]} is cut: it has {min(lengths):,} "
                f"images where another batch has {max(lengths):,}. Get it again."
            )

    def _class_names(self, content: dict[str, bytes], place: Path) -> list[str]:
        if (file := self.NAME_FILES[0]) in content:
            names = content[file].decode("utf-8-sig", "replace").split()
        elif (file := self.NAME_FILES[1]) in content:
            (listed,) = _entries(content[file], place / file, self.KEYS[1])
            names = [_text(name) for name in listed] if isinstance(listed, list) else []
        elif self.name == "cifar10":
            names = _CIFAR10_CLASSES.split()
        else:
            names = [str(number) for number in range(self.CLASS_COUNT)]
        if len(names) != self.CLASS_COUNT:
            raise BadInput(f"{place / file} names {len(names)} classes, not {self.CLASS_COUNT}.")
        return names


@DATASETS.register("cifar100")
class Cifar100(Cifar):
    FILES = {
        "cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"  # noqa: E501
    }
    CLASS_COUNT = 100
    BATCHES = ["train", "test"]
    LABEL_BYTES = 2
    KEYS = ("fine_labels", "fine_label_names")
    NAME_FILES = ("fine_label_names.txt", "meta")


def _text(value: object) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


def _entries(content: bytes, source: Path, *keys: str) -> Any:
    loaded = load_plain(content, source)
    entries = {_text(k): v for k, v in loaded.items()} if isinstance(loaded, dict) else {}
    if missing := [key for key in keys if key not in entries]:
        raise BadInput(f"{source} is no CIFAR file: it has no '{missing[0]}' entry.")
    return tuple(entries[key] for key in keys)
