"""A network as an ONNX or torch.export file with a free batch size, run again before it counts."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils._pytree import tree_map

from orchestrator.errors import BadInput
from orchestrator.surgery.agreement import tensors_in

# The metadata key in an ONNX file, and the extra file in a torch.export archive.
DESCRIPTION = "orchestrator.json"
# A file's content, and a function that runs that content, not the module that it came from.
Program: TypeAlias = tuple[bytes, Callable[[Any], Any]]


def to_pt2(model: nn.Module, example: Any, description: str) -> Program:
    file = io.BytesIO()
    with _explaining("pt2"):
        torch.export.save(_traced(model, example), file, extra_files={DESCRIPTION: description})
        module = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), _explaining("pt2")(module.__call__)


def to_onnx(model: nn.Module, example: Any, description: str) -> Program:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise BadInput("--format onnx needs an extra: pip install 'orchestrator[onnx]'.")
    import onnxruntime

    inputs = _numbered("input", example)
    with _explaining("onnx"):
        exported = torch.onnx.export(
            _traced(model, example),
            input_names=inputs,
            output_names=_numbered("output", model(example)),
            dynamic_shapes=(tree_map(lambda _: {0: "batch"}, example),),
            dynamo=True,
            verbose=False,
        )
        assert exported is not None
        for node in exported.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with this machine's paths.
        exported.model.metadata_props[DESCRIPTION] = description
        content = exported.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    @_explaining("onnx")
    def run(batch: Any) -> Any:
        feed = dict(zip(inputs, (tensor.numpy() for tensor in tensors_in(batch)), strict=True))
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return content, run


def _numbered(word: str, value: Any) -> list[str]:
    count = len(list(tensors_in(value)))
    return [word] if count == 1 else [f"{word}_{number}" for number in range(count)]


def _traced(model: nn.Module, example: Any) -> torch.export.ExportedProgram:
    for part in model.modules():
        if reason := getattr(part, "why_untraceable", None):
            raise ValueError(reason)
    # A named Dim would also refuse conditions that always hold but that PyTorch cannot prove.
    batch = torch.export.Dim.DYNAMIC
    return torch.export.export(
        model, (example,), dynamic_shapes=(tree_map(lambda _: {0: batch}, example),)
    )


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    """The exporters log pages about their own workings, and fail with any kind of exception."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise BadInput(
            f"--format {name}: this model cannot be exported that way ({reason}). "
            "The checkpoint format takes any model."
        ) from None
    finally:
        logging.disable(logging.NOTSET)
