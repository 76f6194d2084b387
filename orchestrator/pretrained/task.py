"""A pretrained language model predicts each next token. The loss is in nats per scored token."""

from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.pretrained.data.language import LanguageInputs
from orchestrator.schema import Count, NonNegative, Text
from orchestrator.tasks.task import TASKS, Meter, Task
from orchestrator.tasks.totals import Totals


@TASKS.register("causal_lm")
class CausalLanguageModel(Task):
    METRICS = ("loss", "perplexity")

    # For the sample that a finished run logs. A model of chats logs one only for a prompt.
    prompt: Text = ""
    sample_length: Count = 64
    temperature: NonNegative = 0.8

    def auto_size(self, info: DataInfo) -> None:
        _inputs(info)

    def check_output(self, shape: Shape, info: DataInfo) -> None:
        """The model brings its own head."""

    def check_model(self, model: nn.Module, info: DataInfo) -> None:
        """transformers also builds this head on a model such as BERT, which sees its targets."""
        with torch.no_grad():
            scores = model.eval()(torch.tensor([[1, 2], [1, 3]]))[:, 0]
        if not torch.allclose(scores[0], scores[1], atol=1e-5, rtol=1e-4):
            raise BadInput(
                "model.hub: this model looks ahead at the tokens that it should predict. Choose a "
                "causal language model, such as distilbert/distilgpt2."
            )

    def start(self, model: nn.Module, training: bool) -> Meter:
        return _TokenMeter(model)

    def artifacts(
        self, model: nn.Module, dataset: Dataset, device: torch.device
    ) -> dict[str, bytes]:
        if _inputs(dataset.info).chat and not self.prompt:
            return {}
        sampler = _inputs(dataset.info).answerer(model)
        text = sampler.sample(self.prompt, self.sample_length, self.temperature, seed=0)
        return {"sample.txt": text.encode(errors="replace")}


def _inputs(info: DataInfo) -> LanguageInputs:
    if not isinstance(info.preprocessing, LanguageInputs):
        raise BadInput("task: causal_lm needs a pretrained model. Start from +exp=finetune_lm.")
    return info.preprocessing


class _TokenMeter(Meter):
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # Nats, and scored tokens.
        self._totals = Totals(counts=1)

    def divisor(self, batch: Batch) -> Tensor:
        count: Tensor = batch.targets[0].sum()
        return count

    def measure(self, batch: Batch, memory: None) -> tuple[Tensor, Any]:
        _, places, tokens = batch.targets
        nats, count = self._model(batch.inputs, scored=(places, tokens)), self.divisor(batch)
        return nats / count.clamp(min=1), (nats.detach(), count[None])

    def count(self, loss: Tensor, record: Any) -> None:
        self._totals.add_step(*record)

    def result(self) -> dict[str, float]:
        loss = torch.div(*self._totals.sums())
        return {"loss": float(loss), "perplexity": float(loss.exp())}

    def totals(self) -> Any:
        return self._totals.sums()

    def merge(self, totals: Any) -> None:
        self._totals.add_sums(totals)
