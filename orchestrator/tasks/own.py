"""The user's own loss and metrics, and the task that needs nothing else."""

import functools
import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.data.shards import Shard
from orchestrator.errors import BadInput
from orchestrator.nets.outputs import part_named, scores_of
from orchestrator.schema import Positive
from orchestrator.tasks.attributes import Attributes
from orchestrator.tasks.devices import mapped, moved, tensors_in
from orchestrator.tasks.kept import Kept, Seen, joined
from orchestrator.tasks.losses import counted_targets, recognised, same_order, shaped_like
from orchestrator.tasks.task import TASKS, MeanLoss, Meter, Task, device_of
from orchestrator.usercode.targets import Call

# In what a meter carries, where no key of the config can be.
_KEPT = ""
_Ending = Callable[[Tensor], Tensor]


class MeasuredTask(Task):
    """A task whose loss the user can replace, and whose metrics the user can add to."""

    loss: Call | None = None
    metrics: dict[str, Call] = {}
    # Of a split's outputs and targets, which a function of the user's gets at once.
    max_kept_mb: Positive = 512.0
    # What the user's collate function fills short targets up with.
    _padding: float | None = None

    @model_validator(mode="after")
    def _names_are_free(self) -> Self:
        # An F1 of the user's takes the place of the built-in one.
        taken = [name for name in self.METRICS if not name.endswith("_f1")]
        for name in self.metrics:
            if name in taken or not (0 < len(name) <= 100 and name.isprintable()):
                raise ValueError(
                    f"the metric '{name}' needs another name, of at most 100 characters and none "
                    f"of {', '.join(taken)}."
                )
        return self

    @property
    def metric_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.METRICS, *self.metrics)))

    @property
    def leaves_loss_to_model(self) -> bool:
        """Whether a model that can take the targets may compute the loss by itself."""
        return self.loss is None

    def declared_directions(self) -> dict[str, Literal["min", "max"]]:
        """By `higher_is_better`, as in torchmetrics."""
        found: dict[str, Literal["min", "max"]] = {}
        for name, call in self.metrics.items():
            metric = call.resolve(key := f"task.metrics.{name}")
            metric = _with_tensors(call, key).call(key) if inspect.isclass(metric) else metric
            if isinstance(higher := getattr(metric, "higher_is_better", None), bool):
                found[name] = "max" if higher else "min"
        return found

    def for_data(self, dataset: Dataset) -> Task:
        return self._copy_for(dataset)

    def _copy_for(self, dataset: Dataset) -> Self:
        task = self.model_copy()
        task._padding = getattr(dataset.train, "padding", None)
        return task

    def expected(self, batch: Batch) -> Any:
        """What the output is compared with. A scaled label comes with its unit, which is not."""
        return batch.targets[0] if isinstance(batch.targets, list) else batch.targets

    def measured(
        self,
        model: nn.Module,
        training: bool,
        built_in: Callable[[nn.Module], Meter],
        scorer: Callable[[nn.Module], nn.Module] = lambda model: model,
    ) -> Meter:
        keyword = vars(model).get("target_keyword") if self.leaves_loss_to_model else None
        # A loss of the user's own, such as NLLLoss, may count on a final softmax.
        scoring = model if self.loss or keyword else scorer(model)
        if self.loss or self.metrics or keyword:
            ending = None if scoring is model else _softmax_of(model)
            return OwnMeter(self, _Tap(scoring, keyword, ending), built_in, training)
        return built_in(scoring)


@TASKS.register("supervised")
class Supervised(MeasuredTask):
    """Any output and any target, which only the user's loss relates, or the model's own."""

    def auto_size(self, info: DataInfo) -> int | None:
        label = info.preprocessing.label
        return len(label.mean) if label else len(info.classes or ()) or None

    def start(self, model: nn.Module, training: bool) -> Meter:
        takes = [
            name for name in ("labels",) if name in inspect.signature(model.forward).parameters
        ]
        keyword = None if self.loss else vars(model).get("target_keyword", next(iter(takes), None))
        return OwnMeter(self, _Tap(model, keyword), None, training)


