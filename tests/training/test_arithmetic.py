import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score
from torch import nn

from orchestrator.data.dataset import Batch
from orchestrator.optim.schedules import SCHEDULES
from orchestrator.tasks.classification import Classification


@given(st.integers(1, 12), st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 99))
def test_metrics_count_every_example_once_however_it_is_batched(classes, sizes, seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(sum(sizes), classes)).astype(np.float32)
    targets = rng.integers(classes, size=len(scores))
    meter = Classification(name="classification").start(nn.Identity(), training=False)
    for batch in zip(*(torch.from_numpy(a).split(sizes) for a in (scores, targets)), strict=True):
        meter.step(Batch(*batch))

    own = scores[np.arange(len(scores)), targets]
    ahead = (scores > own[:, None]).sum(1)
    expected = {
        "loss": np.mean(np.log(np.exp(scores).sum(1)) - own),
        "err1": 100 * np.mean(ahead >= 1),
        "err5": 100 * np.mean(ahead >= 5),
        "macro_f1": f1_score(targets, scores.argmax(1), average="macro"),
    }
    assert meter.result() == pytest.approx(expected, abs=1e-5)


def test_a_network_that_scores_all_classes_alike_is_not_always_right():
    meter = Classification(name="classification").start(nn.Identity(), training=False)
    meter.step(Batch(torch.zeros(10, 10), torch.arange(10)))
    assert meter.result()["err1"] == 90


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"name": "constant", "warmup_epochs": 2}, [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        ({"name": "step", "every": 2, "gamma": 0.1}, [1] * 4 + [0.1] * 4),
        ({"name": "cosine"}, list((1 + np.cos(np.pi * np.arange(8) / 8)) / 2)),
        ({"name": "cosine", "warmup_epochs": 3}, [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1, 1, 0.5]),
        (
            {"name": "one_cycle", "start": 0, "peak_at": 0.5},
            [0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25],
        ),
    ],
)
def test_schedules(schedule, factors):
    rate = SCHEDULES.validate(schedule)
    assert [rate.factor(step, 2, 4) for step in range(8)] == pytest.approx(factors)
