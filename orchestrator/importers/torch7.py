"""Imports a Torch7 model, with the settings of the launcher's run folder if it lies in one."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.errors import BadInput
from orchestrator.importers.imported import Imported, Importer, Model, Source
from orchestrator.importers.torch7_file import Instance, Table, Tensor, is_torch7, read_torch7
from orchestrator.importers.torch7_layers import POINTWISE, window_of
from orchestrator.importers.torch7_module import Flow, Module, Signal, flow_of, shape_of
from orchestrator.importers.torch7_network import IDLE, WRAPPERS, convert, is_known, modules_in
from orchestrator.nets.shapes import Shape, describe
from orchestrator.surgery.specs import chain
from orchestrator.trees import Tree, assign

MODEL_FILE, _CONFIG_FILE = "model.bin", "config.bin"
_COUNTS = {
    "seed": "seed",
    "max_epoch": "train.epochs",
    "train_batch": "train.batch_size",
    "test_batch": "train.eval_batch_size",
}
# Modules that share weights each get a copy, so a small file could ask for any amount of memory.
_MAX_VALUES_PER_BYTE = 16


def _read(source: Source) -> Imported:
    value = read_torch7(source.content, source.path)
    try:
        imported = _network(_root(value), source)
    except BadInput as error:
        raise BadInput(f"{source.path}: {error}") from None
    config = source.path.with_name(_CONFIG_FILE)
    if source.path.name != MODEL_FILE or not config.is_file():
        return imported
    try:
        return replace(imported, settings=_settings(config))
    except BadInput as error:
        return replace(imported, warnings=[*imported.warnings, f"Settings were skipped: {error}"])


def _root(value: Any) -> Module:
    """The module itself, or the only one in a table such as {model = net, epoch = 9}."""
    values = value.values() if isinstance(value, Table) else [value]
    modules = [Module(item) for item in values if isinstance(item, Instance)]
    models = [module for module in modules if not module.name.endswith("Criterion")]
    if len(models) != 1:
        raise BadInput(f"it should hold one Torch7 network, but holds {len(models)}.")
    return models[0]


def _network(root: Module, source: Source) -> Imported:
    modules = modules_in(root)
    unknown = {module.name: module for module in reversed(modules) if not is_known(module)}
    if unknown:
        first_uses = [f"\n  {module}" for module in modules if module in unknown.values()]
        raise BadInput(f"it has classes that cannot be imported:{''.join(first_uses[:20])}")
    weights = [module.get("weight") for module in modules if module.has("weight")]
    if sum(math.prod(w.sizes) for w in weights) > _MAX_VALUES_PER_BYTE * len(source.content):
        raise BadInput("it claims far more weights than a file of its size can hold.")

    warnings = [
        f"{module} also dropped units in evaluation. Here it does so only in training."
        for module in modules
        if module.flag("stochastic_inference")
    ]
    if len({(id(weight.storage), weight.offset) for weight in weights}) < len(weights):
        warnings.append("Layers that shared weights each have a copy, so training parts them.")
    return Imported({"model": _model(root, source)}, warnings)


def _model(root: Module, source: Source) -> Model:
    readings: list[Flow] = _saved_inputs(root)
    if source.input_shape is not None:
        # The last input also tells whether the network was written for batches.
        as_saved = [flow for flow in readings if shape_of(flow) == source.input_shape]
        readings = as_saved + [flow_of(source.input_shape, batched) for batched in (True, False)]
    problems = []
    for flow in readings:
        try:
            return Model(chain(convert(root, flow)[0]), shape_of(flow))
        except BadInput as problem:
            problems.append(f"with the input shape {describe(shape_of(flow))}, {problem}")
    if source.input_shape is not None:
        raise BadInput(problems[0])
    raise BadInput(
        "it does not tell the shape of its input. Give one example's, such as --input-shape "
        "3,32,32, and repeat the flag for several inputs."
        + (f"\nIts saved buffers did not fit: {problems[0]}" if problems else "")
    )


def _saved_inputs(root: Module) -> list[Flow]:
    """The last input, as the buffers of its pass show it: read as a batch, then as one example."""
    shape = _last_input(root)
    readings = [] if shape is None else [_reading(shape, batched) for batched in (True, False)]
    return [reading for reading in readings if reading is not None]


def _reading(shape: Shape, batched: bool) -> "Flow | None":
    if not isinstance(shape, list):
        dims = shape[batched:]
        return Signal(dims, batched) if dims and min(dims) > 0 else None
    parts = [reading for part in shape if (reading := _reading(part, batched))]
    return parts if len(parts) == len(shape) else None


def _buffer(value: Any, nested: bool = True) -> "Shape | None":
    if isinstance(value, Table) and nested:
        return _all([_buffer(part, nested=False) for part in value.sequence() or []])
    return value.sizes or None if isinstance(value, Tensor) else None


def _all(shapes: "list[Shape | None]") -> "Shape | None":
    return [shape for shape in shapes if shape] if shapes and all(shapes) else None


def _last_input(module: Module) -> "Shape | None":
    """With its batch axis, if it had one."""
    kind, children, output = module.kind, module.children(), _buffer(module.get("output"))
    if gradient := _buffer(module.get("gradInput")):
        return gradient
    if kind in POINTWISE or kind in IDLE:
        return output
    if kind == "Linear" and module.has("weight"):
        leading = output[:-1] if isinstance(output, tuple) else (1,)
        return (*leading, module.get("weight").sizes[-1])
    if kind == "ParallelTable":
        return _all([_last_input(child) for child in children])
    if kind == "Parallel" and children and isinstance(piece := _last_input(children[0]), tuple):
        axis = module.integer("inputDimension") - 1
        return (*piece[:axis], len(children), *piece[axis:])
    if kind in ("Sequential", *WRAPPERS):
        for child in children:
            # A layer that keeps the shape can leave the answer to the next.
            if (shape := _last_input(child)) or child.kind not in (*POINTWISE, *IDLE):
                return shape
    if kind in ("ConcatTable", "Concat"):
        return next(filter(None, map(_last_input, children)), None)
    if isinstance(output, tuple) and len(output) > 2:
        return _before_window(module, output)
    return None


def _before_window(module: Module, output: tuple[int, ...]) -> "Shape | None":
    if module.get("iwidth") is not None:
        return (*output[:-2], module.integer("iheight"), module.integer("iwidth"))
    if module.kind not in ("SpatialConvolution", "SpatialConvolutionMM"):
        return None
    window = window_of(module)
    # With a larger stride, several inputs give the same output.
    if (window["dw"], window["dh"]) != (1, 1):
        return None
    height = output[-2] + window["kh"] - 1 - 2 * window["ph"]
    width = output[-1] + window["kw"] - 1 - 2 * window["pw"]
    return (*output[:-3], module.integer("nInputPlane"), height, width)


def _settings(path: Path) -> Tree:
    if not isinstance(table := read_torch7(path.read_bytes(), path), Table):
        raise BadInput(f"{path} should hold one table.")
    numbers = {k: v for k, v in table.items() if isinstance(v, float) and 0 < v < 2**53}
    settings: Tree = {"optim": {"name": "sgd", "lr": numbers["lr"]}} if "lr" in numbers else {}
    for old, new in _COUNTS.items():
        if old in numbers:
            assign(settings, new, math.ceil(numbers[old]))
    return settings


IMPORTER = Importer("torch7", is_torch7, _read)