class _Tap(nn.Module):
    """Keeps the output, so that one forward pass serves the task's measures and the user's."""

    def __init__(
        self, model: nn.Module, keyword: str | None, ending: _Ending | None = None
    ) -> None:
        """Under `keyword`, the model gets the targets too. `ending` was taken off the model."""
        super().__init__()
        self.model, self.keyword, self.ending = model, keyword, ending
        self.targets: Any = None
        self.output: Any = None

    def forward(self, inputs: Any) -> Any:
        self.output = self.model(inputs, **({self.keyword: self.targets} if self.keyword else {}))
        return self.output


class OwnMeter(Meter):
    """Nothing is assumed of the user's functions: each gets a whole split at once.

    In training, the loss gets a whole step at once. PyTorch's usual means need neither.
    """

    def __init__(
        self,
        task: MeasuredTask,
        tap: _Tap,
        built_in: Callable[[nn.Module], Meter] | None,
        training: bool,
    ) -> None:
        self._task, self._tap, self._device = task, tap, device_of(tap)
        self._built_in = built_in(tap) if built_in else None
        self._instances: dict[str, Attributes] = {}
        self._loss = self._measure(task.loss, "task.loss") if task.loss else None
        self._known_loss = recognised(self._loss) if task.loss else None
        unknown_loss = task.loss is not None and self._known_loss is None
        self.needs_whole_step, self._keeps_loss = (
            unknown_loss and training,
            unknown_loss and not training,
        )
        self._mean = MeanLoss()
        if unknown_loss and self._instances:
            self.instances = (self._loss,)
        metrics = {n: self._measure(call, f"task.metrics.{n}") for n, call in task.metrics.items()}
        self._updated = {name: m for name, m in metrics.items() if hasattr(m, "compute")}
        self.functions: dict[str, Callable[[Seen], Tensor]] = {
            name: functools.partial(self._metric_of, name, function)
            for name, function in metrics.items()
            if name not in self._updated
        } | ({"loss": self._loss_of} if self._keeps_loss else {})
        self._kept = Kept(self.functions, task._padding, self._device)
        # The step's loss and, for each batch that is still to come, its gradient by the output.
        self._previewed: deque[tuple[Tensor, list[Tensor | None]]] = deque()
        # What `observe` has yet to get.
        self.postponed: list[Seen] | None = None

    def postpone_updates(self) -> None:
        """The caller passes every worker's `postponed` to `observe`."""
        self.postponed = [] if self._updated or self.functions else None

    @property
    def divides_by_examples(self) -> bool:
        if self._task.loss:
            return self._known_loss is None
        return bool(self._built_in and self._built_in.divides_by_examples and not self._tap.keyword)

    def divisor(self, batch: Batch) -> Tensor | int:
        expected = self._task.expected(batch)
        if self._task.loss:
            return self._known_loss.divisor(expected) if self._known_loss else batch.size
        if self._built_in:
            return self._built_in.divisor(batch)
        return counted_targets(batch.inputs, expected) if self._tap.keyword else batch.size

    def measure(self, batch: Batch, memory: None) -> tuple[Tensor, Any]:
        self._tap.targets = self._task.expected(batch)
        loss, record = (
            self._built_in.measure(batch, None)
            if self._built_in
            else (self._tap(batch.inputs), None)
        )
        built_in = (loss.detach(), record) if self._built_in else None
        seen = self._seen(self._tap.output, batch)
        self._tap.output = self._tap.targets = divisor = None
        if self._keeps_loss:
            loss = torch.zeros((), device=self._device)  # Evaluation has no use for a batch's.
        elif (own := self._own_loss(seen, batch)) is not None:
            loss, divisor = own, self.divisor(batch)
        if not (self._updated or self.functions):
            return loss, (built_in, divisor, None)
        seen = seen if self._keeps_loss else self._for_metrics(seen)
        if self._tap.ending:  # The user's metrics expect what the user's model gives.
            seen = seen._replace(output=self._tap.ending(seen.output))
        return loss, (built_in, divisor, mapped(_settled, seen))

    def count(self, loss: Tensor, record: Any) -> None:
        built_in, divisor, seen = record
        if self._built_in:
            self._built_in.count(*built_in)
        if divisor is not None:
            self._mean.add(loss, divisor)
        if seen and self.postponed is not None:
            self.postponed.append(seen.copy_to(self._device))
        elif seen:
            self.observe(seen)

    @torch.no_grad()
    def observe(self, seen: Seen) -> None:
        if self.functions:
            self._kept.add(seen)
        for metric in self._updated.values():
            metric.update(*self._for_metrics(seen)[:2])

    def preview(
        self, batches: list[Batch | None], gathered: Callable[[Any], list[Any]], rank: int
    ) -> None:
        """Takes the loss of a step's batches on all workers at once, and its gradient by outputs.

        Each `step` that follows passes its part of that gradient on to the model.
        """
        cpu = torch.device("cpu")
        own = [b and self._seen(self._tap.model(b.inputs), b).copy_to(cpu) for b in batches]
        everyone = [moved(parts, self._device) for parts in gathered(own)]
        mine = [seen for seen in everyone[rank] if seen]
        outputs = [t for seen in mine for t in _differentiable(seen)]
        for output in outputs:
            output.requires_grad_()
        in_order = [seen for batch in zip(*everyone, strict=True) for seen in batch if seen]
        whole = joined(in_order, self._task._padding)
        loss = self._loss_of(whole)
        if not mine:
            return
        gradients = iter(torch.autograd.grad(loss, outputs, allow_unused=True))
        for seen in mine:
            # The engine weighs each batch by its examples, which this gradient has done already.
            found = [next(gradients) for _ in _differentiable(seen)]
            scale = whole.examples / seen.examples
            self._previewed.append((loss.detach(), [g if g is None else g * scale for g in found]))

    @property
    def takes_the_models_loss(self) -> bool:
        return self._tap.keyword is not None

    @property
    def loss(self) -> float:
        """So far, without computing any metric."""
        return self._mean.value()

    @property
    def kept_megabytes(self) -> float:
        return self._kept.megabytes

    def of_functions(self) -> dict[str, float]:
        return self._kept.result()

    def result(self) -> dict[str, float]:
        return {
            **(self._built_in.result() if self._built_in else {}),
            **(
                {"loss": self._mean.value()} if self._mean.totals()[1] or not self._built_in else {}
            ),
            **self.of_functions(),
            **{name: float(_single(m.compute(), name)) for name, m in self._updated.items()},
        }

    def totals(self) -> Any:
        means = {"loss": self._mean.totals()}
        return {"built_in": self._built_in and self._built_in.totals(), "means": means}

    def merge(self, totals: Any) -> None:
        if self._built_in and totals["built_in"]:
            self._built_in.merge(totals["built_in"])
        means = dict(totals["means"])
        self._mean.merge(means.pop("loss", (0.0, 0)))
        self._kept.restore({"means": means})  # Only a migrated checkpoint has others.

    def state_dict(self) -> Any:
        states = {key: attributes.state() for key, attributes in self._instances.items()}
        return states | {_KEPT: self._kept.state()}

    def load_state_dict(self, states: list[Any], shard: Shard) -> None:
        own = states[shard.rank % len(states)]
        for key, attributes in self._instances.items():
            attributes.restore(own[key])
        self._kept.restore(own.get(_KEPT, {"means": {}}))

    def _seen(self, output: Any, batch: Batch) -> Seen:
        expected = self._task.expected(batch)
        scores = output if isinstance(output, Tensor) else part_named(output, "logits")
        # N,1 against N would broadcast to N,N, and a flat reconstruction has its image's values.
        if scores is not None and expected.is_floating_point() and same_order(scores, expected):
            expected = expected.reshape(scores.shape)
        return Seen(output, expected, batch.size)

    def _own_loss(self, seen: Seen, batch: Batch) -> Tensor | None:
        """None leaves it to the built-in task."""
        if self._previewed:
            whole, gradients = self._previewed.popleft()
            pairs = zip(_differentiable(seen), gradients, strict=True)
            slope = sum((output * g).sum() for output, g in pairs if g is not None)
            assert isinstance(slope, Tensor)
            return whole + (slope - slope.detach())
        if self._task.loss:
            return self._loss_of(seen)
        if self._built_in and not self._tap.keyword:
            return None
        loss = _loss_in(seen.output)
        if loss is None and not self._built_in:
            raise BadInput(
                "task.loss: task=supervised needs one, unless the model returns its own `loss`. "
                "Add one such as task.loss._target_=torch.nn.MSELoss."
            )
        # A batch in which no target counts has a mean of 0/0.
        counts = torch.as_tensor(self.divisor(batch) > 0, device=self._device)
        return None if loss is None else loss.where(counts, 0)

    def _loss_of(self, seen: Seen) -> Tensor:
        assert self._loss is not None
        function = getattr(self._loss, "func", self._loss)
        of_pytorch = getattr(function, "__module__", "").startswith("torch.nn.")
        output = scores_of(seen.output) if of_pytorch else seen.output
        compared = of_pytorch and seen.expected.is_floating_point()
        expected = shaped_like(seen.expected, output) if compared else seen.expected
        return _single((self._known_loss or self._loss)(output, expected), "loss")

    def _metric_of(self, name: str, function: Any, seen: Seen) -> Tensor:
        return _single(function(*self._for_metrics(seen)[:2]), name)

    def _for_metrics(self, seen: Seen) -> Seen:
        output = seen.output
        if self._built_in or part_named(output, "logits") is not None:
            output = scores_of(output)
        return seen._replace(
            output=output.detach().float() if isinstance(output, Tensor) else output
        )

    def _measure(self, call: Call, key: str) -> Any:
        """Each meter gets its own instance of a class. A function gets the output and target."""
        call = _with_tensors(call, key)
        if not inspect.isclass(call.resolve(key)):
            bound = call.bind(key, 2)
            placed = mapped(
                lambda v: v.to(self._device) if torch.is_tensor(v) else v, bound.keywords
            )
            return functools.partial(bound, **placed)
        measure = call.call(key)
        measure = measure.to(self._device) if isinstance(measure, nn.Module) else measure
        self._instances[key] = Attributes(measure, key, self._device)
        return measure


