"""`predict`: a stored model on new inputs."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.image_files import images_under
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import describe
from orchestrator.reporting.spreadsheet import to_csv
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import replace_file
from orchestrator.training.classification import scorer
from orchestrator.trial.build import data_info, load_network

_BATCH_SIZE = 256


def predict_to_file(
    checkpoint: Checkpoint, inputs: Sequence[Path], output: Path, top_k: int
) -> int:
    """Writes the network's output (.npy) or its top labels (.csv). Returns how many examples."""
    wants_labels = output.suffix.lower() == ".csv"
    if not wants_labels and output.suffix.lower() != ".npy":
        raise BadInput(f"--output: {output} should end in .npy (outputs) or .csv (top labels).")
    if output.resolve() in [path.resolve() for path in inputs]:
        raise BadInput(f"--output: {output} is also an input. Choose another name.")
    network, info = load_network(checkpoint), data_info(checkpoint)
    shape = network.output_shape
    if isinstance(shape, list):
        raise BadInput(
            f"The model gives a list of outputs, {describe(shape)}, and a file takes one."
        )
    task = checkpoint.manifest.config.get("task", {}).get("name", "classification")
    if wants_labels and (len(shape) != 1 or task != "classification"):
        raise BadInput(f"--output: this model gives no class scores. Use {output.stem}.npy.")

    batches = info.preprocessing.read(_expanded(inputs), info.shape, _BATCH_SIZE)
    model = scorer(network.module) if wants_labels else network.module
    with torch.no_grad():
        outputs = torch.cat([model(batch) for batch in batches.batches])
    output.parent.mkdir(parents=True, exist_ok=True)
    if wants_labels:
        replace_file(output, _top_labels(outputs, batches.names, info.classes, top_k).encode())
    else:
        buffer = io.BytesIO()
        np.save(buffer, outputs.contiguous().numpy())
        replace_file(output, buffer.getvalue())
    return len(outputs)


def _expanded(inputs: Sequence[Path]) -> list[Path]:
    """A folder stands for the images under it."""
    files = []
    for path in inputs:
        if not path.exists():
            raise BadInput(f"--input: {path} does not exist.")
        if not (found := images_under(path) if path.is_dir() else [path]):
            raise BadInput(f"--input: {path} holds no images.")
        files += found
    return files


def _top_labels(scores: Tensor, names: list[str], classes: list[str] | None, top_k: int) -> str:
    top = scores.softmax(1).topk(min(top_k, scores.shape[1]))
    rows = []
    for name, chances, numbers in zip(
        names, top.values.tolist(), top.indices.tolist(), strict=True
    ):
        row: dict[str, object] = {"input": name}
        for place, (chance, number) in enumerate(zip(chances, numbers, strict=True), 1):
            row[f"label_{place}"] = classes[number] if classes else number
            row[f"probability_{place}"] = round(chance, 6)
        rows.append(row)
    return to_csv(rows)
