"""SIGKILL to a run's driver, and to the processes that it relies on."""

import pytest

from tests.faults.support import (
    ENDLESS,
    assert_all_end,
    assert_shown_once,
    child,
    suggested,
)
from tests.support import (
    NOISY,
    assert_same_run,
    is_alive,
    mlflow_client,
    mlflow_runs,
    saved_epochs,
    wait_until,
)


def is_linked(output_dir):
    return bool(list(output_dir.glob("runs/*/mlflow.json")))


@pytest.mark.long
def test_a_run_outlives_its_driver_and_then_its_raylet(cli, shell, tmp_path):
    words, output_dir = (*NOISY, "train.epochs=60"), tmp_path / "outputs"
    whole = cli.ok(*words, "launcher=local", "output_dir=whole")
    (tmp_path / "temporary").mkdir()
    driver = shell.start(*words, env={"TMPDIR": str(tmp_path / "temporary")})
    wait_until(lambda: saved_epochs(output_dir) >= 3 and is_linked(output_dir), driver)
    family = driver.children(recursive=True)
    assert child(driver, "worker") in family

    driver.kill()
    driver.wait()

    assert [run["status"] for run in cli.ok("runs")] == ["interrupted"]
    assert_all_end(family)
    assert not list(tmp_path.glob("temporary/tune-*"))
    assert [run.info.status for run in mlflow_runs(mlflow_client(output_dir))] == ["KILLED"]

    epochs, driver = saved_epochs(output_dir), shell.start("resume", "last", "--json")
    wait_until(lambda: saved_epochs(output_dir) > epochs, driver)
    family = driver.children(recursive=True)
    child(driver, "raylet").kill()
    done = shell.finish(driver)

    assert (done.status, done.json["status"]) == (1, "interrupted")
    assert "its raylet was ended by signal 9" in done.err
    assert_all_end(family)

    resumed = shell.ok(*suggested(done.err, "resume"), "launcher=local")

    assert_same_run(resumed, whole)
    assert_shown_once(resumed)


def test_a_driver_killed_while_ray_starts_leaves_nothing(cli, shell):
    driver = shell.start(*ENDLESS, "launcher=ray")
    child(driver, "agent")
    family = driver.children(recursive=True)

    driver.kill()

    assert_all_end(family)
    assert [run["status"] for run in cli.ok("runs")] == ["interrupted"]


def test_the_process_that_writes_to_mlflow_is_replaced(shell, pace, tmp_path):
    pace.allow(2)
    driver = shell.start(*pace.words)
    wait_until(lambda: is_linked(tmp_path / "outputs"), driver)

    (writer := child(driver, "mlflow")).kill()
    wait_until(lambda: not is_alive(writer))
    pace.allow(3)
    done = shell.finish(driver)

    assert done.status == 0
    assert "behind" not in done.err
    assert_shown_once(done.json)
