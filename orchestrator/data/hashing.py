"""A quick hash of whole arrays of numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_VALUES_HASHED, _ROWS_AT_ONCE = 512, 2048


def mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser. Stored ids and rows' first values depend on it."""
    mixed = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_rows(array: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[np.uint64]:
    """A long row counts by its middle, which spares reading large images. Checkpoints hold it."""
    flat = array.reshape(len(array), -1)
    start = max(flat.shape[1] - _MOST_VALUES_HASHED, 0) // 2
    flat = flat[:, start : start + _MOST_VALUES_HASHED]
    factors = mix(np.arange(1, flat.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    hashes = np.empty(len(rows), np.uint64)
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        bits = flat[rows[part]].astype(np.float32, copy=False).view(np.uint32)
        hashes[part] = bits.astype(np.uint64) @ factors
    return mix(hashes)
