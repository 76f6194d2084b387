"""Which of CUDA's kernels a trial computes with. The trials of one process may differ in that."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from orchestrator.cuda import is_cuda
from orchestrator.training.snapshots import Bookmark

ResultT = TypeVar("ResultT")

_NO_KERNEL = re.compile(r"(\S+) .*does not have a deterministic implementation")


class Kernels:
    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        deterministic: bool,
        recover: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        """`recover` clears away what a call that was cut short has left."""
        self._model, self._device, self._recover, self._say = model, device, recover, say
        self.deterministic, self._on_cuda = deterministic, is_cuda(device)
        # Where PyTorch only warns, attention keeps a backward pass that varies. So it raises, for
        # as long as every operation has had a deterministic kernel.
        self._mode = "error"
        self._has_trained = False

    def run(self, function: Callable[[], ResultT], fp32: bool, strict: bool = False) -> ResultT:
        """`strict` asks for deterministic kernels whatever `train.deterministic` is."""
        if not self._on_cuda:
            return function()
        strict |= self.deterministic
        is_first = strict and torch.is_grad_enabled() and not self._has_trained
        bookmark = Bookmark(self._model, self._device) if is_first else None
        self._has_trained |= is_first
        try:
            with _chosen(self._mode if strict else "default"), full_precision(fp32):
                return function()
        except RuntimeError as error:
            if self._mode == "warn" or not (lacking := _NO_KERNEL.search(str(error))):
                raise
        self._mode = "warn"
        if self.deterministic:
            self._say(
                f"PyTorch has no deterministic kernel for {lacking[1]}, so the same command may "
                "give slightly different weights each time."
            )
        self._recover()
        if bookmark:
            bookmark.go_back()
        return self.run(function, fp32, strict)


def choose_kernels(mode: str) -> None:
    """`mode` is what happens without a deterministic kernel. With `default`, none is sought."""
    # `use_deterministic_algorithms` would import the compiler.
    torch.set_deterministic_debug_mode(mode)
    torch.backends.cudnn.benchmark = mode == "default"
    # Nothing here reads memory before it has written it, and filling takes a kernel each time.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def kernels_kept() -> Iterator[None]:
    mode, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def _chosen(mode: str) -> Iterator[None]:
    with kernels_kept():
        choose_kernels(mode)
        yield


@contextmanager
def full_precision(wanted: bool = True) -> Iterator[None]:
    """Unless told otherwise, cuDNN rounds fp32 to ten bits in convolutions and recurrent layers."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = before and not wanted
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
