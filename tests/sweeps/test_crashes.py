import pytest

from tests.support import (
    QUICK,
    assert_same_run,
    crash_states,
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
        pytest.param(
            ("sweep.scheduler=asha", "sweep.trials=5", "sweep.fuse=off"), marks=pytest.mark.long
        ),
        ("sweep.scheduler=asha", "sweep.trials=5"),
        pytest.param(
            ("sweep.scheduler=pbt", "sweep.trials=4", "sweep.pbt.every=1", "sweep.fuse=off"),
            marks=pytest.mark.long,
        ),
        ("sweep.scheduler=pbt", "sweep.trials=4", "sweep.pbt.every=1"),
        ("sweep.trials=2", "sweep.seeds=2", "sweep.confirm=1", "sweep.confirm_seeds=2"),
        ("sweep.scheduler=promote", "sweep.budget_epochs=12", "train.epochs=5", "sweep.fuse=off"),
    ],
    ids=["asha", "fused asha", "pbt", "fused pbt", "confirm", "promote"],
)
def test_a_sweep_killed_between_two_writes_ends_as_if_it_was_not(cli, tmp_path, kind):
    small = ("data.limit=40", "model.layers.1.nop=4")
    with crash_states(tmp_path / "outputs", tmp_path / "states", every=11) as states:
        whole = cli.ok("-m", *QUICK, *small, RATES, *kind)
    resumable = [state for state in states if list(state.glob("sweeps/[!.]*"))]
    assert len(resumable) > 10
    for state in resumable:
        assert_same_sweep(cli.ok("resume", "last", f"output_dir={state}"), whole)
