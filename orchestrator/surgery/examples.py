"""Made-up inputs on which to compare a network with its rewritten or exported self."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.errors import BadInput
from orchestrator.nets.growing import growing
from orchestrator.nets.network import Network
from orchestrator.nets.shapes import Shape, describe
from orchestrator.surgery.agreement import outputs_of


def example_input(network: Network, count: int) -> Any:
    """The first of these that it takes: token ids, standard normal values, or ones and twos."""
    generator = torch.Generator().manual_seed(count)
    for module in growing(network.module).values():
        return module.example_input(network, count, generator)
    embeddings = [part for part in network.module.modules() if isinstance(part, nn.Embedding)]
    tokens = min((embedding.num_embeddings for embedding in embeddings), default=0)
    makers: list[Callable[[tuple[int, ...]], Tensor]] = [
        lambda size: torch.randn(size, generator=generator),
        # Valid as ids, lengths and plain values alike.
        lambda size: torch.randint(1, 3, size, generator=generator).float(),
    ]
    if tokens and not isinstance(network.input_shape, list):
        makers.insert(0, lambda size: torch.randint(tokens, size, generator=generator))
    for make in makers:
        batch = _filled(network.input_shape, count, make)
        try:
            outputs_of(network.module, (batch,))
        except Exception as error:  # The user's own module can raise anything.
            problem = error
        else:
            return batch
    raise BadInput(
        f"The model does not run on made-up inputs shaped Nx{describe(network.input_shape)} "
        f"({problem}), so no change to it can be checked. Export it as a plain checkpoint."
    )


def _filled(shape: Shape, count: int, make: Callable[[tuple[int, ...]], Tensor]) -> Any:
    if isinstance(shape, list):
        return [_filled(part, count, make) for part in shape]
    return make((count, *shape))
