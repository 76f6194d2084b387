"""What matters only on a GPU, as far as a CPU can show it."""

from collections import namedtuple
from dataclasses import dataclass

import torch

from orchestrator.optim.optimisers import Sgd
from orchestrator.tasks.devices import moved
from orchestrator.training.engine import MidEpoch

Pair = namedtuple("Pair", "scores name")


@dataclass(frozen=True)
class Held:
    scores: torch.Tensor


class Output(dict):
    scores = property(lambda self: self["scores"])


def test_tensors_move_inside_whatever_holds_them():
    scores, other = torch.ones(2, requires_grad=True) * 2, torch.device("meta")
    for holder in (Pair(scores, "a"), Held(scores), Output(scores=scores)):
        (found,) = moved(MidEpoch(1, [], [{"own": [holder]}]), other).workers[0]["own"]
        assert (type(found), found.scores.device) == (type(holder), other)
        assert not found.scores.requires_grad
        assert holder.scores is scores


def test_fused_sgd_outlives_an_overflow_in_its_first_step_and_a_weight_that_joins_later():
    def trained(device):
        early, late = (torch.ones(4, requires_grad=True) for _ in range(2))
        optimiser = Sgd(name="sgd", lr=0.1).build([early, late], torch.device(device))
        scaler = torch.GradScaler("cpu")
        for loss in (lambda: early * torch.inf, lambda: early**2, lambda: early * late):
            optimiser.zero_grad()
            scaler.scale(loss().sum()).backward()
            scaler.step(optimiser)
            scaler.update()
        return early, late

    # This fills memory that is left uninitialised with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(trained("cuda"), trained("cpu"))
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_sgd_of_a_gpu_takes_sparse_gradients():
    def trained(sparse):
        table = torch.nn.Embedding.from_pretrained(torch.ones(4, 2), freeze=False, sparse=sparse)
        optimiser = Sgd(name="sgd", lr=0.1).build(table.parameters(), torch.device("cuda"))
        table(torch.tensor([1, 1, 3])).sum().backward()
        optimiser.step()
        return table.weight

    torch.testing.assert_close(trained(sparse=True), trained(sparse=False))
