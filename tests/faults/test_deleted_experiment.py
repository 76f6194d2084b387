"""The MLflow experiment was deleted."""

import pytest

from tests.faults.support import assert_shown_once, said
from tests.support import wait_until


def delete_experiment(gateway):
    """From here on, the gateway looks at the experiment that should take its place."""
    name = gateway.experiment
    gateway.client.delete_experiment(gateway.client.get_experiment_by_name(name).experiment_id)
    gateway.experiment = f"{name}-2"
    return f"The MLflow experiment '{name}' was deleted. Using '{name}-2'."


@pytest.mark.long
def test_a_launch_says_so_without_waiting_for_an_epoch(shell, pace, gateway):
    words = gateway.words
    gateway.client.create_experiment(gateway.experiment)
    notice = delete_experiment(gateway)

    driver = shell.start(*pace.words, *words)
    wait_until(lambda: notice in said(shell, driver), driver)
    pace.allow(3)

    assert_shown_once(shell.finish(driver).json, gateway=gateway)


def test_a_sweep_at_work_moves_with_the_trials_that_have_ended(shell, pace, gateway):
    pace.allow(1)
    driver = shell.start("-m", *pace.words, "train.epochs=1,2", *gateway.words)
    wait_until(lambda: "FINISHED" in [run.info.status for run in gateway.runs()], driver)

    notice = delete_experiment(gateway)
    pace.allow(2)
    done = shell.finish(driver)

    assert (done.status, done.err.count(notice)) == (0, 1)
    assert "behind" not in done.err
    assert_shown_once(done.json, gateway=gateway)
