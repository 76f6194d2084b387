"""Tells that memory ran out, from any of the errors that say so."""

import errno
import re

from orchestrator.errors import UserCodeError

# The CPU's allocator, the CUDA runtime and its libraries raise plain RuntimeErrors.
_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|CUDA (driver )?error: out of memory|CU[A-Z]+_(STATUS_)?ALLOC_FAILED"
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, UserCodeError) and error.__context__:
        return is_out_of_memory(error.__context__)
    return (
        isinstance(error, MemoryError)
        # By name, since a worker need not have imported PyTorch.
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))
    )


def out_of_memory_reason(detail: str) -> str:
    return (
        "Out of memory. Lower train.batch_size, shrink the model, or run fewer trials on a node "
        f"by raising resources.cpus or resources.gpus. ({detail})"
    )
