import pytest

from tests.experiments import EXPERIMENTS, experiment


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_trains_on_a_gpu_and_scores_the_same_on_the_cpu(cli, name):
    run = cli.ok(*experiment(name), "resources.gpus=1", "train.epochs=1")
    run = cli.ok("resume", run["run"], "train.epochs=2")
    scored = cli.ok("eval", run["run"], "resources.gpus=0")
    # TF32 would be about a hundred times further off.
    assert scored["metrics"]["val_loss"] == pytest.approx(run["metrics"]["val_loss"], rel=1e-5)


def test_doctor_finds_the_card_and_nothing_to_mend(cli):
    found = cli.ok("doctor")
    assert found["gpus"][0]["memory_gib"] > 0
    assert found["problems"] == []
