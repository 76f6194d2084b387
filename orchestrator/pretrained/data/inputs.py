"""What the datasets for pretrained models have in common."""

import json
import sys
from abc import abstractmethod
from typing import Any, Self

from orchestrator.data.dataset import DataConfig, DataInfo
from orchestrator.data.preprocessing import Preprocessing
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.pretrained.base import Head
from orchestrator.pretrained.files import Files, content, pack
from orchestrator.pretrained.loading import load_tokenizer
from orchestrator.pretrained.source import CONFIG, Source

# Their first two positions are reserved for padding.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


class PretrainedInputs(Preprocessing):
    """With these files, a checkpoint that has all the weights needs nothing else."""

    LIBRARIES = ("transformers", "peft")

    files: Files

    @abstractmethod
    def head(self, outputs: int | None) -> Head:
        """What the model must end in, for a task whose `auto_size` is `outputs`."""

    @abstractmethod
    def processor(self) -> Any:
        """The `transformers` object that prepares inputs in the same way."""

    @abstractmethod
    def example(self, shape: Shape) -> Any:
        """A small made-up batch, ready for the model."""

    def generation_settings(self) -> dict[str, Any] | None:
        """What an exported model's generation_config.json holds, if it writes text."""
        return None

    @classmethod
    def of(cls, fitted: DataInfo | None) -> Self | None:
        return fitted.preprocessing if fitted and isinstance(fitted.preprocessing, cls) else None


class PretrainedData(DataConfig):
    # Set from the `model` section as a run begins: see `pinning.pinned`.
    model: Source | None = None

    def model_files(self, fitted: PretrainedInputs | None) -> Files:
        if self.model is None:
            raise BadInput(
                f"data: data={self.name} prepares inputs for a pretrained model. Add "
                "model=hub model.hub=NAME."
            )
        return fitted.files if fitted else pack(self.model.folder())


def position_limit(files: Files) -> int:
    config = settings(files, CONFIG)
    positions = config.get("max_position_embeddings") or config.get("n_positions") or sys.maxsize
    return positions - 2 if config.get("model_type") in _OFFSET_POSITIONS else positions


def token_limit(files: Files) -> int:
    return min(int(load_tokenizer(files).model_max_length), position_limit(files))


def most_tokens(files: Files, asked: int | None, usual: int) -> int:
    """`data.max_length`, which must lie within the model's own limit."""
    limit = token_limit(files)
    if asked and asked > limit:
        raise BadInput(f"data.max_length: this model takes at most {limit} tokens, not {asked}.")
    return asked or min(usual, limit)


def settings(files: Files, name: str) -> dict[str, Any]:
    """What one of the model's JSON files holds."""
    try:
        return dict(json.loads(content(files, name)))
    except (ValueError, TypeError) as error:
        raise BadInput(f"model.hub: the model's {name} is damaged ({error}).") from None
