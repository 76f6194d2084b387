import pytest

from tests.experiments import EXPERIMENTS, experiment
from tests.support import assert_same_run


@pytest.mark.usefixtures("without_pictures")
@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name != "ctr"])
def test_an_experiment_is_replayed_as_it_runs_eagerly(twins, name):
    twins(*experiment(name), "train.epochs=4")


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_trains_on_a_gpu_and_scores_the_same_on_the_cpu(cli, name):
    run = cli.ok(*experiment(name), "resources.gpus=1", "train.epochs=1")
    run = cli.ok("resume", run["run"], "train.epochs=2")
    scored = cli.ok("eval", run["run"], "resources.gpus=0")
    # TF32 would be about a hundred times further off.
    assert scored["metrics"]["val_loss"] == pytest.approx(run["metrics"]["val_loss"], rel=1e-5)


@pytest.mark.usefixtures("without_pictures")
def test_the_same_command_gives_the_same_weights(cli):
    words = *experiment("cifar"), "train.epochs=3"
    assert_same_run(cli.ok(*words), cli.ok(*words))


def test_doctor_finds_the_card_and_nothing_to_mend(real_card, cli):
    found = cli.ok("doctor")
    assert found["gpus"][0]["memory_gib"] > 0
    assert found["problems"] == []
