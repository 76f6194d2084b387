"""`predict`: a stored model on new inputs."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.api.destinations import write_output
from orchestrator.data.image_files import images_under
from orchestrator.data.preprocessing import Inputs
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import describe
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.sweeps.analysis.report.spreadsheet import to_csv
from orchestrator.tasks.classification import scorer
from orchestrator.trainables.builtin.build import data_info, load_network

_BATCH_SIZE = 256


class Predictor:
    """A checkpoint's model and preprocessing, loaded once.

    Inputs are a path, an array, a tensor or a data frame; a list of paths; or, for a network with
    several inputs, a list with an array for each.
    """

    def __init__(self, checkpoint: Checkpoint, extrapolate: bool = False) -> None:
        self.network, self.info = load_network(checkpoint), data_info(checkpoint)
        if extrapolate:
            inputs = self.info.preprocessing.extrapolating()
            self.info = self.info.model_copy(update={"preprocessing": inputs})
        task = checkpoint.manifest.config.get("task", {})
        if not isinstance(task, dict):
            raise BadInput(f"{checkpoint.path}: task should be a mapping, found {task!r}.")
        classifies = task.get("name", "classification") in ("classification", "auto")
        if isinstance(shape := self.network.output_shape, list):
            raise BadInput(
                f"The model gives a list of outputs, {describe(shape)}, and predict takes one."
            )
        self._scores_classes = len(shape) == 1 and classifies
        if self._scores_classes and (classes := self.info.classes) and shape != (len(classes),):
            raise BadInput(
                f"{checkpoint.path}: data.classes has {len(classes)} name(s), but the model's "
                f"output is {describe(shape)}. Restore manifest.json from a copy."
            )

    def outputs(self, inputs: Any) -> NDArray[Any]:
        """Each example's output: a regression's in the label's units, a chance, or scores."""
        outputs = self.info.preprocessing.outputs(self.network.module, self._read(inputs))
        return outputs.contiguous().numpy()

    def rows(self, inputs: Any, top_k: int = 5) -> list[dict[str, object]]:
        """For each example, the likeliest labels and their probabilities, or else its values."""
        preprocessing, model = self.info.preprocessing, self.network.module
        if not (preprocessing.gives_values or self._scores_classes):
            raise BadInput("--output: this model gives no class scores. Use a .npy file.")
        examples = self._read(inputs)
        if preprocessing.gives_values:
            rows = preprocessing.output_rows(preprocessing.outputs(model, examples))
            return [{"input": name, **row} for name, row in zip(examples.names, rows, strict=True)]
        return _top_labels(examples.fed_to(scorer(model)), examples.names, self.info.classes, top_k)

    def _read(self, inputs: Any) -> Inputs:
        preprocessing, shape = self.info.preprocessing, self.info.shape
        given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        if not given:
            raise BadInput("There are no inputs to predict from.")
        if preprocessing.names_files(inputs):
            files = _expanded([Path(item).expanduser() for item in given])
            return preprocessing.read(files, shape, _BATCH_SIZE)
        values = given if isinstance(shape, list) else [inputs]
        return preprocessing.take(values, shape, _BATCH_SIZE)


class TextPredictor(Predictor):
    """The output for a prompt is the likeliest text after it."""

    def outputs(self, inputs: Any) -> NDArray[Any]:
        return np.array([row["answer"] for row in self.rows(inputs)])

    def rows(self, inputs: Any, top_k: int = 5) -> list[dict[str, object]]:
        answerer, prompts = (
            self.info.preprocessing.answerer(self.network.module),
            self._read(inputs),
        )
        answers = map(answerer.answer, prompts.batches)
        return [
            {"input": name, "answer": answer, "cut_off": is_cut}
            for name, (answer, is_cut) in zip(prompts.names, answers, strict=True)
        ]


def load_predictor(checkpoint: Checkpoint, extrapolate: bool = False) -> Predictor:
    texts = data_info(checkpoint).preprocessing.PREDICTS_TEXT
    return TextPredictor(checkpoint) if texts else Predictor(checkpoint, extrapolate)


def predict_to_file(
    checkpoint: Checkpoint,
    inputs: Sequence[Path],
    output: Path,
    top_k: int,
    extrapolate: bool = False,
) -> int:
    """Writes the network's output (.npy) or its top labels (.csv). Returns how many examples."""
    if output.suffix.lower() not in (".csv", ".npy") or output.is_dir():
        raise BadInput(f"--output: {output} should end in .npy (outputs) or .csv (top labels).")
    if output.resolve() in [path.resolve() for path in inputs]:
        raise BadInput(f"--output: {output} is also an input. Choose another name.")
    predictor = load_predictor(checkpoint, extrapolate)
    if output.suffix.lower() == ".csv":
        rows = predictor.rows(list(inputs), top_k)
        count, content = len(rows), to_csv(rows).encode()
    else:
        outputs, buffer = predictor.outputs(list(inputs)), io.BytesIO()
        np.save(buffer, outputs)
        count, content = len(outputs), buffer.getvalue()
    write_output(output, content)
    return count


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


def _top_labels(
    scores: Tensor, names: list[str], classes: list[str] | None, top_k: int
) -> list[dict[str, object]]:
    top = scores.softmax(1).topk(min(top_k, scores.shape[1]))
    rows: list[dict[str, object]] = [{"input": name} for name in names]
    for row, chances, numbers in zip(rows, top.values.tolist(), top.indices.tolist(), strict=True):
        for place, (chance, number) in enumerate(zip(chances, numbers, strict=True), 1):
            row[f"label_{place}"] = classes[number] if classes else number
            row[f"probability_{place}"] = round(chance, 6)
    return rows
