"""Replays a function as CUDA graphs, one for each shape, once each has proved itself."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from torch import Tensor, nn

from orchestrator.cuda import Lane, context_fault, is_large, memory, with_peak
from orchestrator.errors import is_out_of_memory
from orchestrator.nets.fused_cells import FusedCell
from orchestrator.tasks.devices import mapped, tensors_in
from orchestrator.training.engine import Setup
from orchestrator.training.kernels import Kernels
from orchestrator.training.snapshots import Snapshot, are_equal

ResultT = TypeVar("ResultT")
# Gives the modules, optimisers and tensors that a call may change.
Changing: TypeAlias = Callable[[], list[Any]]

# These make the optimiser's state and the libraries' workspaces, which must not lie in a graph.
_EAGER_CALLS = 2
_MOST_GRAPHS, _MOST_SHAPES = 32, 256
# A graph keeps its memory for good. Beyond this share of the card, a step fills the card anyway.
_MOST_MEMORY = 1 / 8
_TOO_LARGE = "a graph would take too much of the card's memory"


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: Any
    # A graph does not keep alive the tensors that it reads, and this does.
    function: Callable[..., Any]

    def replay(self, given: list[Tensor]) -> Any:
        copies = {}
        for own, tensor in zip(self.inputs, given, strict=True):
            copies[id(own.copy_(tensor))] = tensor
        self.graph.replay()

        def kept(leaf: Any) -> Any:
            """The next replay of any graph in the pool may overwrite it."""
            if isinstance(leaf, Tensor) and id(leaf) not in copies:
                copies[id(leaf)] = leaf.clone()
            return copies.get(id(leaf), leaf)

        return mapped(kept, self.outputs)


@dataclass
class Graphs:
    """Those of one trial. They share a pool of memory and a stream, and so are dropped together."""

    lane: Lane | None
    kernels: Kernels
    # Clears away what a call that was cut short has left.
    recover: Callable[[], None]
    say: Callable[[str], None]
    # Takes any memory that the card has.
    insists: bool
    proven: dict[Hashable, _Graph] = field(default_factory=dict)

    def capture(
        self, function: Callable[..., Any], arguments: Any, fp32: bool, strict: bool
    ) -> _Graph:
        assert self.lane is not None
        own = mapped(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, arguments)
        pool = next((held.graph.pool() for held in self.proven.values()), None)
        capture = partial(self.lane.capture, partial(function, *own), pool)
        graph, outputs = self.kernels.run(capture, fp32, strict)
        return _Graph(graph, tensors_in(own), outputs, function)


class Replayer:
    """For the training step, or for evaluation. A replay gives the bits that the call would."""

    def __init__(self, what: str, graphs: Graphs, fp32: bool) -> None:
        self._what, self._graphs, self.fp32 = what, graphs, fp32
        self.is_on = graphs.lane is not None
        self._calls: Counter[Hashable] = Counter()
        # The bytes that the last of the eager calls took.
        self._peaks: dict[Hashable, int] = {}

    def give_up(self, reason: str | None) -> None:
        if self.is_on and reason:
            self._graphs.say(f"{self._what} is not replayed as a CUDA graph: {reason}.")
        self.is_on = False
        self._graphs.proven.clear()

    def __call__(
        self,
        function: Callable[..., ResultT],
        arguments: tuple[Any, ...],
        changing: Changing,
        is_rare: bool,
    ) -> ResultT:
        """Tensors among the `arguments` may change, and any other value gets a graph of its own.

        A call that `is_rare`, such as that for a short last batch, is not worth a capture.
        """
        if (lane := self._graphs.lane) is None:
            return self._graphs.kernels.run(partial(function, *arguments), self.fp32)
        given: list[Tensor] = []
        key = self._what, _signature(arguments, given) if self.is_on else None
        result: ResultT
        if graph := self._graphs.proven.get(key):
            result = graph.replay(given)
            return result
        eagerly = partial(self._graphs.kernels.run, partial(function, *arguments), self.fp32)
        self._calls[key] += not is_rare
        if len(self._calls) > _MOST_SHAPES and self.is_on:
            self.give_up("its batches' shapes or its optimiser's numbers change too often")
        if is_rare or self._calls[key] < _EAGER_CALLS:
            return eagerly()
        if key not in self._peaks:
            result, self._peaks[key] = with_peak(eagerly, lane.device)
            lane.peak = max(lane.peak, self._peaks[key])
            return result
        if not self.is_on or len(self._graphs.proven) >= _MOST_GRAPHS:
            return eagerly()
        result = self._prove(key, function, arguments, given, changing)
        return result

    def _prove(
        self,
        key: Hashable,
        function: Callable[..., Any],
        arguments: Any,
        given: list[Tensor],
        changing: Changing,
    ) -> Any:
        """Makes the call eagerly, and again by a graph from the same state. The first counts."""
        graphs, call = self._graphs, partial(function, *arguments)
        assert graphs.lane is not None
        device, roots = graphs.lane.device, changing()
        card = memory(device)
        room = card.free if graphs.insists else min(card.free, card.total * _MOST_MEMORY)
        room -= 2 * Snapshot.bytes_for(roots) + self._peaks[key]
        if room < 0 or any(tensor.is_cpu for tensor in given):
            self.give_up(_TOO_LARGE if room < 0 else "a part of its batch stays on the host")
            return graphs.kernels.run(call, self.fp32)
        before = Snapshot(roots, device)
        result = graphs.kernels.run(call, self.fp32, strict=True)
        after = Snapshot(changing(), device)
        if obstacle := before.change_on_host(after):
            self.give_up(obstacle)
            return result
        try:
            before.restore()
            graph = graphs.proven[key] = graphs.capture(function, arguments, self.fp32, True)
            if (
                are_equal(tensors_in(graph.replay(given)), tensors_in(result))
                and after.is_current()
            ):
                if not graphs.kernels.deterministic:
                    # Only deterministic kernels can agree. The proof holds for the others too.
                    # Its graph stays, since to free one is to free its stream's cuBLAS workspace.
                    graphs.proven["proof", key] = graph
                    graphs.proven[key] = graphs.capture(function, arguments, self.fp32, False)
                return result
            obstacle = "from the same state, a replay gave other numbers than the call itself"
        except Exception as error:
            if context_fault(device):
                raise
            obstacle = (
                _TOO_LARGE
                if is_out_of_memory(error)
                else f"it cannot be captured ({_cause(error)})"
            )
            graphs.recover()
        self.give_up(obstacle)
        after.restore()
        return result


def obstacle(setup: Setup) -> str | None:
    """Why a replay is not known to be right, or not worth its memory."""
    modules, own = list(setup.model.modules()), list(setup.own_code)
    own += [type(m).__name__ for m in modules if m.__module__.startswith("transformers_modules")]
    if is_large(setup.model):
        return "a step of this size keeps the card busy without one"
    if own and setup.train.graph is not True:
        return (
            f"{own[0]} is code of your own. If it does the same in every step, and keeps its "
            "state in tensors, add train.graph=true"
        )
    mended = {module.kernel for module in modules if isinstance(module, FusedCell)}
    if any(isinstance(m, nn.RNNBase) and m.dropout and m not in mended for m in modules):
        return "cuDNN keeps the random state of a recurrent layer's dropout to itself"
    return None


def _signature(value: Any, tensors: list[Tensor]) -> Hashable:
    """All that a graph depends on. It also collects the tensors, in the order of `mapped`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, tuple | list):
        return tuple([_signature(part, tensors) for part in value])
    if isinstance(value, dict):
        return tuple([(key, _signature(part, tensors)) for key, part in value.items()])
    if value is None or callable(value) or isinstance(value, int | float | str):
        return cast(Hashable, value)
    return object()  # It may hold anything, so no graph fits it.


def _cause(error: BaseException) -> str:
    """Ending a spoilt capture raises an error of its own, which hides the first."""
    while isinstance(error.__context__, RuntimeError):
        error = error.__context__
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
