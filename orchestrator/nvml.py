"""Who uses the cards of this machine, as NVIDIA's driver tells it."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import pynvml

# The driver itself keeps so much of a card, or else a few idle contexts do.
_IDLE_BYTES, _IDLE_SHARE = 1 << 30, 0.05
# What is left for those that were there first to grow into, and the least that is worth a try.
_RESERVE = _LEAST_ROOM = 0.1


@dataclass(frozen=True)
class CardUse:
    total: int
    # Without what draws the desktop, which will never give it back.
    used: int
    free: int
    # The share of the time in which a kernel ran. Not every card tells.
    busy: float | None
    by_process: dict[int, int]

    def held_below(self, pid: int) -> int:
        """By a process and its descendants. In a container the ids may not match, which gives 0."""
        held = 0
        for user, size in self.by_process.items():
            with suppress(psutil.Error):
                if user == pid or pid in (parent.pid for parent in psutil.Process(user).parents()):
                    held += size
        return held

    def is_shared(self, others: int) -> bool:
        return others > max(_IDLE_BYTES, _IDLE_SHARE * self.total)

    def room_beside(self, others: int) -> float:
        """The bytes that trials may take in all, if other programs hold so many."""
        reserve = _RESERVE * self.total if self.is_shared(others) else 0
        return self.free + self.used - others - reserve

    def has_room(self, others: int, needed: float = 0) -> bool:
        """A card that nobody else uses always has, since waiting would not help."""
        needed = max(needed, _LEAST_ROOM * self.total)
        return not self.is_shared(others) or self.room_beside(others) >= needed


def visible_cards(count: int) -> list[str]:
    """The first so many, by their names in CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [str(name).strip() for name in (visible.split(",") if visible else range(count))][:count]


def use_of(card: str) -> CardUse | None:
    """None where NVML does not know the card: another maker's, or one that has failed."""
    try:
        handle = _handle(card)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError:
        return None
    computing = _processes(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    drawing = _processes(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
    desktop, busy = sum(size for pid, size in drawing.items() if pid not in computing), None
    with suppress(pynvml.NVMLError):
        busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    return CardUse(memory.total, max(memory.used - desktop, 0), memory.free, busy, computing)


@cache
def _handle(card: str) -> Any:
    pynvml.nvmlInit()
    if card.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(card))
    for index in range(pynvml.nvmlDeviceGetCount()):  # CUDA also takes the start of a UUID.
        if pynvml.nvmlDeviceGetUUID(found := _handle(str(index))).startswith(card):
            return found
    return pynvml.nvmlDeviceGetHandleByUUID(card)


def _processes(ask: Callable[[Any], list[Any]], handle: Any) -> dict[int, int]:
    with suppress(pynvml.NVMLError):
        return {process.pid: process.usedGpuMemory or 0 for process in ask(handle)}
    return {}
