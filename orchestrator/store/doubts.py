"""Why a run's scores may flatter, as its data suggests. They stay beside the scores."""

from collections.abc import Sequence

from orchestrator.store.files import replace_file
from orchestrator.store.runs import RunFolder

_FILE = "doubts.txt"


def save_doubts(folder: RunFolder, doubts: Sequence[str]) -> None:
    if doubts:
        replace_file(folder.artifacts / _FILE, "".join(f"{line}\n" for line in doubts).encode())


def doubts_of(folder: RunFolder) -> list[str]:
    try:
        return (folder.artifacts / _FILE).read_bytes().decode(errors="replace").splitlines()
    except FileNotFoundError:
        return []
