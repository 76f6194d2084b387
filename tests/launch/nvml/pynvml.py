"""Stands in for nvidia-ml-py, with cards of 80 GiB that are folders below $CARDS.

A file in one holds the GiB that a process has, and how busy it keeps the card. Its name is the
process's id, or a word for someone else's process. With $EXCLUSIVE a card admits one process.
"""

import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

TOTAL = 80 << 30


class NVMLError(Exception):
    pass


def users(card):
    found = {}
    for path in Path(os.environ["CARDS"], str(card)).iterdir():
        with suppress(OSError, ValueError, psutil.Error):
            if not path.name.isdecimal() or psutil.Process(int(path.name)).status() != "zombie":
                size, busy = map(float, path.read_text().split())
                found[path.name] = int(size * 2**30), busy
    return found


def allocate(gibibytes, busy=5):
    """For a trial. Returns its card, and how many of the sweep's trials that has."""
    card = os.environ["CUDA_VISIBLE_DEVICES"]
    if "EXCLUSIVE" in os.environ and users(card).keys() - {_me()}:
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    if gibibytes * 2**30 > nvmlDeviceGetMemoryInfo(card).free + users(card).get(_me(), [0])[0]:
        raise RuntimeError("CUDA error: out of memory")
    Path(os.environ["CARDS"], card, _me()).write_text(f"{gibibytes} {busy}")
    return int(card), sum(map(str.isdecimal, users(card)))


def _me():
    return str(os.getpid())


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(os.listdir(os.environ["CARDS"]))


def nvmlDeviceGetHandleByIndex(index):
    if index >= nvmlDeviceGetCount():
        raise NVMLError
    return index


def nvmlDeviceGetUUID(card):
    return f"GPU-{card}abc-def"


def nvmlDeviceGetName(card):
    return "H100"


def nvmlDeviceGetComputeMode(card):
    return 3 if "EXCLUSIVE" in os.environ else 0


def nvmlSystemGetProcessName(pid):
    return "python"


def nvmlDeviceGetHandleByUUID(uuid):
    raise NVMLError


def nvmlDeviceGetMemoryInfo(card):
    used = sum(size for size, _ in users(card).values())
    return SimpleNamespace(total=TOTAL, used=used, free=TOTAL - used)


def nvmlDeviceGetUtilizationRates(card):
    return SimpleNamespace(gpu=min(sum(busy for _, busy in users(card).values()), 100))


def nvmlDeviceGetComputeRunningProcesses(card):
    """With $IN_CONTAINER, the ids are the host's."""
    offset = 1 << 23 if "IN_CONTAINER" in os.environ else 0
    return [
        SimpleNamespace(pid=int(name) + offset if name.isdecimal() else 1 << 25, usedGpuMemory=size)
        for name, (size, _) in users(card).items()
        if name != "desktop"
    ]


def nvmlDeviceGetGraphicsRunningProcesses(card):
    size = users(card).get("desktop")
    return [SimpleNamespace(pid=1 << 24, usedGpuMemory=size[0])] if size else []
