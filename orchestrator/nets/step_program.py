"""A step network as a flat list of operations, parted by whether they depend on the state."""

from collections.abc import Callable, Iterable, Iterator
from operator import add, itemgetter, methodcaller
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from orchestrator.nets.containers import BranchModule, ParallelModule
from orchestrator.nets.lists import CombineModule, SplitModule
from orchestrator.nets.memory import carrying
from orchestrator.nets.step_linear import StepLinear

# The place of a value, or a list of places for a list of values.
Slots: TypeAlias = "int | list[Slots]"


class Operation(NamedTuple):
    function: Callable[[Any], Any]
    source: Slots
    target: int
    # For a linear layer, the slot of a stateless value that is added to its result.
    added: int | None = None


class StepProgram:
    """The first slots hold the sequences, and the next ones the states."""

    def __init__(self, sequences: int, states: int) -> None:
        self._size = sequences + states
        self._states = slice(sequences, self._size)
        self._stateful = set(range(sequences, self._size))
        self._once: list[Operation] = []
        self._each_step: list[Operation] = []

    def apply(self, module: nn.Module, source: Slots) -> Slots:
        """Adds a module. Containers are taken apart, so each branch is judged by itself."""
        if type(module) is nn.Identity:
            return source
        if type(module) is nn.Sequential:
            for child in module:
                source = self.apply(child, source)
            return source
        if type(module) is BranchModule:
            return [self.apply(child, source) for child in module]
        if type(module) is ParallelModule:
            return list(map(self.apply, module, self.unpack(source, len(module))))
        # Batch norm would take its statistics over time too, if it saw every step at once.
        return self._add(module, source, stateful=any(True for _ in module.buffers()))

    def unpack(self, source: Slots, count: int) -> list[Slots]:
        if isinstance(source, list):
            return source
        return [self._add(itemgetter(index), source) for index in range(count)]

    def _add(self, function: Callable[[Any], Any], source: Slots, stateful: bool = False) -> int:
        operation = Operation(function, source, self._size)
        self._size += 1
        if stateful or self._stateful.intersection(_flat([source])):
            self._stateful.add(operation.target)
            self._each_step.append(operation)
        else:
            self._once.append(operation)
        return operation.target

    def finish(self, updates: list[Slots], outputs: list[Slots]) -> None:
        """`updates` are the slots of the new states."""
        self._updates, self._outputs = updates, outputs
        for operation in list(self._each_step):
            adds = type(operation.function) is CombineModule and operation.function.operation is add
            if adds and isinstance(operation.source, list):
                self._fold_into_linear(operation, list(_flat(operation.source)))
        self._ready = set(self._read()) - self._stateful

    def _read(self) -> list[int]:
        return list(_flat([self._updates, self._outputs, *(o.source for o in self._each_step)]))

    def _fold_into_linear(self, total: Operation, terms: list[int]) -> None:
        """`a + fc(h)` becomes one operation, if `a` is stateless and nothing else reads fc(h)."""
        stateless = [term for term in terms if term not in self._stateful]
        for index, operation in enumerate(self._each_step):
            if (
                (len(terms), len(stateless)) == (2, 1)
                and type(operation.function) is nn.Linear
                and operation.added is None
                and operation.target in terms
                and self._read().count(operation.target) == 1
            ):
                self._each_step[index] = operation._replace(target=total.target, added=stateless[0])
                self._each_step.remove(total)
                return

    def run(
        self, sequences: list[Tensor], states: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, stacked over time, and the last states."""
        batch, steps = sequences[0].shape[:2]
        values: list[Any] = [None] * self._size
        # Time goes first, so that each step is one block of memory.
        values[: len(sequences)] = [x.transpose(0, 1).flatten(0, 1) for x in sequences]
        results = []
        # A recurrent layer inside the step starts afresh each time.
        with carrying(None):
            _execute(self._once, values)
            ready = {slot: _by_step(values[slot], steps, batch) for slot in self._ready}
            each_step = [_quickened(operation, steps, values) for operation in self._each_step]
            for step in range(steps):
                values[self._states] = states
                for slot, by_step in ready.items():
                    values[slot] = by_step[step]
                _execute(each_step, values)
                states = _gather(values, self._updates)
                results.append(_gather(values, self._outputs))
        return [torch.stack(output, 1) for output in zip(*results, strict=True)], states


def _quickened(operation: Operation, steps: int, values: list[Any]) -> Operation:
    module = operation.function
    if type(module) is nn.Linear:
        added = None if operation.added is None else values[operation.added]
        return operation._replace(function=StepLinear(module, steps, added))
    if type(module) is SplitModule and all(type(length) is int for length in module.lengths):
        split = methodcaller("split_with_sizes", module.lengths, module.axis)
        return operation._replace(function=split)
    # Looking for hooks takes as long as a small operation does.
    return operation._replace(function=getattr(module, "forward", module))


def _execute(operations: list[Operation], values: list[Any]) -> None:
    for function, source, target, _ in operations:
        given = values[source] if type(source) is int else _gather(values, source)
        values[target] = function(given)


def _gather(values: list[Any], slots: Any) -> list[Any]:
    return [values[slot] if type(slot) is int else _gather(values, slot) for slot in slots]


def _by_step(value: Any, steps: int, batch: int) -> Any:
    """A split has one backward pass; indexing would have one, of the full size, per step."""
    if isinstance(value, Tensor):
        return value.split([batch] * steps)
    parts = [_by_step(part, steps, batch) for part in value]
    return [list(step) for step in zip(*parts, strict=True)]


def _flat(slots: Iterable[Slots]) -> Iterator[int]:
    for slot in slots:
        yield from _flat(slot) if isinstance(slot, list) else [slot]
