"""The registry of importers. A file's content chooses among them, never its name."""

from pathlib import Path

import psutil

from orchestrator.errors import BadInput
from orchestrator.importers import progressive_gan, state_dicts, torch7
from orchestrator.importers.imported import Importer

# PyTorch's oldest format is a pickle too, so it comes before the GANs.
IMPORTERS = (
    torch7.IMPORTER,
    state_dicts.PYTORCH,
    state_dicts.SAFETENSORS,
    progressive_gan.IMPORTER,
)
# An import holds the file, the weights and the checkpoint's bytes at once.
_COPIES_IN_MEMORY = 4


def model_file(path: Path) -> Path:
    """The file itself, or the model in a run folder of the Torch7 launcher."""
    if path.is_dir() and not (path / torch7.MODEL_FILE).is_file():
        raise BadInput(f"{path} is a folder with no {torch7.MODEL_FILE}. Name the model's file.")
    path = path / torch7.MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        raise BadInput(f"{path} does not exist, or is not a file.")
    return path


def importer_for(path: Path) -> Importer:
    with path.open("rb") as file:
        head = file.read(64)
    if not (importer := next((one for one in IMPORTERS if one.recognises(head)), None)):
        found = f"begins with {head[:24]!r}" if head else "is empty"
        names = ", ".join(one.name for one in IMPORTERS)
        raise BadInput(f"{path} {found}, and so is in none of the formats {names}.")
    size, limit = path.stat().st_size, psutil.virtual_memory().available // _COPIES_IN_MEMORY
    if size > limit:
        raise BadInput(
            f"{path} has {size / 1e9:,.1f} GB, and this machine's free memory allows "
            f"{limit / 1e9:,.1f} GB. Import it on a larger one."
        )
    return importer
