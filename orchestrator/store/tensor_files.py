"""Writes safetensors files one piece at a time.

The library's `save_file` needs contiguous copies of all tensors at once. For 216 MiB of
channels-last weights it added 212 MiB to the peak, against 12, and took twice the processor time.
"""

import json
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from orchestrator.errors import BadInput

_PIECE_BYTES = 2 << 20
# In the format's own order, widest first, which keeps every tensor aligned.
_TYPES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "complex64": "C64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "bfloat16": "BF16",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
_RANKS = {code: rank for rank, code in enumerate(_TYPES.values())}


def pieces_of(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """The file's content. The tensors must not change until it has all been read."""
    types = {name: _type_of(name, tensor) for name, tensor in tensors.items()}
    header, end = {}, 0
    for name in sorted(tensors, key=lambda name: (_RANKS[types[name]], name)):
        offsets = [end, end := end + tensors[name].nbytes]
        header[name] = {"dtype": types[name], "shape": tensors[name].shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in header:
        yield from _values(tensors[name].detach())


def _type_of(name: str, tensor: Tensor) -> str:
    code = isinstance(tensor, Tensor) and _TYPES.get(str(tensor.dtype).removeprefix("torch."))
    if not code or tensor.layout != torch.strided:
        raise BadInput(f"'{name}' cannot be saved: a checkpoint holds dense tensors of numbers.")
    return code


def _values(tensor: Tensor) -> Iterator[memoryview]:
    """Only a piece that is on a GPU, or in another layout, is copied."""
    if tensor.nbytes > _PIECE_BYTES:
        rows = _PIECE_BYTES * len(tensor) // tensor.nbytes
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _values(part)
    elif tensor.numel():
        flat = tensor.cpu().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
        yield flat.view(torch.uint8).numpy().data
