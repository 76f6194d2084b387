"""Sets a process up for the cores and the device that it was granted."""

import ctypes
import sys

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def claim(threads: int, gpu: bool) -> torch.device:
    torch.set_num_threads(threads)
    _keep_freed_memory()
    if not (gpu and torch.cuda.is_available()):
        return torch.device("cpu")
    torch.backends.cudnn.benchmark = True
    torch.cuda.empty_cache()
    return torch.device("cuda", torch.cuda.current_device())


def _keep_freed_memory() -> None:
    """By default glibc returns activations to the kernel, and faults them in again each step."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
