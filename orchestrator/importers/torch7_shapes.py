"""Reads a network's input shape off the buffers that its last forward and backward pass left."""

from typing import Any

from orchestrator.importers.torch7_file import Table, Tensor
from orchestrator.importers.torch7_layers import POINTWISE
from orchestrator.importers.torch7_module import Flow, Module, Signal
from orchestrator.importers.torch7_network import IDLE, WRAPPERS
from orchestrator.nets.shapes import Shape


def saved_inputs(root: Module) -> list[Flow]:
    """The ways to read the last input: as a batch, then as one example."""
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
    # With a larger stride, several inputs give the same output.
    if (module.integer("dW", 1), module.integer("dH", 1)) != (1, 1):
        return None
    padding = module.integer("padding", 0)
    height, width = (
        side + module.integer(f"k{axis}") - 1 - 2 * (padding or module.integer(f"pad{axis}", 0))
        for side, axis in zip(output[-2:], "HW", strict=True)
    )
    return (*output[:-3], module.integer("nInputPlane"), height, width)
