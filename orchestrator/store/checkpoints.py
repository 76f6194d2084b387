"""A checkpoint is a folder of safetensors files and a manifest. Loading one unpickles nothing."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orchestrator.errors import CorruptCheckpoint, DamagedRecord
from orchestrator.masking import masked, masked_code
from orchestrator.store.files import share_file, staged_folder, write_synced
from orchestrator.store.migrations import FORMAT_VERSION, migrate_training_state
from orchestrator.store.paths import AnyPath, local_copy
from orchestrator.store.records import Record, lists_secrets

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS = "model.safetensors"
TRAINING_STATE = "state.safetensors"


class Manifest(Record):
    FILE = "manifest.json"

    config: dict[str, Any]
    # The input shape, class names and preprocessing: see `data.dataset.DataInfo`.
    data: dict[str, Any]
    # What `nop: auto` stood for.
    auto_size: int | None = None
    data_fingerprint: str | None = None
    # All the data behind these weights, earlier runs' too: see `data.overlap.TrainedOn`.
    trained_on: list[dict[str, Any]] = []
    run: str | None = None
    epoch: int = 0
    # This epoch's line of metrics.jsonl, which is appended only after the checkpoint exists.
    metrics: dict[str, Any] = {}
    # Under `checkpoint.every`: the lines since the last checkpoint, which are appended with it.
    unsaved: list[dict[str, Any]] = []
    checksums: dict[str, str] = {}
    # The user's modules, if the config has a `_target_`: see `usercode.bundle.Code`.
    code: dict[str, Any] | None = None

    def for_others(self) -> Self:
        """Without its secrets, for a checkpoint that leaves its run."""
        code = self.code and masked_code(self.code)
        return self.model_copy(update={"config": masked(self.config), "code": code})


@dataclass(frozen=True)
class Checkpoint:
    path: AnyPath
    manifest: Manifest

    @classmethod
    def open(cls, path: AnyPath) -> Self:
        try:
            return cls(path, Manifest.read(path))
        except DamagedRecord as error:
            raise CorruptCheckpoint(str(error)) from None

    @classmethod
    def save(
        cls,
        path: AnyPath,
        manifest: Manifest,
        weights: Mapping[str, "Tensor"],
        training_state: Mapping[str, "Tensor"] | None = None,
    ) -> Self:
        checksums = {}
        with staged_folder(path) as aside:
            for name, tensors in ((WEIGHTS, weights), (TRAINING_STATE, training_state)):
                if tensors is not None:
                    checksums[name] = _write_tensors(aside / name, tensors)
            update = {"checksums": checksums, "format_version": FORMAT_VERSION}
            manifest = manifest.model_copy(update=update)
            stored = json.loads(manifest.encode())
            stored["checksums"][Manifest.FILE] = checksums[Manifest.FILE] = _own_checksum(stored)
            content = json.dumps(stored).encode() + b"\n"
            write_synced(aside / Manifest.FILE, content, private=lists_secrets(content))
        return cls(path, manifest)

    def weights(self) -> dict[str, "Tensor"]:
        return self._tensors(WEIGHTS)

    def training_state(self) -> dict[str, "Tensor"]:
        return migrate_training_state(self.manifest.format_version, self._tensors(TRAINING_STATE))

    def verify(self) -> None:
        """Only this checks the manifest, so that one may be edited to export or reload it."""
        path, expected = self.path / Manifest.FILE, self.manifest.checksums.get(Manifest.FILE)
        if expected and _own_checksum(json.loads(path.read_bytes())) != expected:
            raise CorruptCheckpoint(f"{path} is corrupt or edited: it does not match its checksum.")
        for name in (WEIGHTS, TRAINING_STATE):
            if name == WEIGHTS or name in self.manifest.checksums:
                with self._verified(name):
                    pass

    def copy_to(self, path: AnyPath) -> None:
        with staged_folder(path) as aside:
            for name in (WEIGHTS, TRAINING_STATE, Manifest.FILE):
                if (self.path / name).is_file():
                    share_file(self.path / name, aside / name)

    def _tensors(self, name: str) -> dict[str, "Tensor"]:
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            with self._verified(name) as file:
                # Mapped tensors would fail once another machine had removed the file.
                return load_file(file, backend="pread")
        except SafetensorError as error:
            raise CorruptCheckpoint(f"{self.path / name} cannot be read: {error}.") from None

    @contextmanager
    def _verified(self, name: str) -> Iterator[Path]:
        path = self.path / name
        if not path.is_file():
            raise CorruptCheckpoint(f"{path} is missing.")
        with local_copy(path) as local, local.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self.manifest.checksums.get(name):
                raise CorruptCheckpoint(
                    f"{path} is cut or corrupt: its checksum is not the manifest's."
                )
            yield local


def _own_checksum(content: dict[str, Any]) -> str:
    """Of the JSON as it is stored, so that it holds when a later release adds fields."""
    content["checksums"].pop(Manifest.FILE, None)
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _write_tensors(path: AnyPath, tensors: Mapping[str, "Tensor"]) -> str:
    """Returns the file's checksum."""
    from orchestrator.store.tensor_files import pieces_of

    checksum = hashlib.sha256()

    def hashed() -> Iterator[bytes | memoryview]:
        for piece in pieces_of(tensors):
            checksum.update(piece)
            yield piece

    write_synced(path, hashed())
    return checksum.hexdigest()
