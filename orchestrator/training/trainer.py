"""The one trainer: it takes a model through its epochs, step by step, in this process."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.cuda import Lane, is_cuda, is_large, mark, note_size
from orchestrator.data.dataset import Feed, Split
from orchestrator.data.shards import WHOLE, Shard
from orchestrator.errors import BadInput
from orchestrator.nets.compiling import compile_in_place
from orchestrator.optim.selection import choose_trained
from orchestrator.seeds import derive_seed
from orchestrator.tasks.devices import moved
from orchestrator.tasks.own import OwnMeter
from orchestrator.tasks.task import Meter
from orchestrator.training.engine import (
    ENGINES,
    NO_PAST,
    Engine,
    EngineConfig,
    Metrics,
    MidEpoch,
    Past,
    Position,
    Setup,
    State,
)
from orchestrator.training.generators import generator_states, restore_generators
from orchestrator.training.graphs import Graphs, Replayer, obstacle
from orchestrator.training.kernels import Kernels, full_precision
from orchestrator.training.snapshots import Bookmark, undone
from orchestrator.training.step import Stepped, TrainStep, Update
from orchestrator.training.timeline import Timeline
from orchestrator.training.updater import Settings, Updater
from orchestrator.usercode.importing import active_code
from orchestrator.usercode.randomness import seed_everything, seed_host
from orchestrator.usercode.serialising import pack, unpack
from orchestrator.waiting import Waiting

# Reading the loss makes the host wait for a GPU, and a worker for the others.
_STEPS_PER_LOSS_CHECK = 200
# A trial gives the card this many steps at a turn, and is never more turns ahead of it than so.
_STEPS_PER_TURN, _TURNS_AHEAD = 16, 4
_FEW_BATCHES = 64
NO_CLOSURE_IN_FP16 = "train.precision: an optimiser with a closure needs fp32 or bf16."
# In the training state, after a report that falls inside a pass over the data.
_TENSORS, _LAYOUT = "pass/", "pass_layout"


@ENGINES.register("local")
class LocalEngineConfig(EngineConfig):
    EXTENDED = True

    def build(self, setup: Setup) -> Engine:
        return Trainer(setup)


class Trainer(Engine):
    """A step is one update of the weights, after `train.accumulate` batches.

    Data parallelism and stacking derive from it, and replace the parts that they share out.
    """

    STEP = TrainStep

    def __init__(self, setup: Setup, shard: Shard = WHOLE) -> None:
        train, device = setup.train, setup.device
        self._setup, self._needs_closure = setup, setup.optim.needs_closure()
        length, *others = setup.dataset.info.input_shape or [1]
        is_sequence = isinstance(length, int) and not others
        note_size(setup.model, train.batch_size * (length if is_sequence else 1))
        self.model = setup.model.to(device)
        if not self._needs_closure:  # LBFGS views every gradient as flat.
            channels_last(self.model)
        if train.compile:
            # Or else the graphs of a worker's earlier trials would count towards PyTorch's limit.
            torch.compiler.reset()
            compile_in_place(self.model)
        self._frozen_statistics = choose_trained(self.model, train.trainable, train.freeze)
        # Whether or not steps are replayed, so that `train.graph` changes no result.
        bucketed = is_cuda(device) and not is_large(self.model)
        packed = vars(self.model).get("takes_packed", False)
        self._shard = replace(shard, bucketed=bucketed, packed=packed)
        dtype = self._agreed(_compute_dtype(train.precision, device))
        if self._needs_closure and dtype == torch.float16:
            raise BadInput(NO_CLOSURE_IN_FP16)
        self._updater = self._make_updater(scaled=dtype == torch.float16)
        self._step = self.STEP(self._updater, device, dtype)

        self._notices: list[str] = []
        recover, say = self._updater.abandon_step, self._notices.append
        kernels = Kernels(self.model, device, train.deterministic, recover, say)
        self._graphs = Graphs(Lane.current, kernels, recover, say, insists=train.graph is True)
        self._training = Replayer("The training step", self._graphs, dtype == torch.float32)
        self._evaluation = Replayer("Evaluation", self._graphs, fp32=True)
        self._marks: deque[Any] = deque(maxlen=_TURNS_AHEAD)

        self._logged: list[tuple[int, float, Tensor | float, Tensor | float]] = []
        self._resumed: MidEpoch | None = None
        # The meter of the epoch that is under way, and its steps so far.
        self._under_way: tuple[Meter, int] | None = None
        # The step that these feeds go on with.
        self._reading: tuple[int, Iterator[Feed]] | None = None
        # After a report inside a pass over the data: what each worker goes on with.
        self._inside_pass: list[dict[str, Any]] = []

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._setup.train, self._setup.dataset.train)

    def train_epoch(
        self, epoch: int, past: Past = NO_PAST
    ) -> Generator[Position | Waiting, None, Metrics]:
        """How often a run reports changes nothing in what it learns."""
        timeline, resumed, self._resumed = self._timeline, self._resumed, None
        steps, begun = timeline.before_report(epoch, past.steps), resumed.steps if resumed else 0
        settings, rate = self._updater.schedule(timeline, past.series, steps[begun:])
        yield Position(begun, len(steps))
        meter, done = self._begin(steps.start + begun, resumed), begun
        for done, step in enumerate(steps[begun:], begun + 1):
            if done > 1 and step % timeline.steps_per_pass == 0:
                meter.end_pass()
                self._seed(step)
            stepped = self._take_step(meter, step, next(settings))
            if done % _STEPS_PER_TURN == 0:
                yield from self._turn(_STEPS_PER_TURN)
            if done % _STEPS_PER_LOSS_CHECK == 0:
                yield from self._catch_up()
            if stepped.diverged or (done % _STEPS_PER_LOSS_CHECK == 0 and self._diverged(stepped)):
                break
            if stepped.norm is not None:
                self._logged.append((step + 1, time.time(), self._mean(stepped.loss), stepped.norm))
            self._under_way = meter, done
            yield Position(done, len(steps))
        yield from self._catch_up(done % _STEPS_PER_TURN)
        self._end(meter, steps.stop)
        metrics = {f"train_{name}": value for name, value in self._result(meter).items()}
        return metrics | {"lr": rate(steps.stop - 1)}

    def _take_step(self, meter: Meter, step: int, settings: Settings) -> Stepped:
        feeds, sizes = self._read(step), self._timeline.sizes(step)
        every = self._setup.train.log_every
        closure = self._closure(meter, feeds, sizes) if self._needs_closure else None
        update = Update(settings, every is not None and (step + 1) % every == 0, closure)
        return self._through_batches(meter, feeds, sizes, update)

    def _through_batches(
        self, meter: Meter, feeds: list[Feed | None], sizes: list[int], update: Update | None
    ) -> Stepped:
        """Their gradient is the one that a single batch of all their examples would give."""
        shares: Any = [None]
        if len(feeds) > 1 or self._shard.workers > 1:
            shares = self._shares(meter, feeds, sizes)
            self._updater.keeps_sums = self._training.is_on
        step, changing, loss = partial(self._step, meter), partial(self._changing, meter), None
        for number, (feed, share) in enumerate(zip(feeds, shares, strict=True), 1):
            is_last = number == len(feeds)
            memory = meter.memory() if feed else None
            arguments = feed, memory, share, loss, is_last, update if is_last else None
            is_rare = sizes[-1] != self._timeline.usual_size
            stepped = self._training(step, arguments, changing, is_rare)
            self._count(meter, stepped.mean, stepped.record)
            loss = stepped.loss
        return stepped

    def _shares(self, meter: Meter, feeds: list[Feed | None], sizes: list[int]) -> Any:
        """What each batch's mean loss counts for. The workers' gradients are averaged."""
        device, shard = self._setup.device, self._shard
        if isinstance(meter, OwnMeter) and meter.needs_whole_step:
            self._training.give_up("task.loss needs all the batches of a step at once")
            batches = [feed and feed.batch() for feed in feeds]
            preview = partial(meter.preview, batches, self._gathered, shard.rank)
            with undone(self.model, device), self._step.autocast():
                self._graphs.kernels.run(preview, self._training.fp32)
        if meter.divides_by_examples:
            return [shard.count(size) * shard.workers / sum(sizes) for size in sizes]
        divisors = [meter.divisor(feed.batch()) if feed else 0 for feed in feeds]
        own = torch.stack([torch.as_tensor(d, device=device).float() for d in divisors])
        mean = self._mean(own.sum())
        return own / mean.where(mean > 0, 1)

    def _closure(
        self, meter: Meter, feeds: list[Feed | None], sizes: list[int]
    ) -> Callable[[], Tensor]:
        """Computes the step anew at other weights, with the same draws, and counts nothing."""
        bookmark = Bookmark(self.model, self._setup.device)
        state = meter.state_dict() if meter.RECURRENT else None

        def again() -> Tensor:
            with undone(self.model, self._setup.device):
                spare = self._start(training=True)
                if state:
                    spare.load_state_dict([state], WHOLE)
                bookmark.go_back()
                return self._mean(self._through_batches(spare, feeds, sizes, None).loss)

        return again

    def _diverged(self, stepped: Stepped) -> bool:
        return not math.isfinite(self._mean(stepped.loss).item())

    def _turn(self, steps: int = 0) -> Iterator[Waiting]:
        """Lets the other lanes have theirs."""
        if self._graphs.lane:
            self._marks.append(mark(self._setup.device))
            is_ahead = len(self._marks) == _TURNS_AHEAD
            yield Waiting(self._marks[0].query if is_ahead else lambda: True, steps, self._kind)

    def _catch_up(self, steps: int = 0) -> Iterator[Waiting]:
        """Comes before the host reads from the card, which would hold up every lane."""
        if self._graphs.lane:
            yield Waiting(mark(self._setup.device).query, steps, self._kind)

    @cached_property
    def _kind(self) -> tuple[int, ...]:
        train, weights = self._setup.train, sum(p.numel() for p in self.model.parameters())
        return weights, train.batch_size, train.accumulate

    def _begin(self, step: int, resumed: MidEpoch | None) -> Meter:
        # Population-based training may pass on the state of a trial with another batch size.
        alike = [
            w for w in self._inside_pass if w["steps_per_pass"] == self._timeline.steps_per_pass
        ]
        shard, workers = self._shard, resumed.workers if resumed else alike
        self._seed(step)
        self._updater.swap_average()
        self.model.train()
        for module in self._frozen_statistics:
            module.eval()
        meter = self._start(training=True)
        self._admit(meter, self._training)
        for worker in workers[shard.rank :: shard.workers]:
            if worker["tally"] is not None:
                meter.merge(worker["tally"])
        if resumed or (workers and meter.RECURRENT):
            meter.load_state_dict([worker["carried"] for worker in workers], shard)
        if shard.rank < len(workers):
            restore_generators(workers[shard.rank]["generators"], self._setup.device)
        return meter

    def _end(self, meter: Meter, step: int) -> None:
        self._under_way, self._inside_pass = None, []
        if step % self._timeline.steps_per_pass:
            own = {
                "tally": None,
                "carried": meter.state_dict() if meter.RECURRENT else None,
                "generators": generator_states(self._setup.device),
                "steps_per_pass": self._timeline.steps_per_pass,
            }
            self._inside_pass = self._gathered(own)
        else:
            meter.end_pass()
            self._reading = None
        self._updater.swap_average()

    def _admit(self, meter: Meter, replayer: Replayer) -> None:
        """Turns replay off where it is not known to be right."""
        if not replayer.is_on:
            return
        if self._setup.train.graph is False:
            replayer.give_up(None)
        elif reason := meter.obstacle or obstacle(self._setup):
            replayer.give_up(reason)
        elif self._needs_closure and replayer is self._training:
            replayer.give_up("the optimiser decides on the host how often to compute the loss")
        elif meter.instances:
            self._graphs.proven.clear()

    def _changing(self, meter: Meter) -> list[Any]:
        return [self.model, *meter.instances, self._updater.changing()]

    def _seed(self, step: int) -> None:
        passes, inside = divmod(step, self._timeline.steps_per_pass)
        # A resume that has no generator's state to restore must not repeat the pass's draws.
        stream = (self._shard.rank, inside)
        seed = derive_seed(
            self._setup.seed, "dropout", passes + 1, *(stream if any(stream) else ())
        )
        if active_code() or self._setup.device.type != "cpu":
            seed_everything(seed)
        else:
            seed_host(seed)  # Seeding every device takes a millisecond.

    def _read(self, step: int) -> list[Feed | None]:
        """A step's batches, with None where this worker has no rows."""
        passes, inside = divmod(step, self._timeline.steps_per_pass)
        if inside and self._reading and self._reading[0] == step:
            feeds = self._reading[1]
        else:
            skipped = inside * self._setup.train.accumulate
            shard = replace(self._shard, skipped=skipped, epoch=passes + 1)
            feeds = self._feeds(self._setup.seed, shard)
        self._reading = step + 1, feeds
        return [next(feeds) if self._shard.count(n) else None for n in self._timeline.sizes(step)]

    def _feeds(self, seed: int, shard: Shard) -> Iterator[Feed]:
        setup, seed = self._setup, derive_seed(seed, "batches", shard.epoch or 1)
        return setup.dataset.train.train_feeds(setup.train.batch_size, seed, setup.device, shard)

    def evaluate(self, split: Split) -> Generator[Waiting, None, Metrics]:
        """In fp32 and uncompiled, so that the metrics describe the checkpoint on any device."""
        setup, usual = self._setup, None
        meter = self._start(training=False)
        self._admit(meter, self._evaluation)
        self.model.eval()

        def measure(feed: Feed, memory: Any) -> tuple[Tensor, Any]:
            return meter.measure(feed.batch(), memory)

        size, changing = meter.rows or setup.train.eval_batch_size, [self.model, *meter.instances]
        for number, feed in enumerate(split.eval_feeds(size, setup.device, self._shard), 1):
            usual, arguments = usual or feed.size, (feed, meter.memory())
            # A test split is scored only once.
            is_rare = feed.size != usual or (
                split is not setup.dataset.val and number < _FEW_BATCHES
            )
            with torch.no_grad(), self._uncompiled():
                measured = self._evaluation(measure, arguments, changing.copy, is_rare)
                self._count(meter, *measured)
            if number % _STEPS_PER_TURN == 0:
                yield from self._turn()
        yield from self._catch_up()
        return self._result(meter)

    def artifacts(self) -> dict[str, bytes]:
        setup = self._setup
        with torch.no_grad(), full_precision(), self._uncompiled():
            return setup.task.artifacts(self.model.eval(), setup.dataset, setup.device)

    def _uncompiled(self) -> AbstractContextManager[Any]:
        compiled = self._setup.train.compile
        return torch.compiler.set_stance("force_eager") if compiled else nullcontext()

    def state_dict(self) -> State:
        if self._under_way is None:
            state = self._updater.state_dict()
            if self._inside_pass:
                tensors, layout = pack(self._inside_pass)
                state |= {_TENSORS + name: t for name, t in tensors.items()} | {_LAYOUT: layout}
            return State(self.model.state_dict(), state)
        # As in an epoch's checkpoint, the model is the average.
        self._updater.swap_average()
        held, is_swapped = (
            (self.model.state_dict(), self._updater.state_dict()),
            self._setup.train.ema,
        )
        weights, state = moved(held, torch.device("cpu"), copy=is_swapped is not None)
        self._updater.swap_average()
        return State(weights, state, self.mid_epoch())

    def load_state_dict(self, state: State) -> None:
        self._graphs.proven.clear()  # The optimiser gets other tensors.
        self.model.load_state_dict(state.weights)
        self._updater.load_state_dict(training := state.training)
        self._reading, self._inside_pass, self._resumed = None, [], state.mid_epoch
        if training and _LAYOUT in training:
            tensors = {name.removeprefix(_TENSORS): t for name, t in training.items()}
            self._inside_pass = unpack(tensors, training[_LAYOUT])
        self._logged = [
            (int(line["step"]), line["time"], line["step_loss"], line["step_grad_norm"])
            for line in (state.mid_epoch.logged if state.mid_epoch else ())
        ]

    def mid_epoch(self) -> MidEpoch | None:
        if self._under_way is None:
            return None
        meter, steps = self._under_way
        own = {
            "tally": meter.totals(),
            "carried": meter.state_dict(),
            "generators": generator_states(self._setup.device),
        }
        return MidEpoch(steps, self._step_metrics(), [own])

    def take_step_metrics(self) -> list[Metrics]:
        lines, self._logged = self._step_metrics(), []
        return lines

    def _step_metrics(self) -> list[Metrics]:
        return [
            {"step": step, "time": when, "step_loss": float(loss), "step_grad_norm": float(norm)}
            for step, when, loss, norm in self._logged
        ]

    def take_notices(self) -> list[str]:
        notices = self._notices.copy()
        self._notices.clear()
        return notices

    def close(self) -> None:
        self._reading = None  # Ends the loader's processes.
        self._graphs.proven.clear()

    # What several workers, or a stack of models, do in another way.

    def _make_updater(self, scaled: bool) -> Updater:
        return Updater(self._setup, scaled)

    def _start(self, training: bool) -> Meter:
        return self._setup.task.start(self.model, training)

    def _count(self, meter: Meter, mean: Any, record: Any) -> None:
        meter.count(mean, record)

    def _result(self, meter: Meter) -> Metrics:
        return meter.result()

    def _gathered(self, own: Any) -> list[Any]:
        """What each worker gives."""
        return [own]

    def _agreed(self, dtype: torch.dtype) -> torch.dtype:
        """The precision of all workers, given this one's choice."""
        return dtype

    def _mean(self, loss: Tensor) -> Tensor:
        """Over the workers."""
        return loss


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
