"""Every call of CUDA's streams, graphs, generators and memory that training makes.

Their order is one that has run on an H100. They go through the device's own module, which is
`torch.cuda`, so that a simulated device can stand in for it.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Generator, Tensor, nn

ResultT = TypeVar("ResultT")

# From here on a step keeps a card busy by itself, so padding and graphs would only cost memory.
_LARGE_WEIGHTS, _LARGE_WEIGHTS_TIMES_TOKENS = 8e8, 1.5e12


def is_cuda(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "CUDAGraph")


def api(device: torch.device) -> Any:
    return getattr(torch, device.type)


def note_size(model: nn.Module, tokens: int) -> None:
    """Settles `is_large`, given the most tokens in a batch."""
    weights = sum(weight.numel() for weight in model.parameters())
    vars(model)["is_large"] = (
        weights >= _LARGE_WEIGHTS or weights * tokens >= _LARGE_WEIGHTS_TIMES_TOKENS
    )


def is_large(model: nn.Module) -> bool:
    return bool(vars(model).get("is_large"))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would wait for all that the stream has yet to do."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def pinned(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")


def mark(device: torch.device) -> Any:
    """An event that is complete once the current stream has done all that it has now."""
    event = api(device).Event()
    event.record()
    return event


class Memory(NamedTuple):
    """In bytes."""

    # What this process's tensors take, and what more they could.
    used: int
    free: int
    # Of the card, or of this process's fraction of it.
    total: int


def memory(device: torch.device) -> Memory:
    cuda = api(device)
    (free, total), used = cuda.mem_get_info(device), cuda.memory_allocated(device)
    total = int(total * cuda.get_per_process_memory_fraction(device))
    return Memory(used, min(free + cuda.memory_reserved(device), total) - used, total)


def with_peak(function: Callable[[], ResultT], device: torch.device) -> tuple[ResultT, int]:
    """Its result, and the most bytes that it took at once."""
    cuda = api(device)
    cuda.reset_peak_memory_stats(device)
    before = cuda.memory_allocated(device)
    return function(), cuda.max_memory_allocated(device) - before


def context_fault(device: torch.device) -> str | None:
    """After a failed assertion in a kernel, this process can never use the card again."""
    try:
        api(device).synchronize(device)
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


def _end_capture_in_allocator(device: torch.device, pool: Any) -> None:
    """After a spoilt capture, PyTorch 2.11's allocator would never give cached memory back."""
    # It raises where the capture has ended in order, and a build without CUDA lacks it.
    with suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


class Lane:
    """A trial's own stream and generators, with which it overlaps with others on the card."""

    current: ClassVar["Lane | None"] = None
    # PyTorch has 32 streams and hands them out in a circle, so those of ended lanes are reused.
    _idle: ClassVar[dict[torch.device, list[Any]]] = {}

    def __init__(self, device: torch.device) -> None:
        self.device, self._cuda = device, api(device)
        idle = self._idle.setdefault(device, [])
        self._stream = idle.pop() if idle else self._cuda.Stream(device)
        # Lanes that shared the default generator would race on its offset.
        self._generator = Generator(device)
        self._default = self._cuda.default_generators[device.index]
        self._host_state = torch.get_rng_state()
        # The bytes that a step takes while it runs, which a graph or the stream's cache keeps.
        self.peak = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        """In the block, PyTorch's own stream and generators are the lane's."""
        before = self._default.graphsafe_get_state()
        self._default.graphsafe_set_state(self._generator)
        torch.set_rng_state(self._host_state)
        try:
            with self._cuda.stream(self._stream):
                Lane.current = self
                yield
        finally:
            Lane.current, self._host_state = None, torch.get_rng_state()
            self._default.graphsafe_set_state(before)

    def capture(self, function: Callable[[], ResultT], pool: Any) -> tuple[Any, ResultT]:
        """Records and does not execute. It needs some real steps on this stream before it.

        After a failure the lane is usable again, but none of its earlier graphs is.
        """
        graph, state = self._cuda.CUDAGraph(), self._generator.get_state()
        pool, collects = pool or self._cuda.graph_pool_handle(), gc.isenabled()
        gc.disable()  # Freeing an old graph would spoil the capture.
        try:
            # Under the default mode, the thread that writes checkpoints would break it too.
            with self._cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                result = function()
        except BaseException:
            self._cuda.set_stream(self._stream)
            self._generator = Generator(self.device)
            self._generator.set_state(state)
            self._default.graphsafe_set_state(self._generator)
            _end_capture_in_allocator(self.device, pool)
            raise
        finally:
            if collects:
                gc.enable()
        return graph, result

    def close(self) -> None:
        self._idle[self.device].append(self._stream)
