"""Training throughput on the cifar network: orchestrator against peers D and E.

The images are random, since their content does not change the work.
"""

import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
from peers.harness import ORCHESTRATOR, Measured, alternate, peer, print_table

IMAGES, EPOCHS, ROUNDS = 5120, 2, 3


def images_per_second(run: Measured) -> float:
    printed = json.loads(run.stdout)
    return printed if isinstance(printed, float) else printed["metrics"]["samples_per_second"]


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "images.npz")
    x = np.random.default_rng(0).integers(256, size=(IMAGES, 32, 32, 3), dtype=np.uint8)
    y = np.arange(IMAGES) % 10
    np.savez(path, x_train=x, y_train=y, x_val=x[:10], y_val=y[:10])
    ours = [*ORCHESTRATOR, "+exp=cifar", "data=arrays", f"data.path={path}", "--json"]
    # The lowest rate is the last epoch's, which makes its figures the reported ones.
    ours += ["data.augment={flip:true,crop:2}", f"train.epochs={EPOCHS}"]
    ours += ["objective.metric=lr", "objective.mode=min"]
    commands = {
        "orchestrator": ours,
        "D: `DataLoader`, augmenting each image": peer("cifar_loops", "loader", path, EPOCHS),
        "E: a bare channels-last loop": peer("cifar_loops", "bare", path, EPOCHS),
    }
    results = alternate(commands, ROUNDS)

speeds = {name: statistics.median(map(images_per_second, runs)) for name, runs in results.items()}
print_table(
    ["Training", "Images per second", "Ours against it"],
    [[name, f"{v:,.0f}", f"{speeds['orchestrator'] / v:.2f}x"] for name, v in speeds.items()],
)
