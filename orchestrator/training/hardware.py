"""Sets a process up for the cores and the device that it was granted."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orchestrator.errors import OrchestratorError
from orchestrator.training.gpus import gpu_type

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def claim(threads: int, gpu: float) -> torch.device:
    """With a fraction of a GPU, a trial that is too big fails itself and not its neighbours."""
    torch.set_num_threads(threads)
    _keep_freed_memory()
    if (kind := (gpu and gpu_type()) or "cpu") != "cuda":
        return torch.device(kind)
    torch.backends.cudnn.benchmark = True
    if gpu < 1:
        torch.cuda.set_per_process_memory_fraction(float(gpu))
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def claimed(threads: int, gpu: float) -> Iterator[torch.device]:
    """For a process that goes on to other work: afterwards the GPU's memory is free again."""
    uses_gpu = gpu and gpu_type() == "cuda"
    earlier_fraction = torch.cuda.get_per_process_memory_fraction() if uses_gpu else 1.0
    try:
        yield claim(threads, gpu)
    finally:
        if uses_gpu:
            _release_gpu(earlier_fraction)


@contextmanager
def full_precision(wanted: bool = True) -> Iterator[None]:
    """Unless told otherwise, cuDNN rounds fp32 to ten bits in convolutions and recurrent layers."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = before and not wanted
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _release_gpu(fraction: float) -> None:
    gc.collect()  # An optimiser, or a traceback, holds its tensors in a cycle.
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        # As after a failed assertion in a kernel. Raising makes Tune replace the worker.
        raise OrchestratorError(f"This process can no longer use its GPU: {error}") from None
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(fraction)


def _keep_freed_memory() -> None:
    """By default glibc returns activations to the kernel, and faults them in again each step."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
