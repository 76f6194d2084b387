"""`recurrent`: a step network, written in the spec language, that runs over time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, TypeVar

import torch
from pydantic import AfterValidator, Field, model_validator
from torch import Tensor, nn

from orchestrator.errors import suggest
from orchestrator.nets.memory import recall, remember
from orchestrator.nets.scanning import Role, Scan, require_lengths
from orchestrator.nets.shapes import Dims, Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Site, Spec
from orchestrator.nets.step_program import Slots, StepProgram
from orchestrator.schema import Config, Count

LENGTHS = "lengths"
T = TypeVar("T")


def _require_names(given: Any) -> Any:
    if isinstance(given, list) and given:
        return [_require_names(part) for part in given]
    if not (isinstance(given, str) and given.isidentifier()):
        raise ValueError(f"should be a name such as h, or a list of names, found {given!r}.")
    return given


Names = Annotated[str | list[str], AfterValidator(_require_names)]
NestedNames = Annotated[Any, AfterValidator(_require_names)]


def _listed(given: T | list[T]) -> list[T]:
    return given if isinstance(given, list) else [given]


def _looked_up(names: Any, find: Callable[[str], Any]) -> Any:
    return [_looked_up(name, find) for name in names] if isinstance(names, list) else find(names)


class State(Config):
    size: Count | Annotated[list[Count], Field(min_length=1)]
    init: Literal["zero", "learned", "given"] = "zero"

    @model_validator(mode="before")
    @classmethod
    def _size_alone(cls, given: Any) -> Any:
        return {"size": given} if isinstance(given, int | list) else given

    @property
    def dims(self) -> Dims:
        return tuple(_listed(self.size))


class Assignment(Config):
    source: NestedNames = Field(alias="from")
    to: Names
    layers: list[Spec] = []


class InitialState(nn.Module):
    value: Tensor

    def __init__(self, state: State) -> None:
        super().__init__()
        if state.init == "learned":
            self.value = nn.Parameter(torch.zeros(state.dims))
        else:
            self.register_buffer("value", torch.zeros(state.dims), persistent=False)


class StepCell(nn.Module):
    def __init__(self, step: list[nn.Module], layer: "Recurrent") -> None:
        super().__init__()
        # In the order of their names: a saved config need not keep the order of a mapping.
        names = sorted(layer.states)
        self.step = nn.ModuleList(step)
        self.initial = nn.ModuleList(InitialState(layer.states[name]) for name in names)
        self._given = [names.index(name) for name in layer.inputs_with("state")]
        sequences = layer.inputs_with("sequence")
        self._program = program = StepProgram(len(sequences), len(names))
        slots: dict[str, Slots] = {name: slot for slot, name in enumerate([*sequences, *names])}
        for line, module in zip(layer.step, step, strict=True):
            result = program.apply(module, _looked_up(line.source, slots.__getitem__))
            if isinstance(line.to, list):
                slots.update(zip(line.to, program.unpack(result, len(line.to)), strict=True))
            else:
                slots[line.to] = result
        program.finish([slots[n] for n in names], [slots[n] for n in layer.output_names])

    def forward(self, sequences: list[Tensor], given: list[Tensor]) -> list[Tensor]:
        if (states := recall(self)) is None:
            starts: list[Any] = [initial.value for initial in self.initial]
            states = [start.expand(sequences[0].shape[0], *start.shape) for start in starts]
            for index, state in zip(self._given, given, strict=True):
                states[index] = state
        outputs, states = self._program.run(sequences, states)
        remember(self, states)
        return outputs


@LAYERS.register("recurrent")
class Recurrent(Scan):
    inputs: Names = "x"
    states: dict[str, State] = Field(min_length=1)
    step: list[Assignment] = Field(min_length=1)
    # By default, what the last line of the step assigns.
    outputs: Names | None = None

    @model_validator(mode="after")
    def _inputs_fit_states(self) -> Self:
        inputs = _listed(self.inputs)
        if len(set(inputs)) < len(inputs) or not self.inputs_with("sequence"):
            raise ValueError(f"inputs should name a sequence, and nothing twice, found {inputs}.")
        for name, state in self.states.items():
            if (state.init == "given") != (name in inputs):
                raise ValueError(
                    f"the state '{name}' should have both init: given and a place in inputs, "
                    "or neither."
                )
        return self

    @property
    def output_names(self) -> list[str]:
        return _listed(self.outputs or self.step[-1].to)

    def role(self, name: str) -> Role:
        return "state" if name in self.states else "lengths" if name == LENGTHS else "sequence"

    def inputs_with(self, role: Role) -> list[str]:
        return [name for name in _listed(self.inputs) if self.role(name) == role]

    def build(self, shape: Shape, site: Site) -> Built:
        steps, sequences = self._check_inputs(shape, site)
        if self.depth > 1 and len(self.output_names) != len(sequences):
            site.fail(
                f"each level feeds the next, so {len(sequences)} output(s) are needed, one per "
                f"sequence in inputs, but there are {len(self.output_names)}.",
                "depth",
            )
        cells: list[nn.Module] = []
        for _ in range(self.depth):
            built = [self._build_cell(sequences, site) for _ in self.reversals]
            cells += [cell for cell, _ in built]
            sequences = [self.widened(output) for output in built[0][1]]
        roles = [self.role(name) for name in _listed(self.inputs)]
        return self.assemble(cells, roles, steps, sequences, site)

    def _check_inputs(self, shape: Shape, site: Site) -> tuple[int, list[Dims]]:
        """The number of steps, and the shape of one step of each sequence."""
        names = _listed(self.inputs)
        parts = site.tensors(shape) if isinstance(shape, list) else [shape]
        if len(parts) != len(names):
            site.fail(
                f"names {len(names)} input(s), but {describe(shape)} came in. Name each one.",
                "inputs",
            )
        found = dict(zip(names, parts, strict=True))
        for name in self.inputs_with("lengths"):
            require_lengths(found[name], site)
        cells = self.depth * len(self.reversals)
        for name in self.inputs_with("state"):
            needed = (cells,) * (cells > 1) + self.states[name].dims
            if found[name] != needed:
                site.fail(
                    f"needs an initial value shaped Nx{describe(needed)}, but "
                    f"Nx{describe(found[name])} came in.",
                    f"states.{name}",
                )
        sequences = [found[name] for name in self.inputs_with("sequence")]
        if any(len(dims) < 2 or dims[0] != sequences[0][0] for dims in sequences):
            site.fail(
                f"needs sequences shaped N,T,C with the same T, but {describe(shape)} came in. "
                "Tokens go through an embedding first."
            )
        return sequences[0][0], [dims[1:] for dims in sequences]

    def _build_cell(self, sequences: list[Dims], site: Site) -> tuple[nn.Module, list[Dims]]:
        known: dict[str, Shape] = dict(zip(self.inputs_with("sequence"), sequences, strict=True))
        known |= {name: state.dims for name, state in self.states.items()}

        def shapes_of(names: Any, key: str) -> Any:
            return _looked_up(
                names,
                lambda name: (
                    known[name]
                    if name in known
                    else site.fail(f"'{name}' has no value here. {suggest(name, known)}", key)
                ),
            )

        modules: list[nn.Module] = []
        for index, line in enumerate(self.step):
            source = shapes_of(line.source, f"step.{index}.from")
            module, result = site.chain(line.layers, source, f"step.{index}.layers")
            known |= self._assigned(line, result, replace(site, path=f"{site.path}.step.{index}"))
            modules.append(module)
        assigned = {name for line in self.step for name in _listed(line.to)}
        for name, state in self.states.items():
            if name not in assigned and state.init != "given":
                site.fail(f"never changes. Add a line with to: {name}.", f"states.{name}")
        outputs = [site.tensor(dims) for dims in shapes_of(self.output_names, "outputs")]
        return StepCell(modules, self), outputs

    def _assigned(self, line: Assignment, result: Shape, site: Site) -> dict[str, Shape]:
        if isinstance(line.to, str):
            shapes = {line.to: result}
        elif isinstance(result, list) and len(result) == len(line.to):
            shapes = dict(zip(line.to, result, strict=True))
        else:
            site.fail(
                f"names a list of {len(line.to)}, but the line gives {describe(result)}.", "to"
            )
        for name, shape in shapes.items():
            if name in self.states and shape != self.states[name].dims:
                site.fail(
                    f"the state '{name}' is {describe(self.states[name].dims)}, but the line "
                    f"gives {describe(shape)}.",
                    "to",
                )
        return shapes
