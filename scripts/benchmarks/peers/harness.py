"""Runs whole processes alternately, so that a drift in the machine's speed hits all alike."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestrator.tracking.target import QUIET_MLFLOW

ORCHESTRATOR = [sys.executable, "-m", "orchestrator"]
_PATH = filter(None, (str(Path(__file__).parent.parent), os.getenv("PYTHONPATH")))
ENVIRONMENT = os.environ | QUIET_MLFLOW | {"PYTHONPATH": os.pathsep.join(_PATH)}
_FAMILY_SECONDS = 2


def peer(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"peers.{name}", *map(str, arguments)]


@dataclass(frozen=True)
class Measured:
    seconds: float
    # Of the process itself, without its children.
    peak_megabytes: float
    stdout: str
    # With its children: the largest alone, and all together with shared pages counted once.
    largest_megabytes: float = 0
    total_megabytes: float = 0


def _family_memory(process: psutil.Process) -> tuple[int, int]:
    largest = total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            memory = member.memory_full_info()
            largest, total = max(largest, memory.rss), total + memory.pss
    return largest, total


def measure(command: list[str], prepare: Callable[[Path], None] | None) -> Measured:
    with tempfile.TemporaryDirectory() as name:
        folder, peak, family = Path(name), 0, [(0, 0)]
        if prepare:
            prepare(folder)
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            began = time.perf_counter()
            process = psutil.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=out, stderr=err)
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, process.memory_info().rss)
                    # Seldom, since it walks every page table.
                    if time.perf_counter() - began > _FAMILY_SECONDS * len(family):
                        family.append(_family_memory(process))
                time.sleep(0.02)
            seconds = time.perf_counter() - began
        if process.returncode:
            print((folder / "err").read_text()[-3000:], file=sys.stderr)
            raise subprocess.CalledProcessError(process.returncode, command)
        largest, total = (max(sizes) / 1e6 for sizes in zip(*family, strict=True))
        return Measured(seconds, peak / 1e6, (folder / "out").read_text(), largest, total)


def alternate(
    commands: dict[str, list[str]], rounds: int, prepare: Callable[[Path], None] | None = None
) -> dict[str, list[Measured]]:
    results: dict[str, list[Measured]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            results[name].append(measure(command, prepare))
            print(f"{name}: {results[name][-1].seconds:.2f} s", file=sys.stderr)
    return results


def median_seconds(runs: list[Measured]) -> float:
    return statistics.median(run.seconds for run in runs)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
