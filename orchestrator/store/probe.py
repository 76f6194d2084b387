"""Finds out whether another machine sees the same output_dir, and may write to it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from orchestrator.errors import BadInput
from orchestrator.store.files import write_synced
from orchestrator.store.folders import new_id
from orchestrator.store.locks import mark_if_mounted
from orchestrator.store.lookup import Store
from orchestrator.store.paths import AnyPath
from orchestrator.store.s3 import impatient


@contextmanager
def probe_file(store: Store) -> Iterator[AnyPath]:
    """A folder of the same name on another disk would not have this file."""
    store.path.mkdir(parents=True, exist_ok=True)
    file = store.path / f".probe-{new_id()}"
    write_synced(file, b"?")
    try:
        yield file
    finally:
        # After an outage, one byte that is left behind must not hide the real error.
        with suppress(OSError), impatient():
            file.unlink()


def access_fault(store: Store, probe: AnyPath, data_paths: Sequence[str]) -> str | None:
    """Runs on the other machine, and says what is wrong there."""
    try:
        with impatient():
            probe.read_bytes()
        store.require_writable()
        mark_if_mounted(store.path)
    except FileNotFoundError:
        return f"output_dir: it does not see the driver's {store.path}."
    except OSError as error:
        return f"output_dir: {str(error).replace(str(probe), str(store.path))}"
    except BadInput as error:
        return str(error)
    missing = [path for path in data_paths if not os.access(path, os.R_OK)]
    return f"data: it cannot read {missing[0]}." if missing else None
