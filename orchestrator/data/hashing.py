"""Quick hashes of rows, sequences and running text. Checkpoints hold them, so they are fixed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_VALUES_HASHED, _ROWS_AT_ONCE = 512, 2048
_PASSAGE_TOKENS, _TOKENS_AT_ONCE = 48, 1 << 15
# One passage in 32 is kept.
_KEPT_BELOW = np.uint64(1 << 59)


def mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser. Stored ids and rows' first values depend on it."""
    mixed = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_rows(array: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[np.uint64]:
    """A long row counts by its middle, which spares reading large images."""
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


def hash_sequences(values: NDArray[Any], ends: NDArray[Any]) -> NDArray[np.uint64]:
    """Sequence i lies between ends[i] and ends[i + 1]."""
    hashes = np.empty(len(ends) - 1, np.uint64)
    for first in range(0, len(hashes), _ROWS_AT_ONCE):
        own = ends[first : first + _ROWS_AT_ONCE + 1].astype(np.int64)
        places = np.arange(own[0], own[-1]) - np.repeat(own[:-1], np.diff(own))
        salts = mix(np.arange(1, places.max(initial=0) + 2, dtype=np.uint64))
        sums = _running_sums(mix(values[own[0] : own[-1]].astype(np.uint64) + salts[places]))
        hashes[first : first + _ROWS_AT_ONCE] = np.diff(sums[own - own[0]])
    return mix(hashes)


def hash_passages(stream: NDArray[Any], ids: NDArray[Any] | None = None) -> NDArray[np.uint64]:
    """Of some stretches of a text, chosen by their content, so that it may begin anywhere.

    `ids` has the token for each number in the stream.
    """
    ids = np.arange(stream.max(initial=0) + 1) if ids is None else ids
    words, kept = mix(ids.astype(np.uint64) + np.uint64(1)), [np.empty(0, np.uint64)]
    for first in range(0, len(stream) - _PASSAGE_TOKENS, _TOKENS_AT_ONCE):
        part = words[stream[first : first + _TOKENS_AT_ONCE + _PASSAGE_TOKENS]]
        sums = _running_sums(part[:-1] * (part[1:] >> np.uint64(7)))
        passages = sums[_PASSAGE_TOKENS:] - sums[:-_PASSAGE_TOKENS]
        kept.append(passages[passages < _KEPT_BELOW])
    return mix(np.concatenate(kept))


def _running_sums(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """From 0."""
    sums = np.zeros(len(words) + 1, np.uint64)
    words.cumsum(out=sums[1:])
    return sums
