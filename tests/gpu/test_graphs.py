"""A replayed run is its eager twin, or else is not replayed and says why."""

from pathlib import Path

import pytest

from tests.second_device.support import EAGER, NOISY, SMALL
from tests.support import assert_same_run

pytestmark = pytest.mark.usefixtures("without_pictures")
# The simulated card rounds by the number of threads, which its backward passes keep for good.
ONE_THREAD = *SMALL, "resources.cpus=1"

SOURCE = """
from torch import nn


class Net(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.dropout = quirk, nn.Dropout(0.3)
        self.first, self.last = nn.Linear(64, 8), nn.Linear(8, 10)

    def forward(self, x):
        x = self.dropout(self.first(x.flatten(1)))
        if self.quirk == "reads" and self.training:
            x = x / max(x.detach().abs().max().item(), 1)
        if self.quirk == "pools":  # Each window is one number, so no sum's order can vary.
            x = nn.functional.adaptive_avg_pool2d(x[:, None, None], (1, 8)).flatten(1)
        return self.last(x)
"""


def own(quirk):
    Path("quirks.py").write_text(SOURCE)
    return *ONE_THREAD, f"model={{_target_:quirks.Net,quirk:{quirk}}}", "train.graph=true"


@pytest.mark.parametrize(
    "words",
    [
        ("optim=adamw", "train.precision=fp16", "train.clip_norm=1"),
        ("optim=nesterov", "train.precision=fp16", "train.accumulate=2"),
        ("optim=adamw", "train.accumulate=3", "train.batch_size=8", "train.log_every=2"),
        ("optim=nesterov", "train.ema=0.9", "train.precision=fp32"),
    ],
    ids=["fp16", "fp16-sgd", "accumulation", "average"],
)
def test_all_that_changes_from_step_to_step_goes_on_changing(twins, words):
    twins(*ONE_THREAD, *NOISY, "train.epochs=4", *words)


def test_kernels_that_are_not_deterministic_are_replayed_too(cli, replays):
    done = cli(*ONE_THREAD, *NOISY, "train.deterministic=false", "--json")
    assert done.status == 0 and "not replayed" not in done.err and replays, done.err
    strict = cli.ok(*ONE_THREAD, *NOISY)["metrics"]["val_loss"]
    assert done.json["metrics"]["val_loss"] == pytest.approx(strict, rel=0.05)


def test_a_failed_capture_costs_nothing_but_speed(cli, twins, replays):
    done = cli(*own("reads"), "--json")
    assert "The training step is not replayed as a CUDA graph: it cannot be captured" in done.err
    assert done.status == 0, done.err
    assert_same_run(done.json, cli.ok(*own("reads"), EAGER))
    replays.clear()
    twins(*own("plain"))  # The process captures as before.


@pytest.mark.filterwarnings("ignore:.*does not have a deterministic implementation")
def test_an_operation_without_a_deterministic_kernel_is_named_and_the_run_goes_on(cli):
    done = cli(*own("pools"), "--json")
    assert done.status == 0 and done.err.count("no deterministic kernel for") == 1, done.err
    assert "adaptive_avg_pool2d_backward" in done.err
    assert_same_run(done.json, cli.ok(*own("pools"), EAGER))
