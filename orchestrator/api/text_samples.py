"""`sample`: text from a stored language model."""

import torch

from orchestrator.data.text.vocabulary import Vocabulary
from orchestrator.errors import BadInput
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.tasks.text_sampling import TextSampler
from orchestrator.trial.build import data_info, load_network


def load_text_sampler(checkpoint: Checkpoint) -> TextSampler:
    info = data_info(checkpoint)
    if not isinstance(info.preprocessing, Vocabulary):
        raise BadInput(
            f"{checkpoint.path} is neither a language model nor a generator of images. "
            "`predict` applies other models."
        )
    model = load_network(checkpoint).module
    return TextSampler(model, info.preprocessing, info.input_shape[0], torch.device("cpu"))
