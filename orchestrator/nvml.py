"""Who uses the cards of this machine, as NVIDIA's driver tells it."""

import os
import subprocess
import sys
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
# Less than any context takes.
_ROUNDING_BYTES = 64 << 20
_EXCLUSIVE_PROCESS = 3
_LIST_CUDA_CARDS = """
import ctypes, uuid
cuda, card, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
index = 0
while not (cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(card), index)):
    if cuda.cuDeviceGetUuid(name, card):
        break
    print(f"GPU-{uuid.UUID(bytes=name.raw)}")
    index += 1
"""


@dataclass(frozen=True)
class CardUse:
    total: int
    # Without what draws the desktop, which will never give it back.
    used: int
    free: int
    # The share of the time in which a kernel ran. Not every card tells.
    busy: float | None
    by_process: dict[int, int]
    # Its compute mode admits one process at a time.
    is_exclusive: bool = False

    @property
    def unattributed(self) -> int:
        """What no process that can be seen from here holds. In a container, that is all of it."""
        return self.used - sum(n for pid, n in self.by_process.items() if psutil.pid_exists(pid))

    def held_below(self, pid: int) -> int:
        """By a process and its descendants. In a container the ids may not match, which gives 0."""
        held = 0
        for user, size in self.by_process.items():
            with suppress(psutil.Error):
                if user == pid or pid in (parent.pid for parent in psutil.Process(user).parents()):
                    held += size
        return held

    def is_shared(self, others: int) -> bool:
        unlisted = self.used - sum(self.by_process.values())
        if self.is_exclusive and others > unlisted + _ROUNDING_BYTES:
            return True
        return others > max(_IDLE_BYTES, _IDLE_SHARE * self.total)

    def room_beside(self, others: int) -> float:
        """The bytes that trials may take in all, if other programs hold so many."""
        if self.is_exclusive and self.is_shared(others):
            return 0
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
    used = max(memory.used - desktop, 0)
    return CardUse(
        memory.total, used, memory.free, busy, computing, _is_exclusive(handle, computing)
    )


def _is_exclusive(handle: Any, processes: dict[int, int]) -> bool:
    """Through a server of MPS, many processes count as one."""
    if _if_known("nvmlDeviceGetComputeMode", handle) != _EXCLUSIVE_PROCESS:
        return False
    names = (_if_known("nvmlSystemGetProcessName", pid) or "" for pid in processes)
    return not any("mps-server" in name for name in names)


def _if_known(function: str, subject: Any) -> Any:
    """For what only refines a decision, and so must never keep a card from being used."""
    with suppress(pynvml.NVMLError, AttributeError):
        return getattr(pynvml, function)(subject)
    return None


@cache
def _handle(card: str) -> Any:
    pynvml.nvmlInit()
    handles = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):  # It has failed, or belongs to another job.
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    if card.isdecimal():
        kinds = {_if_known("nvmlDeviceGetName", handle) for handle in handles}
        order = _cuda_order() if len(kinds) > 1 else []
        if int(card) >= len(order):
            return pynvml.nvmlDeviceGetHandleByIndex(int(card))
        card = order[int(card)]
    for handle in handles:  # CUDA also takes the start of a UUID.
        if pynvml.nvmlDeviceGetUUID(handle).startswith(card):
            return handle
    return pynvml.nvmlDeviceGetHandleByUUID(card)


@cache
def _cuda_order() -> list[str]:
    """The cards' UUIDs. CUDA numbers the fastest first, where NVML goes by their bus.

    Another process asks, since one that has started CUDA can neither fork nor change its cards.
    """
    variables = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-ISc", _LIST_CUDA_CARDS]
    with suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
        return listed.stdout.split()
    return []


def _processes(ask: Callable[[Any], list[Any]], handle: Any) -> dict[int, int]:
    with suppress(pynvml.NVMLError):
        return {process.pid: process.usedGpuMemory or 0 for process in ask(handle)}
    return {}
