"""Which GPUs this PyTorch can train on, and why it cannot use the others."""

import os
import shlex
import socket
import sys
import warnings
from itertools import takewhile
from typing import NamedTuple

import torch

from orchestrator.cards import OLDEST_DRIVER, Card, find_cards, pip_words, suitable_build

MPS_SWITCH = "ORCHESTRATOR_MPS"


class Trouble(NamedTuple):
    cause: str
    cure: str

    def __str__(self) -> str:
        return f"{self.cause} {self.cure}"


def gpu_type() -> str | None:
    """PyTorch's name for the device that a trial gets if it is given a GPU."""
    if _usable_cards():
        return "cuda"
    switched_off = os.environ.get(MPS_SWITCH, "").lower() in ("0", "false", "off", "no")
    return "mps" if torch.backends.mps.is_available() and not switched_off else None


def usable_gpus() -> int:
    return _usable_cards() or int(gpu_type() is not None)


def gpu_trouble() -> Trouble | None:
    """Why a card that the user has not hidden is not used."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if _cuda_starts():
        return _lack_of_kernels()
    if not (cards := find_cards()):
        return None
    card, cuda = cards[0], torch.version.cuda
    if cuda is None:
        cause = f"PyTorch {torch.__version__} was built without CUDA"
    elif card.driver_series < (oldest := OLDEST_DRIVER.get(int(float(cuda)), 0)):
        cause = (
            f"this PyTorch was built for CUDA {cuda}, which needs driver {oldest} or later, and "
            f"the driver is {card.driver}"
        )
    else:
        return Trouble(
            f"The {card.name} is not used: CUDA {cuda} does not start with driver {card.driver}.",
            "Check CUDA_VISIBLE_DEVICES. After a change of driver, restart the machine.",
        )
    return Trouble(f"The {card.name} is not used: {cause}.", _cure(cards))


def no_gpu_notice() -> str:
    """For a worker that was given a GPU and has to do without."""
    return (
        f"A worker on {socket.gethostname()} was given a GPU, but its PyTorch finds no CUDA "
        f"device that it can use, so it trains on the CPU. {gpu_trouble() or ''}"
    ).strip()


def _cuda_starts() -> bool:
    with warnings.catch_warnings(action="ignore"):  # `gpu_trouble` says it better.
        return torch.cuda.is_available()


def _usable_cards() -> int:
    """Up to the first that is not, since Ray hands cards out by their position."""
    cards = range(torch.cuda.device_count() if _cuda_starts() else 0)
    return len(list(takewhile(_has_kernels, cards)))


def _has_kernels(index: int) -> bool:
    if torch.version.cuda is None:  # AMD's builds name their targets in another way.
        return True
    with warnings.catch_warnings(action="ignore"):
        major, minor = torch.cuda.get_device_capability(index)
    for target in torch.cuda.get_arch_list():
        kind, _, digits = target.rstrip("af").partition("_")
        built = divmod(int(digits), 10)
        # Machine code serves one generation. The driver compiles `compute` code for later ones.
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return True
    return False


def _lack_of_kernels() -> Trouble | None:
    first, count = _usable_cards(), torch.cuda.device_count()
    if first == count:
        return None
    capability = ".".join(map(str, torch.cuda.get_device_capability(first)))
    cause = (
        f"The {torch.cuda.get_device_name(first)} is not used: this PyTorch, built for CUDA "
        f"{torch.version.cuda}, has no kernels for its compute capability {capability}."
    )
    hide = " Or else leave it out of CUDA_VISIBLE_DEVICES, so that the cards after it are used."
    return Trouble(cause, _cure(find_cards()) + hide * (first < count - 1))


def _cure(cards: list[Card]) -> str:
    if build := suitable_build(cards):
        words = pip_words(build, torch.__version__.partition("+")[0])
        return f"To mend it, run: {shlex.join([sys.executable, '-m', 'pip', 'install', *words])}"
    if cards[0].driver_series < OLDEST_DRIVER[12]:
        return f"Update the NVIDIA driver to {OLDEST_DRIVER[12]} or later."
    return "No current build of PyTorch serves every card here."
