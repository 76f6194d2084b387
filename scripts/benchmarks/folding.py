"""Inference speed of the CIFAR networks with and without their batch norms folded.

python scripts/benchmarks/folding.py [RUN_OR_CHECKPOINT_FOLDER]

With a folder, its model is timed too. The others have random weights, which take the same time.
"""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import onnxruntime
import torch
import yaml

from orchestrator.api.exporting import export_model
from orchestrator.api.results import model_checkpoint
from orchestrator.nets.network import ModelConfig
from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.store.lookup import Store
from orchestrator.trainables.builtin.build import load_network

MODELS = Path(__file__).resolve().parents[2] / "conf" / "model"
SHAPE, CLASSES = (3, 32, 32), 10
BATCH_SIZES = (1, 32)
SECONDS_PER_ROW = 6


def untrained(name: str, folder: Path) -> Checkpoint:
    model = yaml.safe_load((MODELS / f"{name}.yaml").read_text())
    weights = ModelConfig.parse(model).build(SHAPE, CLASSES).module.state_dict()
    manifest = Manifest(config={"model": model}, data={"input_shape": [*SHAPE]}, auto_size=CLASSES)
    return Checkpoint.save(folder / name, manifest, weights)


def median_milliseconds(calls: list) -> list[float]:
    """The calls take turns, so that drift in the machine's speed hits all alike."""
    times = [[] for _ in calls]
    end = time.perf_counter() + SECONDS_PER_ROW
    while len(times[0]) < 5 or time.perf_counter() < end:
        for call, taken in zip(calls, times, strict=True):
            call()  # Brings its weights back into the cache.
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken) for taken in times]


def print_rows(name: str, source: Checkpoint, folder: Path) -> None:
    folded = export_model(source, folder / f"{name}-folded", fold_bn=True).output
    onnx = export_model(source, folder / f"{name}.onnx", "onnx", fold_bn=True).output
    networks = [load_network(checkpoint) for checkpoint in (source, Checkpoint.open(folded))]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx, options)
    for size in BATCH_SIZES:
        x = torch.randn(size, *networks[0].input_shape)
        calls = [partial(network.module, x) for network in networks]
        with torch.inference_mode():
            plain, fast, runtime = median_milliseconds(
                [*calls, partial(session.run, None, {"input": x.numpy()})]
            )
        print(
            f"| {name} | {size} | {plain:.2f} | {fast:.2f} | {plain / fast:.2f}x "
            f"| {runtime:.2f} | {plain / runtime:.2f}x |",
            flush=True,
        )


def main() -> None:
    torch.set_num_threads(1)
    print("Milliseconds per batch, on one thread.\n")
    print("| Model | Batch | As trained | Folded | Speed-up | Folded, ONNX Runtime | Speed-up |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for reference in sys.argv[1:2]:
            print_rows("given", model_checkpoint(Store(Path("outputs")).find(reference)), folder)
        for name in ("convnet", "resnet18"):
            print_rows(name, untrained(name, folder), folder)


if __name__ == "__main__":
    main()
