"""The simulated card's graphs: the operations are recorded once, and replayed on the same tensors.

So Python's side effects and the host's numbers are frozen, and a wait for the host is an error.
"""

import threading
import weakref
from contextlib import contextmanager
from functools import partial

import torch

from tests.second_device.streams import (
    Card,
    Streams,
    counts,
    default_generator,
    drawing,
    fail,
    set_stream,
    synchronize,
)


def as_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Pool:
    def __init__(self):
        self.graphs, self.was_used = weakref.WeakSet(), False


class CUDAGraph:
    def __init__(self):
        self.token, self.operations, self.draws, self.is_spoilt = object(), [], 0, False
        # The memory from before the capture that it uses, and its own, with their bytes.
        self.outside, self.inside = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()

    def __del__(self, card=Card):
        if card.capture:
            card.capture.is_spoilt = True

    def pool(self):
        return self._pool

    def spoil(self):
        if self.mode == "global" or threading.current_thread() is self.thread:
            self.is_spoilt = True
            fail(RuntimeError("CUDA error: operation not permitted when stream is capturing"))

    def touch(self, tensor):
        """The capture computes, to learn the shapes, and so has to put the old values back."""
        block = tensor.block
        if block.graph is self.token:
            self.inside[block] = as_bytes(tensor.held)
        elif block not in self.outside:
            self.outside[block] = as_bytes(tensor.held)
            self._earlier.append((as_bytes(tensor.held), as_bytes(tensor.held).clone()))

    def replay(self):
        if len(self.outside) < self._needed:
            raise RuntimeError("CUDA error: the graph uses memory that has been freed")
        counts["replays"] += 1
        seed, offset = self._counter.take(self.draws)
        add = Streams.current.add
        # The graphs of one pool use each other's memory.
        for other in self._pool.graphs:
            add(partial(_spoil_values, list(other.inside.values())))
        for work, draw in self.operations:
            add(work if draw is None else partial(drawing, work, seed, offset + draw))

    def begin(self, pool, mode):
        self.stream, self.mode, self.thread = Streams.current, mode, threading.current_thread()
        if self.stream is Streams.default:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if pool and pool.was_used and not pool.graphs:
            raise RuntimeError("The pool's graphs are gone, and so is the pool.")
        self._pool, self._counter, self._earlier = pool or Pool(), default_generator.counter, []
        Card.capture, self._counter.is_captured = self, True

    def end(self):
        Card.capture = None
        for memory, values in self._earlier:
            memory.copy_(values)
        self._earlier, self._needed = None, len(self.outside)
        _spoil_values(self.inside.values())
        if self.is_spoilt:
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        self._counter.is_captured = False
        self._pool.graphs.add(self)
        self._pool.was_used = True
        counts["captures"] += 1


def _spoil_values(memories):
    for memory in memories:
        memory.fill_(0x7F)


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    """Like PyTorch's, it leaves its stream current after a failure."""
    synchronize()
    before = Streams.current
    set_stream(stream)
    cuda_graph.begin(pool, capture_error_mode)
    try:
        yield
    finally:
        cuda_graph.end()
        set_stream(before)
