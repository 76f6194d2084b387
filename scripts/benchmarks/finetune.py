"""LoRA on Banking77, as whole processes: orchestrator against Hugging Face's Trainer."""

import argparse
import os
import sys
from pathlib import Path

from peers.harness import ORCHESTRATOR, alternate, median_seconds, peer, print_table

from orchestrator.pretrained.download import fetch
from orchestrator.tracking.connection import connect
from orchestrator.tracking.target import Target

RATES = "0.0002,0.0003,0.0005,0.0007,0.001,0.0015,0.002,0.003"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="the folder of Banking77's train.csv and test.csv")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--only", choices=["run", "sweep"])
parser.add_argument("--launcher", choices=["ray", "local"], default="ray")
parser.add_argument("--steps", type=int, default=200, help="of the single run")
parser.add_argument("--trial-steps", type=int, default=12)
options = parser.parse_args()
folder = (options.data or Path(os.getenv("ORCHESTRATOR_TEST_DATA", ""), "banking77")).absolute()
if not (folder / "train.csv").exists():
    print("Skipped: give Banking77's folder with --data.")
    sys.exit()

# From a folder, neither asks the hub for anything.
model = fetch(options.model, None, download=True)
ours = [*ORCHESTRATOR, "+exp=finetune_text", f"model.hub={model}", "data.val_fraction=0.02"]
ours += [f"data.path={folder}/train.csv", "data.text=text", "data.label=category"]
ours += [f"launcher={options.launcher}"]
steps, every, short = options.steps, min(options.steps, 50), options.trial_steps
contests = {
    "run": {
        "orchestrator": [
            *ours,
            f"data.test_path={folder}/test.csv",
            f"train.steps={steps}",
            f"train.eval_every={every}",
        ],
        "`Trainer`": peer("hf_trainer", folder, model, steps, every, 0.001),
    },
    "sweep": {
        "orchestrator": [
            *ours,
            "-m",
            f"optim.lr={RATES}",
            f"train.steps={short}",
            f"train.eval_every={short}",
        ],
        "`Trainer.hyperparameter_search`": peer("hf_trainer", folder, model, short, short, RATES),
    },
}

for contest in [options.only] if options.only else contests:
    results = alternate(
        contests[contest], options.rounds, lambda place: connect(Target(place / "outputs"))
    )
    print_table(
        [f"One {contest}", "Seconds", "Against ours", "Largest process, MB", "All processes, MB"],
        [
            [
                name,
                f"{median_seconds(runs):.1f}",
                f"{median_seconds(runs) / median_seconds(results['orchestrator']):.2f}x",
                f"{max(run.largest_megabytes for run in runs):.0f}",
                f"{max(run.total_megabytes for run in runs):.0f}",
            ]
            for name, runs in results.items()
        ],
    )
