"""The user's own loss and metrics, and the task that needs nothing else."""

import inspect
import re
from collections.abc import Callable
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo
from orchestrator.data.portions import Portion
from orchestrator.errors import BadInput
from orchestrator.tasks.attributes import Attributes
from orchestrator.tasks.task import TASKS, MeanLoss, Meter, Task, device_of
from orchestrator.usercode.targets import Call


class MeasuredTask(Task):
    """A task whose loss the user can replace, and whose metrics the user can add to."""

    loss: Call | None = None
    metrics: dict[str, Call] = {}

    @model_validator(mode="after")
    def _names_are_free(self) -> Self:
        for name in self.metrics:
            if name in self.METRICS or not re.fullmatch(r"\w{1,100}", name):
                raise ValueError(
                    f"the metric '{name}' needs another name: letters, digits and _, and none of "
                    f"{', '.join(self.METRICS)}."
                )
        return self

    @property
    def metric_names(self) -> tuple[str, ...]:
        return (*self.METRICS, *self.metrics)

    def expected(self, batch: Batch) -> Any:
        """What the output is compared with. A scaled label comes with its unit, which is not."""
        return batch.targets[0] if isinstance(batch.targets, list) else batch.targets

    def measured(self, model: nn.Module, built_in: Callable[[nn.Module], Meter]) -> Meter:
        return OwnMeter(self, model, built_in) if self.loss or self.metrics else built_in(model)


@TASKS.register("supervised")
class Supervised(MeasuredTask):
    """Any output and any target, which only the user's loss relates."""

    loss: Call

    def auto_size(self, info: DataInfo) -> int | None:
        label = info.preprocessing.label
        return len(label.mean) if label else len(info.classes or ()) or None

    def start(self, model: nn.Module, training: bool) -> Meter:
        return OwnMeter(self, model, None)


class _Tap(nn.Module):
    """Keeps the output, so that one forward pass serves the task's measures and the user's."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.output: Any = None

    def forward(self, inputs: Any) -> Any:
        self.output = self.model(inputs)
        return self.output


class OwnMeter(Meter):
    def __init__(
        self, task: MeasuredTask, model: nn.Module, built_in: Callable[[nn.Module], Meter] | None
    ) -> None:
        self._task, self._tap = task, _Tap(model)
        self._built_in = built_in(self._tap) if built_in else None
        self._device = device_of(model)
        self._instances: dict[str, Attributes] = {}
        self._loss = task.loss and self._measure(task.loss, "task.loss")
        self._metrics = {
            name: self._measure(call, f"task.metrics.{name}") for name, call in task.metrics.items()
        }
        self._means: dict[str, MeanLoss] = {}
        self._updated = {name: m for name, m in self._metrics.items() if hasattr(m, "compute")}
        # Outputs and targets that the metrics with `update` have yet to see.
        self.postponed: list[tuple[Any, Any]] | None = None

    def postpone_updates(self) -> None:
        """The caller passes every worker's `postponed` to `update_metrics`."""
        self.postponed = [] if self._updated else None

    @torch.no_grad()
    def update_metrics(self, output: Any, expected: Any) -> None:
        for metric in self._updated.values():
            metric.update(output, expected)

    def step(self, batch: Batch) -> Tensor:
        loss: Tensor = self._built_in.step(batch) if self._built_in else self._tap(batch.inputs)
        output, expected = self._tap.output, self._task.expected(batch)
        # N,1 against N would broadcast to N,N, and a flat reconstruction has its image's values.
        comparable = isinstance(output, Tensor) and expected.is_floating_point()
        if comparable and output.numel() == expected.numel():
            expected = expected.reshape(output.shape)
        if self._loss:
            loss = self._add("loss", self._loss(output, expected), batch.size)
        with torch.no_grad():
            output = output.detach().float() if isinstance(output, Tensor) else output
            for name, metric in self._metrics.items():
                if name not in self._updated:
                    self._add(name, metric(output, expected), batch.size)
        if self.postponed is not None:
            self.postponed.append((output, expected))
        elif self._updated:
            self.update_metrics(output, expected)
        return loss

    def result(self) -> dict[str, float]:
        return {
            **(self._built_in.result() if self._built_in else {}),
            **{name: mean.value() for name, mean in self._means.items()},
            **{
                name: float(_single(metric.compute(), name))
                for name, metric in self._updated.items()
            },
        }

    def tally(self) -> Any:
        means = {name: mean.tally() for name, mean in self._means.items()}
        return {"built_in": self._built_in and self._built_in.tally(), "means": means}

    def add(self, tally: Any) -> None:
        if self._built_in and tally["built_in"]:
            self._built_in.add(tally["built_in"])
        for name, mean in tally["means"].items():
            self._means.setdefault(name, MeanLoss()).add_tally(mean)

    def carried(self) -> Any:
        return {key: attributes.state() for key, attributes in self._instances.items()}

    def carry_on(self, carried: list[Any], portion: Portion) -> None:
        for key, attributes in self._instances.items():
            attributes.restore(carried[portion.rank % len(carried)][key])

    def _measure(self, call: Call, key: str) -> Any:
        """Each meter gets its own instance of a class. A function gets the output and target."""
        if not inspect.isclass(call.resolve(key)):
            return call.bind(key, 2)
        measure = call.call(key)
        measure = measure.to(self._device) if isinstance(measure, nn.Module) else measure
        self._instances[key] = Attributes(measure, key, self._device)
        return measure

    def _add(self, name: str, value: Any, examples: int) -> Tensor:
        return self._means.setdefault(name, MeanLoss()).add(_single(value, name), examples)


def _single(value: Any, name: str) -> Tensor:
    key = "task.loss" if name == "loss" else f"task.metrics.{name}"
    if value is None:
        raise BadInput(f"{key}: it returned None. Return the mean over the batch.")
    tensor = torch.as_tensor(value)
    if tensor.numel() != 1:
        raise BadInput(f"{key}: it gave {tensor.numel()} values. Return their mean.")
    return tensor.reshape(())
