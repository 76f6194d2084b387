"""SIGKILL to a sweep's driver."""

import pytest

from scripts.kills.audit import differences
from tests.faults.support import assert_shown_once, folder_of
from tests.support import is_alive, saved_epochs, wait_until

RATES = "optim.lr=tag(log,interval(1e-4,0.3))"

pytestmark = pytest.mark.usefixtures("without_charts")


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        pytest.param(
            ("optim.lr=0.01,0.02,0.05", "optim.momentum=0.5,0.9"), 6, marks=pytest.mark.long
        ),
        pytest.param((RATES, "sweep.search=tpe", "sweep.trials=11"), 11, marks=pytest.mark.long),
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
    assert_shown_once(sweep)
    if "sweep.scheduler=asha" in kind:
        assert "stopped" in [trial["status"] for trial in sweep["trials"][len(before["trials"]) :]]
        whole = cli.ok(*words, "launcher=local", "output_dir=whole")
        assert list(differences(folder_of(sweep), folder_of(whole))) == []
