import pytest

from tests.support import (
    QUICK,
    assert_same_run,
    crash_states,
    is_alive,
    logged_steps,
    mlflow_client,
    mlflow_runs,
    saved_epochs,
    wait_until,
)

RATES = "optim.lr=tag(log,interval(1e-4,0.3))"

pytestmark = pytest.mark.usefixtures("without_charts")


def assert_same_sweep(first, second):
    for ours, theirs in zip(first["trials"], second["trials"], strict=True):
        assert (ours["params"], ours["status"]) == (theirs["params"], theirs["status"])
        assert_same_run(ours, theirs)


@pytest.mark.parametrize(
    "kind",
    [
        ("sweep.scheduler=asha", "sweep.trials=5", "sweep.fuse=off"),
        ("sweep.scheduler=asha", "sweep.trials=5"),
        ("sweep.scheduler=pbt", "sweep.trials=4", "sweep.pbt.every=1", "sweep.fuse=off"),
        ("sweep.scheduler=pbt", "sweep.trials=4", "sweep.pbt.every=1"),
        ("sweep.trials=2", "sweep.seeds=2", "sweep.confirm=1", "sweep.confirm_seeds=2"),
    ],
    ids=["asha", "fused asha", "pbt", "fused pbt", "confirm"],
)
def test_a_sweep_killed_between_two_writes_ends_as_if_it_was_not(cli, tmp_path, kind):
    small = ("data.limit=40", "model.layers.1.nop=4")
    with crash_states(tmp_path / "outputs", tmp_path / "states", every=11) as states:
        whole = cli.ok("-m", *QUICK, *small, RATES, *kind)
    resumable = [state for state in states if list(state.glob("sweeps/[!.]*"))]
    assert len(resumable) > 10
    for state in resumable:
        assert_same_sweep(cli.ok("resume", "last", f"output_dir={state}"), whole)


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        (("optim.lr=0.01,0.02,0.05", "optim.momentum=0.5,0.9"), 6),
        ((RATES, "sweep.search=tpe", "sweep.trials=11"), 11),
        ((RATES, "sweep.scheduler=asha", "sweep.trials=10", "sweep.max_concurrent=1"), 10),
    ],
    ids=["grid", "tpe", "serial asha"],
)
def test_sigkill_of_the_driver_on_ray(cli, shell, tmp_path, kind, count):
    words = ("-m", "+exp=digits", "resources.cpus=1", "train.epochs=12", "sweep.fuse=off", *kind)
    output_dir = tmp_path / "outputs"
    driver = shell.start(*words)
    wait_until(lambda: saved_epochs(output_dir) >= 28, driver)
    family = driver.children(recursive=True)
    driver.kill()
    driver.wait()
    before = cli.ok("runs", "last")
    assert before["status"] == "interrupted"

    sweep = shell.ok("resume", "last")

    assert not any(map(is_alive, family))
    assert (sweep["status"], len(sweep["trials"])) == ("finished", count)
    by_id = {trial["run"]: trial for trial in sweep["trials"]}
    ended = [trial for trial in before["trials"] if trial["status"] != "interrupted"]
    assert ended
    # The timings among the metrics would show a second training.
    assert all(by_id[trial["run"]]["metrics"] == trial["metrics"] for trial in ended)
    client = mlflow_client(output_dir)
    runs = {run.info.run_id: run.info.status for run in mlflow_runs(client)}
    assert len(runs) == count + 1
    for trial in sweep["trials"]:
        assert runs[trial["mlflow_run"]] == "FINISHED"
        assert logged_steps(client, trial["mlflow_run"]) == list(range(1, trial["epochs"] + 1))
    if "sweep.scheduler=asha" in kind:
        assert "stopped" in [trial["status"] for trial in sweep["trials"][len(before["trials"]) :]]
        assert_same_sweep(sweep, cli.ok(*words, "launcher=local", "output_dir=whole"))
