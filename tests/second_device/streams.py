"""The simulated card's streams, events, generators and memory: all but its tensors and graphs.

Copies and replays are only queued. They run when somebody waits, and the streams then take turns in
a seeded random order, so that work which lacks a wait gives other numbers.
"""

import os
import random
import threading
from collections import Counter, deque
from contextlib import contextmanager

import torch

# `operations` on the device, `waits` of the host for it, `replays`, `captures`, and the most
# `streams` that had work at once.
counts = Counter()


class Card:
    total = 80 << 30
    used = peak = 0
    fraction = 1.0
    # Why every call fails, once a kernel has.
    fault = None
    # The graph that is being captured.
    capture = None
    turns = random.Random(int(os.environ.get("SIMULATED_GPU_SEED", 0)))
    busy, errors = [], []

    @classmethod
    def run_some(cls):
        if cls.fault:
            raise RuntimeError(cls.fault)
        if cls.busy:
            counts["streams"] = max(counts["streams"], len(cls.busy))
            stream = cls.turns.choice(cls.busy)
            for _ in range(min(cls.turns.randint(1, 40), len(stream.queue))):
                cls.execute(stream.queue.popleft())
                stream.done += 1
            if not stream.queue:
                cls.busy.remove(stream)

    @classmethod
    def execute(cls, work):
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                return work()
        except IndexError:
            cls.fault = "CUDA error: device-side assert triggered"
            raise RuntimeError(cls.fault) from None

    @classmethod
    def wait(cls, stream, until):
        while stream.done < until or cls.fault:
            cls.run_some()


def fail(error):
    """An error inside a backward pass on a device of Python's would abort, so it comes after it."""
    if torch._C._current_graph_task_id() == -1:
        raise error
    Card.errors.append(error)


class Block:
    """Memory that some tensors share."""

    def __init__(self, size):
        self.size = 0
        if Card.used + size > Card.total * Card.fraction:
            fail(torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes."))
        self.size, self.graph = size, Card.capture and Card.capture.token
        Card.used += size
        Card.peak = max(Card.peak, Card.used)

    def __del__(self, card=Card):
        card.used -= self.size


class _Stream:
    def __init__(self):
        self.queue, self.done = deque(), 0

    @property
    def given(self):
        return self.done + len(self.queue)

    def add(self, work):
        if not self.queue:
            Card.busy.append(self)
        self.queue.append(work)

    def synchronize(self):
        Card.wait(self, self.given)


class Streams:
    # As in PyTorch, they are handed out in a circle.
    pool = deque(_Stream() for _ in range(32))
    default = current = _Stream()


def new_stream(device=None):
    Streams.pool.rotate()
    return Streams.pool[0]


def set_stream(stream):
    Streams.current = stream


@contextmanager
def on_stream(stream):
    before, Streams.current = Streams.current, stream
    try:
        yield
    finally:
        Streams.current = before


def synchronize(device=None):
    counts["waits"] += 1
    if Card.capture:
        Card.capture.spoil()
    while Card.busy or Card.fault:
        Card.run_some()


class Event:
    def record(self):
        self.stream, self.place = Streams.current, Streams.current.given

    def query(self):
        if Card.capture:
            Card.capture.spoil()
        Card.run_some()
        return self.stream.done >= self.place

    def synchronize(self):
        counts["waits"] += threading.current_thread().name.partition("_")[0] != "checkpoints"
        if Card.capture:
            Card.capture.spoil()
        Card.wait(self.stream, self.place)


class _Counter:
    """As in Philox, a draw depends on the seed and on how many draws came before it."""

    seed = offset = 0
    # A capture that has failed never says that it is over.
    is_captured = False

    def take(self, draws):
        if self.is_captured:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        self.offset += draws
        return self.seed, self.offset - draws


class Generator:
    def __init__(self, device=None):
        self.counter = _Counter()

    def manual_seed(self, seed):
        self.counter.seed, self.counter.offset = seed, 0
        return self

    def get_state(self):
        return torch.tensor([self.counter.seed, self.counter.offset]).view(torch.uint8)

    def set_state(self, state):
        self.counter.seed, self.counter.offset = state.view(torch.long).tolist()

    def graphsafe_get_state(self):
        twin = Generator()
        twin.counter = self.counter
        return twin

    def graphsafe_set_state(self, other):
        self.counter = other.counter


default_generator = Generator()


def drawing(work, seed, offset):
    host = torch.get_rng_state()
    torch.default_generator.manual_seed(hash((seed, offset)) % 2**32)
    try:
        return work()
    finally:
        torch.set_rng_state(host)
