"""Walks a Torch7 network, following one example's shape through its containers."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeAlias

import torch

from orchestrator.errors import BadInput
from orchestrator.importers.torch7_file import Instance
from orchestrator.importers.torch7_layers import CONVERTERS, Reshaped
from orchestrator.importers.torch7_module import Flow, Module, Signal, flow_of, shape_of
from orchestrator.nets.network import ModelConfig
from orchestrator.nets.shapes import describe
from orchestrator.surgery.specs import Part, chain, container, layer

Converted: TypeAlias = tuple[list[Part], Flow]
WRAPPERS = ("DataParallel", "DataParallelTable")
IDLE = ("Identity", "Contiguous", "Copy")
_MAX_MODULES, _MAX_DEPTH, _MAX_VALUES = 20_000, 40, 2**31


def modules_in(root: Module) -> list[Module]:
    """Every module that takes part, if the network is a tree of bearable size."""

    def walk(module: Module, above: tuple[Instance, ...]) -> Iterator[Module]:
        if module.instance in above:
            module.fail("it contains itself.")
        if len(above) > _MAX_DEPTH:
            raise BadInput(f"its containers nest over {_MAX_DEPTH} deep.")
        yield module
        # A wrapper's children are copies of one network, one for each GPU.
        for child in module.children()[: 1 if module.kind in WRAPPERS else None]:
            yield from walk(child, (*above, module.instance))

    if len(modules := list(islice(walk(root, ()), _MAX_MODULES + 1))) > _MAX_MODULES:
        raise BadInput(f"it has over {_MAX_MODULES:,} modules.")
    return modules


def is_known(module: Module) -> bool:
    return module.kind in CONVERTERS or module.kind in _STRUCTURAL


def convert(module: Module, flow: Flow) -> Converted:
    if module.kind in _STRUCTURAL:
        return _STRUCTURAL[module.kind](module, flow)
    signal = module.signal(flow)
    made = CONVERTERS[str(module.kind)](module, signal)
    if isinstance(made, Reshaped):
        return _fitted(module, made.parts, signal, made.batched)
    return _fitted(module, made, signal, signal.batched)


def _fitted(module: Module, parts: list[Part], flow: Flow, batched: bool) -> Converted:
    """Builds the layers without memory, for their output's shape and their weights' shapes."""
    shape, fitted = shape_of(flow), []
    for part in parts:
        try:
            with torch.device("meta"):
                network = ModelConfig.parse({"layers": [part.spec]}, "model").build(shape)
        except (BadInput, RuntimeError) as error:
            module.fail(str(error).removeprefix("model.layers.0").lstrip(".: "))
        weights = {}
        for key, needed in network.module.get_submodule("0").state_dict().items():
            if part.weights[key].numel() != needed.numel():
                module.fail(
                    f"its {key} is {describe(tuple(part.weights[key].shape))}, but the input "
                    f"{describe(shape)} needs {describe(tuple(needed.shape))}."
                )
            weights[key] = part.weights[key].reshape(needed.shape)
        shape = network.output_shape
        if not isinstance(shape, list) and math.prod(shape) > _MAX_VALUES:
            module.fail(f"its output for one example, {describe(shape)}, is too large.")
        fitted.append(Part(part.spec, weights))
    return fitted, flow_of(shape, batched)


def _in_order(modules: list[Module], flow: Flow) -> Converted:
    parts = []
    for module in modules:
        more, flow = convert(module, flow)
        parts += more
    return parts, flow


def _side_by_side(kind: str, branches: list[Converted]) -> Converted:
    whole = container(kind, [chain(parts) for parts, _ in branches])
    return [whole], [flow for _, flow in branches]


def _members(module: Module) -> list[Module]:
    return module.children() or module.fail("it holds no modules.")


def _overwrites(module: Module) -> tuple[list[Module], bool]:
    """The modules that work in place on this one's input, and whether its output is that input."""
    if module.kind in ("Identity", "Contiguous"):
        return [], True
    if module.kind in CONVERTERS and module.flag("inplace"):
        return [module], True
    found = []
    for child in module.children():
        more, same = _overwrites(child)
        found += more
        if module.kind == "Sequential" and not same:
            return found, False
    if module.kind in ("ConcatTable", "Concat"):
        return found, False
    return (found, True) if module.kind == "Sequential" else ([], False)


def _concat_table(module: Module, flow: Flow) -> Converted:
    """In Torch7, a branch that begins in place changes the input of the other branches."""
    members = _members(module)
    effects = [_overwrites(member) for member in members]
    branches = []
    done: list[Module] = []
    for index, (member, (own, same)) in enumerate(zip(members, effects, strict=True)):
        later = [step for steps, _ in effects[index + 1 :] for step in steps] if same else []
        branches.append(_in_order([*done, member, *later], flow))
        done += own
    return _side_by_side("branch", branches)


def _parallel_table(module: Module, flow: Flow) -> Converted:
    members = _members(module)
    if not isinstance(flow, list) or len(flow) != len(members):
        module.fail(f"needs {len(members)} inputs, but {describe(shape_of(flow))} came in.")
    return _side_by_side("parallel", list(map(convert, members, flow)))


def _signals(module: Module, flow: Flow) -> list[Signal]:
    if not isinstance(flow, list):
        module.fail(f"needs a list of inputs, but {describe(flow.dims)} came in.")
    return [module.signal(part) for part in flow]


def _joined(module: Module, before: Converted, dimension: int) -> Converted:
    parts, flow = before
    first = _signals(module, flow)[0]
    join = layer("join", axis=module.axis(dimension, first))
    joined, flow = _fitted(module, [join], flow, first.batched)
    return parts + joined, flow


def _join_table(module: Module, flow: Flow) -> Converted:
    dimension, first = module.integer("dimension"), _signals(module, flow)[0]
    skips_batch = dimension > 0 and module.integer("nInputDims", -1) == first.rank - 1
    return _joined(module, ([], flow), dimension + skips_batch)


def _parallel(module: Module, flow: Flow) -> Converted:
    """Member i takes slice i of the input, without the sliced axis."""
    signal, members = module.signal(flow), _members(module)
    axis = module.axis(module.integer("inputDimension"), signal)
    split = layer("recursive-split", axis=axis, spec=[1] * len(members))
    _fitted(module, [split], signal, signal.batched)
    piece = Signal(signal.dims[: axis - 1] + signal.dims[axis:] or (1,), signal.batched)
    squeeze = layer("reshape", shape=list(piece.dims))
    branches = [convert(member, piece) for member in members]
    parts, flow = _side_by_side("parallel", [([squeeze, *some], out) for some, out in branches])
    return _joined(module, ([split, *parts], flow), module.integer("outputDimension"))


_STRUCTURAL: dict[str | None, Callable[[Module, Flow], Converted]] = {
    "Sequential": lambda module, flow: _in_order(module.children(), flow),
    "ConcatTable": _concat_table,
    "ParallelTable": _parallel_table,
    "Parallel": _parallel,
    "JoinTable": _join_table,
    "Concat": lambda module, flow: _joined(
        module, _concat_table(module, flow), module.integer("dimension")
    ),
    "CAddTable": lambda module, flow: _fitted(
        module, [layer("addtable")], flow, _signals(module, flow)[0].batched
    ),
    **dict.fromkeys(WRAPPERS, lambda module, flow: convert(_members(module)[0], flow)),
    **dict.fromkeys(IDLE, lambda _, flow: ([], flow)),
}
