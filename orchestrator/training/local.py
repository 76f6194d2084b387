"""The engine that trains one model in this process."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, Split
from orchestrator.data.shards import WHOLE, Shard
from orchestrator.errors import BadInput
from orchestrator.nets.compiling import compile_in_place
from orchestrator.optim.averaging import Average
from orchestrator.optim.selection import choose_trained
from orchestrator.seeds import derive_seed
from orchestrator.tasks.devices import moved
from orchestrator.tasks.own import OwnMeter
from orchestrator.tasks.task import Meter
from orchestrator.training.engine import (
    ENGINES,
    Engine,
    EngineConfig,
    Metrics,
    MidEpoch,
    Past,
    Setup,
    Step,
    Tensors,
)
from orchestrator.training.generators import generator_states, restore_generators
from orchestrator.training.hardware import full_precision
from orchestrator.training.replay import Bookmark, undone
from orchestrator.training.timeline import Timeline
from orchestrator.training.updater import Updater
from orchestrator.usercode.importing import active_code
from orchestrator.usercode.packing import pack, unpack
from orchestrator.usercode.randomness import seed_everything

# Reading the loss makes the host wait for a GPU, and a worker for the others.
_STEPS_PER_COSTLY_LOSS_CHECK = 200
NO_CLOSURE_IN_FP16 = "train.precision: an optimiser with a closure needs fp32 or bf16."
# In the training state, after a report that falls inside a pass over the data.
_TENSORS, _LAYOUT = "pass/", "pass_layout"


@ENGINES.register("local")
class LocalEngineConfig(EngineConfig):
    EXTENDED = True

    def build(self, setup: Setup) -> Engine:
        return LocalEngine(setup)


class LocalEngine(Engine):
    """A step is one update of the weights, after `train.accumulate` batches."""

    def __init__(self, setup: Setup, shard: Shard = WHOLE) -> None:
        self._setup, self._shard = setup, shard
        self._needs_closure = setup.optim.needs_closure()
        self.model = setup.model.to(setup.device)
        if not self._needs_closure:  # LBFGS views every gradient as flat.
            channels_last(self.model)
        if setup.train.compile:
            # Or else the graphs of a worker's earlier trials would count towards PyTorch's limit.
            torch.compiler.reset()
            compile_in_place(self.model)
        train = setup.train
        self._frozen_statistics = choose_trained(self.model, train.trainable, train.freeze)
        named = self.model.named_parameters(remove_duplicate=False)
        trained: Tensors = {name: weight for name, weight in named if weight.requires_grad}
        self._dtype = self._agreed(_compute_dtype(train.precision, setup.device))
        if self._needs_closure and self._dtype == torch.float16:
            raise BadInput(NO_CLOSURE_IN_FP16)
        self._updater = Updater(setup, trained, scaled=self._dtype == torch.float16)
        self._average = Average(self.model, train.ema) if train.ema else None
        self._logged: list[tuple[int, float, Tensor | float, Tensor | float]] = []
        self._past = Past()
        self._resumed: MidEpoch | None = None
        # The meter of the epoch that is under way, and its steps so far.
        self._under_way: tuple[Meter, int] | None = None
        # The step that these batches go on with.
        self._reading: tuple[int, Iterator[Batch]] | None = None
        # After a report inside a pass over the data: what each worker goes on with.
        self._inside_pass: list[dict[str, Any]] = []

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._setup.train, self._setup.dataset.train)

    def recall(self, past: Past) -> None:
        self._past = past

    def train_epoch(self, epoch: int) -> Generator[Step, None, Metrics]:
        """How often a run reports changes nothing in what it learns."""
        timeline, resumed, self._resumed = self._timeline, self._resumed, None
        steps, begun = (
            timeline.before_report(epoch, self._past.steps),
            resumed.steps if resumed else 0,
        )
        cheap = self._setup.device.type == "cpu" and self._shard.workers == 1
        check_every = 1 if cheap else _STEPS_PER_COSTLY_LOSS_CHECK
        set_rates = self._updater.schedule(timeline, self._past.curve)
        yield Step(begun, len(steps))
        meter = self._begin(steps.start + begun, resumed)
        for done, step in enumerate(steps[begun:], begun + 1):
            if done > 1 and step % timeline.steps_per_pass == 0:
                meter.end_pass()
                self._seed(step)
            set_rates(step)
            batches, sizes = self._read(step), timeline.sizes(step)
            again = self._repeater(meter, batches, sizes) if self._needs_closure else None
            with full_precision(self._dtype == torch.float32):
                loss = self._gradient(meter, batches, sizes)
            if done % check_every == 0 and not math.isfinite(self._of_all(loss).item()):
                break
            self._update(step + 1, loss, again)
            self._under_way = meter, done
            yield Step(done, len(steps))
        self._end(meter, steps.stop)
        metrics = {f"train_{name}": value for name, value in self._result(meter).items()}
        return metrics | {"lr": set_rates(steps.stop - 1)}

    def _begin(self, step: int, resumed: MidEpoch | None) -> Meter:
        # Population-based training may pass on the state of a trial with another batch size.
        alike = [
            w for w in self._inside_pass if w["steps_per_pass"] == self._timeline.steps_per_pass
        ]
        shard, workers = self._shard, resumed.workers if resumed else alike
        self._seed(step)
        self._swap_average()
        self.model.train()
        for module in self._frozen_statistics:
            module.eval()
        meter = self._start(training=True)
        for worker in workers[shard.rank :: shard.workers]:
            if worker["tally"] is not None:
                meter.add(worker["tally"])
        if resumed or (workers and meter.RECURRENT):
            meter.carry_on([worker["carried"] for worker in workers], shard)
        if shard.rank < len(workers):
            restore_generators(workers[shard.rank]["generators"], self._setup.device)
        return meter

    def _end(self, meter: Meter, step: int) -> None:
        self._under_way, self._inside_pass = None, []
        if step % self._timeline.steps_per_pass:
            own = {
                "tally": None,
                "carried": meter.carried() if meter.RECURRENT else None,
                "generators": generator_states(self._setup.device),
                "steps_per_pass": self._timeline.steps_per_pass,
            }
            self._inside_pass = self._gathered(own)
        else:
            meter.end_pass()
            self._reading = None
        self._swap_average()

    def _seed(self, step: int) -> None:
        passes, inside = divmod(step, self._timeline.steps_per_pass)
        # A resume that has no generator's state to restore must not repeat the pass's draws.
        stream = (self._shard.rank, inside)
        seed = seed_everything if active_code() else torch.manual_seed
        seed(derive_seed(self._setup.seed, "dropout", passes + 1, *(stream if any(stream) else ())))

    def _start(self, training: bool) -> Meter:
        return self._setup.task.start(self.model, training)

    def _read(self, step: int) -> list[Batch | None]:
        """A step's batches, with None where this worker has no rows."""
        setup, train = self._setup, self._setup.train
        passes, inside = divmod(step, self._timeline.steps_per_pass)
        if inside and self._reading and self._reading[0] == step:
            batches = self._reading[1]
        else:
            shard = replace(self._shard, skipped=inside * train.accumulate, epoch=passes + 1)
            seed = derive_seed(setup.seed, "batches", passes + 1)
            batches = setup.dataset.train.train_batches(train.batch_size, seed, setup.device, shard)
        self._reading = step + 1, batches
        return [next(batches) if self._shard.count(n) else None for n in self._timeline.sizes(step)]

    def _gradient(self, meter: Meter, batches: list[Batch | None], sizes: list[int]) -> Tensor:
        """Leaves the gradient that one batch of all the step's examples would give."""
        if len(batches) == 1 and self._shard.workers == 1:
            return self._backward(meter, batches[0], None, last=True)
        if isinstance(meter, OwnMeter) and meter.needs_whole_step:
            with undone(self.model, self._setup.device), self._autocast():
                meter.preview(batches, self._gathered, self._shard.rank)
        losses = [
            self._backward(meter, batch, share, last=number == len(batches))
            for number, (batch, share) in enumerate(
                zip(batches, self._shares(meter, batches, sizes), strict=True), 1
            )
        ]
        return torch.stack(losses).sum()

    def _shares(self, meter: Meter, batches: list[Batch | None], sizes: list[int]) -> Any:
        """What each batch's mean loss counts for. The workers' gradients are averaged."""
        if meter.divides_by_examples:
            rows = [self._shard.count(size) for size in sizes]
            return [count * self._shard.workers / sum(sizes) for count in rows]
        divisors = [meter.divisor(batch) if batch else 0 for batch in batches]
        own = torch.stack([torch.as_tensor(d, device=self._setup.device).float() for d in divisors])
        mean = self._of_all(own.sum())
        return own / mean.where(mean > 0, 1)

    def _backward(
        self, meter: Meter, batch: Batch | None, share: Tensor | float | None, last: bool
    ) -> Tensor:
        assert batch is not None
        with self._autocast():
            loss = meter.step(batch)
        loss = loss if share is None else loss * share
        self._updater.backward(loss)
        return loss.detach()

    def _repeater(
        self, meter: Meter, batches: list[Batch | None], sizes: list[int]
    ) -> Callable[[], Tensor]:
        """Computes the step anew at other weights, with the same draws, and counts nothing."""
        bookmark = Bookmark(self.model, self._setup.device)
        carried = meter.carried() if meter.RECURRENT else None

        def again() -> Tensor:
            exact = self._dtype == torch.float32
            with undone(self.model, self._setup.device), full_precision(exact):
                spare = self._start(training=True)
                if carried:
                    spare.carry_on([carried], WHOLE)
                bookmark.go_back()
                return self._of_all(self._gradient(spare, batches, sizes))

        return again

    def _gathered(self, own: Any) -> list[Any]:
        """What each worker gives."""
        return [own]

    def _agreed(self, dtype: torch.dtype) -> torch.dtype:
        """The precision of all workers, given this one's choice."""
        return dtype

    def _of_all(self, loss: Tensor) -> Tensor:
        """The mean over the workers."""
        return loss

    def _result(self, meter: Meter) -> Metrics:
        return meter.result()

    def _update(self, step: int, loss: Tensor, again: Callable[[], Tensor] | None) -> None:
        every = self._setup.train.log_every
        norm = self._updater.update(every is not None and step % every == 0, again)
        if norm is not None:
            self._logged.append((step, time.time(), self._of_all(loss), norm))
        if self._average:
            self._average.update(step)

    def _swap_average(self) -> None:
        if self._average:
            self._average.swap()

    def evaluate(self, split: Split) -> Metrics:
        setup = self._setup
        with self._evaluating():
            meter = self._start(training=False)
            size = meter.rows or setup.train.eval_batch_size
            self._score(meter, split.eval_batches(size, setup.device, self._shard))
        return self._result(meter)

    def _score(self, meter: Meter, batches: Iterator[Batch]) -> None:
        for batch in batches:
            meter.step(batch)

    def artifacts(self) -> dict[str, bytes]:
        setup = self._setup
        with self._evaluating():
            return setup.task.artifacts(self.model, setup.dataset, setup.device)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """In fp32 and uncompiled, so that the metrics describe the checkpoint on any device."""
        self.model.eval()
        compiled = self._setup.train.compile
        eager = torch.compiler.set_stance("force_eager") if compiled else nullcontext()
        with torch.no_grad(), full_precision(), eager:
            yield

    def weights(self) -> Tensors:
        return self.model.state_dict()

    def training_state(self) -> Tensors:
        state = self._updater.state() | (self._average.state() if self._average else {})
        if self._inside_pass and not self._under_way:
            tensors, layout = pack(self._inside_pass)
            state |= {_TENSORS + name: t for name, t in tensors.items()} | {_LAYOUT: layout}
        return state

    def restore(self, weights: Tensors, training_state: Tensors | None = None) -> None:
        self.model.load_state_dict(weights)
        self._reading, self._inside_pass = None, []
        if training_state is not None:
            self._updater.restore(training_state)
        if training_state and _LAYOUT in training_state:
            tensors = {name.removeprefix(_TENSORS): t for name, t in training_state.items()}
            self._inside_pass = unpack(tensors, training_state[_LAYOUT])
        if self._average:
            self._average.restore(training_state or {})

    def snapshot(self) -> tuple[Tensors, Tensors, MidEpoch]:
        # As in an epoch's checkpoint, the model is the average.
        self._swap_average()
        held = self.weights(), self.training_state()
        weights, state = moved(held, torch.device("cpu"), copy=self._average is not None)
        self._swap_average()
        return weights, state, self.mid_epoch()

    @property
    def has_stepped(self) -> bool:
        """In the epoch that is under way."""
        return self._under_way is not None

    def mid_epoch(self) -> MidEpoch:
        assert self._under_way is not None
        meter, steps = self._under_way
        own = {
            "tally": meter.tally(),
            "carried": meter.carried(),
            "generators": generator_states(self._setup.device),
        }
        return MidEpoch(steps, self._step_metrics(), [own])

    def go_on_from(self, mid_epoch: MidEpoch) -> None:
        self._resumed = mid_epoch
        self._logged = [
            (int(line["step"]), line["time"], line["step_loss"], line["step_grad_norm"])
            for line in mid_epoch.logged
        ]

    def take_step_metrics(self) -> list[Metrics]:
        lines, self._logged = self._step_metrics(), []
        return lines

    def close(self) -> None:
        self._reading = None  # Ends the loader's processes.

    def _step_metrics(self) -> list[Metrics]:
        return [
            {"step": step, "time": when, "step_loss": float(loss), "step_grad_norm": float(norm)}
            for step, when, loss, norm in self._logged
        ]

    def _autocast(self) -> AbstractContextManager[Any]:
        full = self._dtype == torch.float32
        return nullcontext() if full else torch.autocast(self._setup.device.type, self._dtype)


def channels_last(model: nn.Module) -> nn.Module:
    parts = (part for part in model.modules() if "keeps_layout" in vars(part))
    kept = {parameter for part in parts for parameter in part.parameters()}
    for parameter in model.parameters():
        if parameter.dim() == 4 and parameter not in kept:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return model


def _compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
