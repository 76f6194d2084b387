"""A trial among others on a card is its eager, solitary twin, bit for bit."""

import pytest

from tests.experiments import experiment
from tests.second_device.support import EAGER, NOISY, SMALL, assert_same_sweep

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")
# Several turns in each epoch, so that the lanes do overlap on the card.
LONGER = *SMALL, "resources.cpus=1", *NOISY, "data.limit=300", "train.batch_size=8"


def test_trials_that_differ_join_and_leave(as_alone):
    as_alone(*LONGER, "optim=sgd,adamw", "train.precision=fp32,bf16,fp16")


def test_cifar_trials(as_alone):
    as_alone(*experiment("cifar"), "train.epochs=4", "seed=1,2,3")


def test_recurrent_dropout_is_each_trial_s_own(as_alone):
    words = *experiment("lstm"), "model.layers.1.depth=2", "model.layers.1.dropout=0.5"
    as_alone(*words, "train.epochs=2", "train.batch_size=2", "seed=1,2,3")


def test_auto_gives_built_in_trials_lanes_on_ray(ray_installed, cli):
    words = "-m", *LONGER, "seed=1,2,3"
    done = cli(*words, "launcher=ray", "resources.gpus=auto", "--json")
    assert done.status == 0 and "as many at a time as fill" in done.err, done.err
    assert "not replayed" not in done.err and "each trial gets" not in done.err
    assert_same_sweep(done.json, cli.ok(*words, "resources.gpus=1", EAGER))
