"""Sets a process up for the cores and the device that it was given."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orchestrator.cuda import api, context_fault, is_cuda
from orchestrator.errors import OrchestratorError
from orchestrator.training.gpus import gpu_type
from orchestrator.training.kernels import kernels_kept

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def claim(threads: int, gpu: float) -> torch.device:
    """With a fraction of a GPU, a trial that is too big fails itself and not its neighbours."""
    torch.set_num_threads(threads)
    _keep_freed_memory()
    if not is_cuda(device := _device(gpu)):
        return device
    if torch.__version__ < "2.11":  # Its cuBLAS calls refuse to be deterministic without this.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if gpu < 1:
        api(device).set_per_process_memory_fraction(float(gpu))
    return device


@contextmanager
def claimed(threads: int, gpu: float) -> Iterator[torch.device]:
    """For a process that goes on to other work: afterwards the GPU's memory is free again."""
    if not is_cuda(device := _device(gpu)):
        yield claim(threads, gpu)
        return
    earlier_fraction = api(device).get_per_process_memory_fraction()
    try:
        with kernels_kept():
            yield claim(threads, gpu)
    finally:
        gc.collect()  # An optimiser, or a traceback, holds its tensors in a cycle.
        if fault := context_fault(device):
            # Raising makes Tune replace the worker.
            raise OrchestratorError(f"This process can no longer use its GPU: {fault}") from None
        api(device).empty_cache()
        api(device).set_per_process_memory_fraction(earlier_fraction)


def _device(gpu: float) -> torch.device:
    device = torch.device((gpu and gpu_type()) or "cpu")
    return torch.device(device.type, api(device).current_device()) if is_cuda(device) else device


def _keep_freed_memory() -> None:
    """By default glibc returns activations to the kernel, and faults them in again each step."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
