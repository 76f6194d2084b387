"""A sweep of digits trials, as whole processes: orchestrator against peers A, B and C."""

import argparse
from pathlib import Path

from peers.harness import ORCHESTRATOR, alternate, median_seconds, peer, print_table

from orchestrator.tracking.connection import connect
from orchestrator.tracking.target import Target

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=128)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--against", default="off,A,B,C", help="which others to run")
options = parser.parse_args()

ours = [*ORCHESTRATOR, "-m", "+exp=digits", "train.epochs=5", f"sweep.trials={options.trials}"]
ours.append("optim.lr=tag(log,interval(1e-3,0.1))")
others = {
    "off": ("orchestrator, `sweep.fuse=off`", [*ours, "sweep.fuse=off"]),
    "A": ("A: Tune and `MLflowLoggerCallback`", peer("tune_with_mlflow", options.trials)),
    "B": ("B: a plain loop with MLflow", peer("plain_loop", options.trials)),
    "C": ("C: Lightning with MLflow", peer("lightning_loop", options.trials)),
}
commands = {"orchestrator": ours} | dict(others[key] for key in options.against.split(",") if key)


def empty_store(folder: Path) -> None:
    """Nobody pays for MLflow's migrations."""
    connect(Target(folder / "outputs"))


results = alternate(commands, options.rounds, empty_store)
print_table(
    [f"{options.trials:,} trials", "Seconds", "ms per trial", "Against ours", "Driver's peak MB"],
    [
        [
            name,
            f"{median_seconds(runs):.1f}",
            f"{1000 * median_seconds(runs) / options.trials:.0f}",
            f"{median_seconds(runs) / median_seconds(results['orchestrator']):.2f}x",
            f"{max(run.peak_megabytes for run in runs):.0f}",
        ]
        for name, runs in results.items()
    ],
)
