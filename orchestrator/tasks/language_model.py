"""Predicting the next token. The loss is in nats per token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.data.shards import Shard
from orchestrator.data.text.token_stream import NO_TARGET
from orchestrator.data.text.vocabulary import UNKNOWN_ID, Vocabulary
from orchestrator.errors import BadInput
from orchestrator.nets.fused_cells import FusedCell
from orchestrator.nets.memory import Memory, carrying
from orchestrator.nets.outputs import scores_of
from orchestrator.nets.recurrent import StepCell
from orchestrator.nets.shapes import Shape, describe, first_of
from orchestrator.schema import Count, NonNegative, Text
from orchestrator.tasks.classification import scorer
from orchestrator.tasks.task import TASKS, Meter, Task, device_of
from orchestrator.tasks.text_sampling import TextSampler
from orchestrator.tasks.totals import Totals


@TASKS.register("language_model")
class LanguageModel(Task):
    METRICS = ("loss", "perplexity", "unknown")

    # Training starts afresh after this many windows. A model that meets its initial state only
    # once an epoch writes nonsense after a short prompt.
    reset_every: Count | None = None
    # Evaluation reads the text in this many rows, if the model carries state along them.
    eval_rows: Count = 32
    # For the sample that a finished run logs.
    prompt: Text = ""
    sample_length: Count = 500
    temperature: NonNegative = 0.8

    def auto_size(self, info: DataInfo) -> int:
        return len(_vocabulary(info).tokens)

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        needed = (*info.input_shape, self.auto_size(info))
        if first_of(shape) != needed:
            raise BadInput(
                f"model.layers: the output is {describe(shape)}, but {describe(needed)} is needed: "
                "a score for every token at every step. Begin the network with an embedding and "
                "end it with {type: fc, nop: auto}, as model=lstm does."
            )

    def check_model(self, model: nn.Module, info: DataInfo) -> None:
        """A network that can see its targets would reach a loss near 0 and learn nothing."""
        window, tokens = info.input_shape[0], self.auto_size(info)
        middle = (window + 1) // 2
        text = torch.full((1, window), tokens - 1)
        changed = text.clone()
        changed[:, middle:] = UNKNOWN_ID
        training = model.training
        try:
            with torch.no_grad():
                first, second = (scorer(model.eval())(ids)[:, :middle] for ids in (text, changed))
        except IndexError:
            raise BadInput(
                f"model.layers: the embedding has room for fewer than the vocabulary's {tokens} "
                "tokens. Leave its nip out."
            ) from None
        finally:
            model.train(training)
        if not torch.allclose(first, second, atol=1e-6, equal_nan=True):
            raise BadInput(
                "model.layers: a step's output depends on later tokens, which are its targets. "
                "A language model needs direction: forward and causal: true throughout."
            )

    def start(self, model: nn.Module, training: bool) -> Meter:
        meter = LanguageModelMeter(scorer(model), self.reset_every if training else None)
        if any(isinstance(layer, StepCell | FusedCell) for layer in model.modules()):
            meter.rows = self.eval_rows
        return meter

    def artifacts(
        self, model: nn.Module, dataset: Dataset, device: torch.device
    ) -> dict[str, bytes]:
        sampler = TextSampler(model, _vocabulary(dataset.info), dataset.info.input_shape[0], device)
        text = sampler.sample(self.prompt, self.sample_length, self.temperature, seed=0)
        return {"sample.txt": text.encode(errors="replace")}


def _vocabulary(info: DataInfo) -> Vocabulary:
    if not isinstance(info.preprocessing, Vocabulary):
        raise BadInput("task: language_model needs text. Add data=text data.path=FILE.")
    return info.preprocessing


class LanguageModelMeter(Meter):
    RECURRENT = True

    def __init__(self, model: nn.Module, reset_every: int | None) -> None:
        self._model, self._reset_every = model, reset_every
        self._windows = 0
        self._memory: Memory = {}
        # Nats, targets, and unknown targets.
        self._totals = Totals(counts=2)

    def memory(self) -> Memory:
        if self._reset_every and self._windows % self._reset_every == 0:
            self._memory.clear()
        self._windows += 1
        return self._memory

    def measure(self, batch: Batch, memory: Memory) -> tuple[Tensor, Any]:
        with carrying(memory := _in_precision(memory, batch.inputs.device.type)):
            scores = scores_of(self._model(batch.inputs)).float().flatten(0, 1)
        targets = batch.targets.flatten()
        nats = F.cross_entropy(scores, targets, ignore_index=NO_TARGET, reduction="sum")
        count, unknown = (targets != NO_TARGET).sum(), (targets == UNKNOWN_ID).sum()
        return torch.div(nats, count), (nats.detach(), torch.stack([count, unknown]), memory)

    def count(self, loss: Tensor, record: Any) -> None:
        nats, counts, self._memory = record
        self._totals.add_step(nats, counts)

    def end_pass(self) -> None:
        self._windows = 0
        self._memory.clear()

    def result(self) -> dict[str, float]:
        nats, count, unknown = self.totals()
        loss = nats / count
        return {"loss": float(loss), "perplexity": float(loss.exp()), "unknown": float(unknown)}

    def totals(self) -> Any:
        return self._totals.sums()

    def merge(self, totals: Any) -> None:
        self._totals.add_sums(totals)

    def state_dict(self) -> Any:
        memory = {
            name: [state.cpu() for state in self._memory[layer]]
            for name, layer in self._model.named_modules()
            if layer in self._memory
        }
        return {"windows": self._windows, "memory": memory}

    def load_state_dict(self, states: list[Any], shard: Shard) -> None:
        self._windows, device = states[0]["windows"], device_of(self._model)
        for name in states[0]["memory"]:
            layer = self._model.get_submodule(name)
            axis = getattr(layer, "STATE_BATCH_AXIS", 0)
            self._memory[layer] = []
            for parts in zip(*(c["memory"][name] for c in states if c["memory"]), strict=True):
                whole = torch.cat(parts, axis)
                rows = torch.arange(whole.shape[axis])[shard.rows(whole.shape[axis])]
                self._memory[layer].append(whole.index_select(axis, rows).to(device))


def _in_precision(memory: Memory, device: str) -> Memory:
    """A copy. The state may come from another kind of device, and so in another precision."""
    half = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return {
        layer: [state if state.dtype == half else state.float() for state in states]
        for layer, states in memory.items()
    }
