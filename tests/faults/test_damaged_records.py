"""Any one file of a sweep is deleted, emptied or cut."""

import json
import random
import shutil
from pathlib import Path

import pytest

from tests.support import QUICK, assert_same_run

SWEEP = ("-m", *QUICK, "data.limit=64", "train.epochs=4", "sweep.fuse=off")
GRID = (*SWEEP, "optim.lr=0.001,0.1,0.01", "sweep.scheduler=asha", "checkpoint.keep_last=1")
RECORDS = ("run.json", "outcome.json", "metrics.jsonl")


def harm(path, how, rng):
    if how == "deleted":
        return path.unlink()
    content = path.read_bytes()
    # Its last byte is a line's end, without which a JSON file is still whole.
    return path.write_bytes(content[: rng.randrange(max(len(content) - 1, 1)) * (how == "cut")])


def scores(sweep):
    return [(entry["params"], entry["search"]) for entry in sweep["ranking"]]


def winner(sweep):
    return next(trial for trial in sweep["trials"] if trial["run"] == sweep["best"])


@pytest.mark.parametrize("how", ["deleted", "emptied", "cut"])
def test_no_file_changes_the_ranking_or_blocks_a_resume(
    cli, tmp_path, without_charts, without_pictures, how
):
    whole, rng = cli.ok(*GRID, "output_dir=whole"), random.Random(how)
    folder = Path(whole["dir"])
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    of_trials = [file for file in files if file.parts[0] == "trials"]
    chosen = [file for file in files if file not in of_trials or file.name in RECORDS]
    chosen += rng.sample([file for file in of_trials if file not in chosen], 10)
    for number, file in enumerate(chosen):
        copy = shutil.copytree(folder, tmp_path / f"copy-{number}" / "sweeps" / folder.name)
        harm(copy / file, how, rng)

        shown = cli("show", copy, "--json")
        resumed = cli("resume", copy, "--json")

        assert (shown.status, resumed.status) == (0, 0), (file, shown.err, resumed.err)
        assert scores(shown.json) == scores(resumed.json) == scores(whole), file
        if file in of_trials and file.name in RECORDS:
            assert str(copy / file) in shown.err
            assert [str(copy / file) in text for text in shown.json["damage"]] == [True]
        assert resumed.json["damage"] == [], file
        assert resumed.json["counts"] == whole["counts"], file


def test_a_model_is_never_taken_from_a_damaged_sweep_in_silence(cli, without_charts):
    sweep = cli.ok(*GRID)
    shutil.rmtree(winner(sweep)["dir"])
    done = cli("eval", "last", "launcher=local")
    assert done.status == 0
    assert "has lost 1 of its 3 trials" in done.err


def test_a_trial_that_cannot_be_read_is_set_aside_and_trained_again(cli, without_charts):
    sweep = cli.ok(*SWEEP, "optim.lr=0.001,0.1,0.01")
    best = Path(winner(sweep)["dir"])
    shutil.copytree(best, "saved")
    for file in best.glob("*run.json*"):
        file.write_text("{")
    listed = cli("runs", "last", "--json")
    assert len(listed.json["trials"]) == 2
    assert f"{best / 'run.json'} is damaged" in listed.err

    resumed = cli.ok("resume", "last")

    assert scores(resumed) == scores(sweep)
    aside = str(Path(sweep["dir"], "damaged", best.name))
    before = json.loads(json.dumps(winner(sweep)).replace(str(best), aside))
    assert_same_run(winner(resumed), before)


def test_an_interrupted_sweep_misses_a_deleted_trial(cli, without_charts, without_pictures):
    sweep = cli.ok(*SWEEP, "optim.lr=0.1,0.01,0.001")
    for outcome in Path(sweep["dir"]).glob("*outcome.json*"):
        outcome.unlink()
    shutil.rmtree(sweep["trials"][0]["dir"])
    assert "has lost 1 of its trials" in cli("runs", "last").err
    assert cli.ok("resume", "last")["counts"] == {"finished": 3}
    assert "has lost" not in cli("runs", "last").err


def test_a_sweep_grows_past_a_deleted_trial(cli, without_charts, without_pictures):
    sweep = cli.ok(*SWEEP, "optim.lr=interval(0.01,0.1)", "sweep.trials=4")
    shutil.rmtree(sweep["trials"][0]["dir"])
    assert cli.ok("resume", "last", "sweep.trials=6")["counts"] == {"finished": 6}


def test_a_run_goes_on_exactly_after_its_history_was_lost(cli, without_pictures):
    Path(cli.ok(*QUICK)["dir"], "metrics.jsonl").unlink()
    done = cli("resume", "last", "train.epochs=5", "--json")
    assert "metrics.jsonl is damaged: it has 0 of its 3 epochs" in done.err
    whole = cli.ok(*QUICK, "train.epochs=5")
    assert done.json["epochs"] == 5
    assert done.json["metrics"]["test_loss"] == whole["metrics"]["test_loss"]
