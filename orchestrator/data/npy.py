"""Reads NumPy files without unpickling, and checks what is in them."""

import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.limits import require_unpackable
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape, describe

# zipfile raises RuntimeError for a password or an unknown compression.
_UNREADABLE = (
    ValueError,
    OSError,
    EOFError,
    MemoryError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def read_npy(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except _UNREADABLE as error:
        raise _unreadable(path, error) from None


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            require_unpackable(size, path, "Unzip it, and give the folder of .npy files.")
            return {name: np.asarray(archive[name]) for name in archive.files}
    except _UNREADABLE as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> BadInput:
    if isinstance(error, FileNotFoundError):
        return BadInput(f"{path} does not exist.")
    if "object" in str(error).lower():
        return BadInput(f"{path} holds Python objects, which are never loaded. Save plain arrays.")
    return BadInput(f"{path} is cut, corrupt or no NumPy file ({error}). Save it again.")


def require_numbers(array: NDArray[Any], source: object) -> None:
    if array.dtype.kind not in "biuf":
        raise BadInput(f"{source} holds {array.dtype} values, but real numbers are needed.")
    if array.ndim == 0 or array.size == 0:
        raise BadInput(f"{source} has the shape {array.shape}, which holds no examples.")
    if array.dtype.kind == "f" and not _fits_float32(array):
        row = next(row for row, example in enumerate(array) if not _fits_float32(example))
        raise BadInput(
            f"{source}: example {row} holds NaN, infinity or a number too large for float32. "
            "Fill it in or drop it."
        )


def _fits_float32(array: NDArray[Any]) -> bool:
    return all(abs(float(end)) <= _LARGEST_FLOAT32 for end in (array.min(), array.max()))


def conform_batch(array: NDArray[Any], shape: Shape, source: object) -> NDArray[Any]:
    """Also takes channels last, no channel axis, flat rows, or one example with no batch axis."""
    require_numbers(array, source)
    if not isinstance(shape, list):
        for batch in (array, array[None]):
            found = batch.shape[1:]
            if found == shape:
                return batch
            if len(shape) == 3 and found == (*shape[1:], shape[0]):
                return batch.transpose(0, 3, 1, 2)
            if (1, *found) == shape or found == (math.prod(shape),):
                return batch.reshape(-1, *shape)
    raise BadInput(
        f"{source} has the shape {describe(array.shape)}, but the model needs Nx{describe(shape)}."
    )
