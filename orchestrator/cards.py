"""The NVIDIA cards of this machine, and the PyTorch build that suits them.

scripts/setup reads this before anything is installed, so it needs only the standard library.
"""

from __future__ import annotations

import os
import subprocess
from typing import NamedTuple

BUILDS_ADDRESS = "https://download.pytorch.org/whl"
# The oldest drivers that run each major version of CUDA.
OLDEST_DRIVER = {12: 525, 13: 580}


class Card(NamedTuple):
    name: str
    driver: str
    # None under a driver that is too old to tell.
    capability: float | None = None

    @property
    def driver_series(self) -> int:
        return int(self.driver.partition(".")[0])


def find_cards() -> list[Card]:
    """As the driver lists them, whether or not PyTorch can use them."""
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            listed = subprocess.run(command, capture_output=True, text=True, timeout=20)
            if listed.returncode == 0:
                rows = [line.split(", ") for line in listed.stdout.splitlines() if line]
                return [Card(name, driver, *map(float, rest)) for name, driver, *rest in rows]
        except (OSError, subprocess.TimeoutExpired):
            break
        except ValueError:  # It prints [N/A] for what it does not know.
            continue
    return []


def hide_cards() -> None:
    """For a worker that was given none. Adam would open a context on the first one regardless."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def suitable_build(cards: list[Card]) -> str | None:
    """`default` is PyPI's, for CUDA 13. None if no build serves all of these cards."""
    if not cards:
        return "default"
    driver, capabilities = cards[0].driver_series, [card.capability or 0 for card in cards]
    if driver >= OLDEST_DRIVER[13] and min(capabilities) >= 7.5:
        return "default"
    if driver >= OLDEST_DRIVER[12] and min(capabilities) >= 5 and max(capabilities) < 10:
        return "cu126"
    return "cu129" if driver >= OLDEST_DRIVER[12] and min(capabilities) >= 7.5 else None


def pip_words(build: str, version: str) -> list[str]:
    """What `pip install` needs to put this build in place of any other."""
    if build == "default":
        return ["--force-reinstall", f"torch=={version}"]
    return [f"torch=={version}+{build}", "--index-url", f"{BUILDS_ADDRESS}/{build}"]
