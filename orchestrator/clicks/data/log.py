"""Click logs: Criteo-style CSV or TSV, and MultiSlot text."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.clicks.data.layout import Layout, LayoutOptions
from orchestrator.clicks.data.lines import read_lines
from orchestrator.clicks.data.parsing import parse
from orchestrator.clicks.data.split import ClickLog, ClickSplit, Selection, slot_inputs
from orchestrator.clicks.layers import SlotInputs, without_sigmoid
from orchestrator.data.dataset import DATASETS, DataConfig, DataInfo, Dataset
from orchestrator.data.preprocessing import PREPROCESSINGS, Inputs, Preprocessing, Standardise
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.schema import Text

_BLOCKS_TO_FIT_ON = 64


@PREPROCESSINGS.register("clicks")
class ClickPreprocessing(Preprocessing):
    WHY_ONE_WORKER = (
        "sparse tables cannot be copied to every worker. Use "
        "engine=paramserver engine.workers={workers}."
    )

    name: str = "clicks"
    # Of the way in which cells become ids.
    version: Literal[1] = 1
    layout: Layout
    scale: Standardise

    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        blocks = [block for path in paths for block in parse(path, self.layout, labelled=False)]
        if not blocks:
            raise BadInput(f"--input: {paths[0]} has a header and no examples.")

        def batches() -> Iterator[SlotInputs]:
            for ids, sizes, floats, _ in blocks:
                cuts = np.arange(batch_size, len(sizes), batch_size)
                id_cuts = sizes.sum(1, dtype=np.intp).cumsum()[cuts - 1]
                parts = np.split(ids, id_cuts), np.split(sizes, cuts), np.split(floats, cuts)
                for part in zip(*parts, strict=True):
                    yield slot_inputs(*part, self.scale, torch.device("cpu"))

        count = sum(len(block.labels) for block in blocks)
        return Inputs([str(row) for row in range(count)], batches())

    def outputs(self, model: nn.Module, inputs: Inputs) -> Tensor:
        """The chance of a click, whether or not the network ends in a sigmoid."""
        return inputs.fed_to(without_sigmoid(model)).sigmoid()

    @property
    def gives_values(self) -> bool:
        return True

    def output_rows(self, outputs: Tensor) -> list[dict[str, float]]:
        return [{"probability": round(chance, 6)} for chance in outputs[:, 0].tolist()]


@DATASETS.register("clicks")
class ClickData(LayoutOptions, DataConfig):
    PREPROCESSING = ClickPreprocessing

    test_path: Text | None = None

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        if self.path is None:
            raise BadInput("data.path: give a click log, or a folder of them.")
        files = _files(self.path, "path")
        test_files = _files(self.test_path, "test_path") if self.test_path else None
        layout = self.layout_of(next(read_lines(files[0], self.encoding)))
        known = fitted and fitted.preprocessing
        if isinstance(known, ClickPreprocessing):
            layout = _in_known_order(layout, known.layout, files[0])
        log = ClickLog(files, layout)
        train, val = self._hold_out(log, layout)
        scale = known.scale if isinstance(known, ClickPreprocessing) else _fit_scale(log, train)
        test, fingerprint = None, log.fingerprint
        if test_files:
            test_log = ClickLog(test_files, layout)
            test = ClickSplit(test_log, Selection(len(test_log), limit=self.limit), scale)
            fingerprint = hashlib.sha256((fingerprint + test_log.fingerprint).encode()).hexdigest()
        info = DataInfo(
            input_shape=[[len(layout.slots)], [sum(layout.floats.values())]],
            preprocessing=ClickPreprocessing(layout=layout, scale=scale),
        )
        splits = ClickSplit(log, train, scale), ClickSplit(log, val, scale)
        return Dataset(info, *splits, test, fingerprint)

    def _hold_out(self, log: ClickLog, layout: Layout) -> tuple[Selection, Selection]:
        labels = log.arrays["labels"]
        if labels.min() == labels.max():
            raise BadInput(
                f"data.label: {layout.label} is {labels[0]} in every line of {self.path}. "
                "Name the column of clicks, or give its position from 0."
            )
        cut = max(self.val_fraction, 1 / len(log))
        train, val = (
            Selection(len(log), low, high, self.split_seed, self.limit)
            for low, high in ((cut, 1.0), (0.0, cut))
        )
        if not len(train):
            raise BadInput(
                f"data.val_fraction: holding out {self.val_fraction} of {len(log)} examples leaves "
                "none to train on. Lower it, or add data."
            )
        return train, val


def _files(given: str, key: str) -> list[Path]:
    path = Path(given)
    if not path.exists():
        raise BadInput(f"data.{key}: {path} does not exist.")
    if not path.is_dir():
        return [path]
    # Hadoop and Spark leave markers such as _SUCCESS, and empty parts.
    files = [file for file in sorted(path.glob("[!._]*")) if file.is_file() and file.stat().st_size]
    if not files:
        raise BadInput(f"data.{key}: {path} holds no click logs.")
    return files


def _in_known_order(found: Layout, known: Layout, path: Path) -> Layout:
    """With other columns, a trained model would silently meet only unknown ids."""

    def roles(layout: Layout) -> set[str]:
        kinds = {name: "count" if name in layout.counts else layout.format for name in layout.slots}
        kinds |= {name: f"{width} float" for name, width in layout.floats.items()}
        return {f"{name.casefold()} ({kind})" for name, kind in kinds.items()}

    if differing := sorted(roles(found) ^ roles(known)):
        raise BadInput(
            f"data: {path} does not have the columns that the model was trained on. They differ "
            f"in {', '.join(differing[:10])}. See data.columns and data.ignore."
        )
    spelling = {name.casefold(): name for name in (*known.slots, *known.floats)}
    columns = [spelling.get(name.casefold(), name) for name in found.columns]
    of_this_file = found.model_dump(include={"label", "header", "encoding"})
    return known.model_copy(update={"columns": columns, **of_this_file})


def _fit_scale(log: ClickLog, train: Selection) -> Standardise:
    if not log.arrays["floats"].size:
        return Standardise()
    blocks = range(0, train.blocks, max(train.blocks // _BLOCKS_TO_FIT_ON, 1))
    rows = np.concatenate([train.rows(block) for block in blocks])
    sample = np.ma.masked_invalid(log.arrays["floats"][rows].astype(np.float64))
    mean, std = sample.mean(0).filled(0), sample.std(0).filled(0)
    return Standardise(mean=mean.tolist(), std=np.where(std > 1e-12, std, 1.0).tolist())
