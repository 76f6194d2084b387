"""A sweep of short commands, as whole processes: orchestrator against a shell loop and Optuna."""

import argparse
import os

from peers.harness import ORCHESTRATOR, alternate, median_seconds, peer, print_table

from orchestrator.tracking.connection import connect
from orchestrator.tracking.target import Target

SCRIPT = 'sleep 0.2; echo "loss $0"'

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=100)
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()
trials, cores = options.trials, len(os.sched_getaffinity(0))


def ours(*settings):
    sweep = ["-m", f"x=range(0,{trials})", "resources.cpus=1", *settings]
    return [*ORCHESTRATOR, *sweep, "--metric", r"loss=loss (\S+)", "--", "sh", "-c", SCRIPT, "{x}"]


def shell_loop(at_once):
    return ["sh", "-c", f'seq {trials} | xargs -n 1 -P {at_once} sh -c "$0"', SCRIPT]


for at_once, launcher in ((1, "local"), (cores, "ray")):
    commands = {
        "A shell loop": shell_loop(at_once),
        f"orchestrator, `launcher={launcher}`": ours(f"launcher={launcher}"),
        "Optuna with subprocesses": peer("optuna_commands", trials, at_once, SCRIPT),
    }
    results = alternate(commands, options.rounds, lambda place: connect(Target(place / "outputs")))
    loop = median_seconds(results["A shell loop"])
    print_table(
        [f"{trials} commands, {at_once} at a time", "Seconds", "Against the loop"],
        [
            [name, f"{median_seconds(runs):.1f}", f"{median_seconds(runs) / loop:.2f}x"]
            for name, runs in results.items()
        ],
    )
