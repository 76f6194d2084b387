"""Training throughput on the cifar network: orchestrator against peers D and E.

The images are random, since their content does not change the work.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from peers.harness import ORCHESTRATOR, peer, print_table
from peers.turns import Player, take_turns

IMAGES, EPOCHS = 5120, 10
# These may have begun before the turns did, and MLflow's writer is still starting.
WARM_EPOCHS = 2


def training_spans(player: Player) -> list[list[float]]:
    printed = json.loads(player.output("out"))
    if isinstance(printed, list):
        return printed
    spans = []
    for line in map(json.loads, Path(printed["dir"], "metrics.jsonl").read_text().splitlines()):
        began = line["time"] - line["epoch_seconds"]
        spans.append([began, began + IMAGES / line["samples_per_second"]])
    return spans


def images_per_second(player: Player) -> float:
    spans = training_spans(player)[WARM_EPOCHS:]
    return IMAGES * len(spans) / sum(player.running_seconds(*span) for span in spans)


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "images.npz")
    x = np.random.default_rng(0).integers(256, size=(IMAGES, 32, 32, 3), dtype=np.uint8)
    y = np.arange(IMAGES) % 10
    np.savez(path, x_train=x, y_train=y, x_val=255 - x[:10], y_val=y[:10])
    ours = [*ORCHESTRATOR, "+exp=cifar", "data=arrays", f"data.path={path}", "--json"]
    ours += ["data.augment={flip:true,crop:2}", f"train.epochs={EPOCHS}"]
    commands = {
        "orchestrator": ours,
        # It takes about twice as long, and all should end together.
        "D: `DataLoader`, augmenting each image": peer("cifar_loops", "loader", path, EPOCHS // 2),
        "E: a bare channels-last loop": peer("cifar_loops", "bare", path, EPOCHS),
    }
    players = take_turns(commands, Path(folder), warm=" 1/")
    speeds = {name: images_per_second(player) for name, player in players.items()}

print_table(
    ["Training", "Images per second", "Ours against it"],
    [[name, f"{v:,.0f}", f"{speeds['orchestrator'] / v:.2f}x"] for name, v in speeds.items()],
)