def _softmax_of(model: nn.Module) -> _Ending | None:
    """What turns a scorer's output back into the model's."""
    if isinstance(model, nn.Softmax | nn.LogSoftmax):
        return model.forward
    inner = _softmax_of(model[-1]) if type(model) is nn.Sequential and len(model) else None
    return inner or (torch.exp if vars(model).get("gives_probabilities") else None)


def _with_tensors(call: Call, key: str) -> Call:
    """A list of numbers, such as class weights, becomes a tensor where the target asks for one."""
    parameters, arguments = call.parameters(key), dict(call.arguments)
    for name, value in call.arguments.items():
        numbers = isinstance(value, list) and all(type(item) in (int, float) for item in value)
        hint = str(parameters[name].annotation) if name in parameters else ""
        if (
            numbers
            and "Tensor" in hint
            and not any(w in hint.lower() for w in ("list", "sequence"))
        ):
            arguments[name] = torch.tensor(value, dtype=torch.float32)
    return call.model_copy(update={"arguments": arguments})


def _settled(leaf: Any) -> Any:
    """A model may return a weight, which the update changes before the metrics see it."""
    if isinstance(leaf, nn.Parameter):
        return leaf.detach().clone()
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _differentiable(seen: Seen) -> list[Tensor]:
    return [tensor for tensor in tensors_in(seen.output) if tensor.is_floating_point()]


def _loss_in(output: Any) -> Tensor | None:
    """`output.loss`, or a single number that comes alone or first."""
    first = output[0] if type(output) in (list, tuple) else output
    loss = first if isinstance(first, Tensor) and not first.dim() else part_named(output, "loss")
    return None if loss is None else _single(loss, "loss")


def _single(value: Any, name: str) -> Tensor:
    key = "task.loss" if name == "loss" else f"task.metrics.{name}"
    if value is None or isinstance(value, dict | str):
        found = "None" if value is None else f"a {type(value).__name__}"
        raise BadInput(f"{key}: it returned {found}. Return one number.")
    tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if tensor.numel() != 1:
        raise BadInput(f"{key}: it gave {tensor.numel()} values. Return their mean.")
    return tensor.reshape(())
