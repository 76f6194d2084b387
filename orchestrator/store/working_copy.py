"""A local folder that stands in for one in S3, for users' code that writes files."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import OrchestratorError
from orchestrator.store.files import files_below, remove_file, replace_file
from orchestrator.store.paths import AnyPath
from orchestrator.store.s3 import impatient


@contextmanager
def working_copy(folder: AnyPath) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yields the local folder, and a function that stores what has changed in it."""
    if isinstance(folder, Path):
        yield folder, lambda: None
        return
    with tempfile.TemporaryDirectory(prefix="artifacts-", ignore_cleanup_errors=True) as aside:
        local = Path(aside).resolve()
        for name, file in files_below(folder).items():
            # An object's name may begin with '/'.
            if (copy := (local / name).resolve()).is_relative_to(local):
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(file.read_bytes())
        stored = _versions(local)

        def store() -> None:
            present = _versions(local)
            for name in stored.keys() - present.keys():
                remove_file(folder / name)
                del stored[name]
            for name, version in present.items():
                if stored.get(name) != version:
                    replace_file(folder / name, (local / name).read_bytes())
                    stored[name] = version

        try:
            yield local, store
        except Exception as error:
            try:  # The files may tell why it failed.
                with impatient():
                    store()
            except (OSError, OrchestratorError) as second:
                error.add_note(f"Its files could not be stored either: {second}")
            raise
        store()


def _versions(folder: Path) -> dict[str, tuple[int, int]]:
    stats = {name: file.stat() for name, file in files_below(folder).items()}
    return {name: (stat.st_mtime_ns, stat.st_size) for name, stat in stats.items()}
