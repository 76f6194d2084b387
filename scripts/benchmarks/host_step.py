"""The host's CPU time for a replayed `cifar` step, alone and in eight lanes. It needs no GPU.

The whole product runs, on a stand-in for a card: its tensors are the CPU's, and replaying a graph
does nothing. That leaves out what CUDA's own calls cost, so they are counted. It also leaves out
an epoch's short last batch, which runs eagerly. At 4,000 steps a second a step has 250 µs.
"""

import argparse
import cProfile
import json
import os
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import numpy as np
import torch
from peers.harness import print_table
from torch.utils._python_dispatch import TorchDispatchMode

STEPS, VALIDATION_BATCHES, EPOCHS = 352, 20, 5
# The replays between two readings of the clock, and those in which the calls are counted.
BLOCK, COUNTED = 32, range(192, 320)


class Probe(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.replays, self.calls, self.blocks, self.epochs = 0, Counter(), [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.note(None if func.is_view else func.overloadpacket.__name__)
        return func(*args, **kwargs or {})

    def note(self, call: str | None) -> bool:
        if call and self.replays in COUNTED:
            self.calls[call] += 1
        return True

    def replay(self) -> None:
        self.note("graph launch")
        self.replays += 1
        if self.replays % BLOCK:
            return
        self.blocks.append(time.thread_time())
        if self.replays == COUNTED.start:
            self.__enter__()
        if self.replays == COUNTED.stop:
            self.__exit__(None, None, None)


def install(probe: Probe, lanes: int) -> None:
    """Gives `torch.cpu` the calls of `torch.cuda`."""
    from orchestrator import cuda
    from orchestrator.launch.width import Width
    from orchestrator.training import gpus, graphs, hardware, snapshots

    def nothing(*_, **__):
        return None

    class Graph:
        replay, pool = probe.replay, nothing

    class Event:
        def record(self):
            probe.note("event record")

        def query(self):
            return probe.note("event query")

        synchronize = nothing

    class Default:
        graphsafe_get_state = graphsafe_set_state = nothing

    calls = {"CUDAGraph": Graph, "Event": Event, "default_generators": [Default()]}
    calls |= dict.fromkeys(["graph", "stream"], lambda *_, **__: nullcontext())
    calls |= dict.fromkeys(["Stream", "set_rng_state", "empty_cache"], nothing)
    calls |= dict.fromkeys(["reset_peak_memory_stats", "set_per_process_memory_fraction"], nothing)
    zeros = ["current_device", "memory_allocated", "memory_reserved", "max_memory_allocated"]
    calls |= dict.fromkeys(zeros, lambda *_: 0)
    calls |= {
        "mem_get_info": lambda _: (80 << 30, 80 << 30),
        "get_rng_state": lambda _: torch.ones(1),
    }
    vars(torch.cpu).update(calls, get_per_process_memory_fraction=lambda *_: 1)
    torch.Tensor.is_cpu, cuda.Generator, Width.lanes = False, lambda _: torch.Generator(), lanes
    gpus.usable_gpus, gpus.gpu_type, hardware.gpu_type = lambda: 1, lambda: "cpu", lambda: "cpu"
    # A graph that does nothing could not prove itself.
    graphs.are_equal = snapshots.are_equal = lambda *_: True


def measure(lanes: int, profiles: bool) -> list[str]:
    from orchestrator.cli.main import main
    from orchestrator.training.trainer import Trainer

    install(probe := Probe(), lanes)
    train_epoch, profile = Trainer.train_epoch, cProfile.Profile()

    def noting(trainer, epoch, past):
        """What stays is the moment at which the last lane begins the epoch."""
        probe.epochs[epoch] = np.array([probe.replays, time.thread_time(), time.process_time()])
        if profiles:
            profile.enable() if 2 < epoch < EPOCHS else profile.disable()
        return train_epoch(trainer, epoch, past)

    Trainer.train_epoch = noting
    words = ["+exp=cifar", "data=arrays", "data.path=../images.npz", "launcher=local"]
    words += ["data.augment={flip:true,crop:2}", f"train.epochs={EPOCHS}", "resources.cpus=1"]
    with redirect_stdout(sys.stderr):
        if status := main([*words, "-m", f"seed=range({lanes})"] if lanes > 1 else words):
            sys.exit(status)
        if profiles:
            pstats.Stats(profile).sort_stats("tottime").print_stats(25)
    first, last = probe.epochs[2], probe.epochs[EPOCHS]
    replays, thread, process = last - first
    steps = replays * STEPS / (STEPS + VALIDATION_BATCHES)
    blocks = np.diff(probe.blocks[int(first[0]) // BLOCK : int(last[0]) // BLOCK])
    seconds = statistics.median(blocks) / BLOCK, thread / steps, process / steps
    each_step = {name: count / len(COUNTED) for name, count in probe.calls.most_common()}
    calls = ", ".join(f"{count:.0f} {name}" for name, count in each_step.items() if count >= 0.5)
    calls += f", {sum(count for count in each_step.values() if count < 0.5):.1f} others"
    return [str(lanes), *(f"{1e6 * each:.0f}" for each in seconds), calls]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--profile", action="store_true", help="prints one, which slows the steps")
parser.add_argument("--lanes", type=int, nargs="+", default=[1, 8])
parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()
if options.child:
    print(json.dumps(measure(options.lanes[0], options.profile)))
    sys.exit()

with tempfile.TemporaryDirectory() as folder:
    arrays, rows = {}, []
    for split, count in (("train", STEPS * 128), ("val", VALIDATION_BATCHES * 256)):
        images = np.random.default_rng(count).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        arrays |= {f"x_{split}": images, f"y_{split}": np.arange(count) % 10}
    np.savez(Path(folder, "images.npz"), **arrays)
    for lanes in options.lanes:
        done = subprocess.run(
            [
                sys.executable,
                Path(__file__).resolve(),
                *sys.argv[1:],
                "--child",
                f"--lanes={lanes}",
            ],
            cwd=tempfile.mkdtemp(dir=folder),
            env=os.environ | {"ORCHESTRATOR_CACHE": f"{folder}/cache"},
            stdout=subprocess.PIPE,
            check=True,
        )
        rows.append(json.loads(done.stdout.splitlines()[-1]))
times = ["µs a step", "With the epoch's other work", "With the thread that saves"]
print_table(["Lanes", *times, "CUDA calls a step"], rows)
