"""Unpickles plain data and NumPy arrays, and nothing else."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from orchestrator.errors import BadInput


class _Refused(pickle.UnpicklingError):
    pass


class _Dtype:
    """Stands in for numpy.dtype, whose own state can claim that raw bytes are object pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufSU":
            raise _Refused(f"an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, fortran, content = state
        super().__setstate__((1, shape, dtype.dtype, fortran, _as_bytes(content)))


def _as_bytes(content: str | bytes | bytearray, *_: object) -> bytes:
    return content.encode("latin1") if isinstance(content, str) else bytes(memoryview(content))


def _from_buffer(content: bytes, dtype: _Dtype, shape: Any = (), order: Any = "C") -> Any:
    return np.frombuffer(_as_bytes(content), dtype.dtype).reshape(shape, order=order)


_ALLOWED: dict[str, Any] = {
    "__builtin__.bytes": lambda: b"",  # how protocols up to 2 write empty bytes
    "_codecs.encode": _as_bytes,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": None,  # only ever an argument of _reconstruct
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0),
    "numpy.core.multiarray.scalar": lambda dtype, content: _from_buffer(content, dtype)[()],
    "numpy.core.numeric._frombuffer": _from_buffer,
}


# The C unpickler would allocate as much memory as a memo index in the file asks for.
class _Unpickler(pickle._Unpickler):
    def __init__(self, content: bytes, stand_ins: Mapping[str, Any]) -> None:
        # latin1 reads Python 2's strings, which also carry its arrays' bytes.
        super().__init__(io.BytesIO(content), encoding="latin1")
        self._allowed = {**_ALLOWED, **stand_ins}

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if key not in self._allowed:
            raise _Refused(key)
        return self._allowed[key]


def load_plain(content: bytes, source: object, stand_ins: Mapping[str, Any] | None = None) -> Any:
    """`stand_ins` maps further global names to inert classes that take their place."""
    try:
        return _Unpickler(content, stand_ins or {}).load()
    except _Refused as error:
        raise BadInput(
            f"{source} asks for {error}, which is not plain data and is never loaded."
        ) from None
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise BadInput(f"{source} is cut or corrupt ({error!r}). Get it again.") from None
