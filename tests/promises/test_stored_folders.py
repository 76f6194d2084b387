"""Each format-N folder is a store as a release wrote it. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

STORES = sorted(Path(__file__).parent.glob("format-*"))
DATA = {"table": "rows.csv", "char_rnn": "words.txt", "ctr": "clicks.csv"}


@pytest.mark.parametrize("store", STORES, ids=lambda store: store.name)
@pytest.mark.parametrize("name", ["digits", "table", "char_rnn", "ctr", "sweep-digits"])
def test_it_opens_evaluates_and_resumes(cli, without_charts, tmp_path, store, name):
    shutil.copytree(store, tmp_path, dirs_exist_ok=True)
    (stored,) = (entry for entry in cli.ok("runs") if entry["name"].rpartition("-")[0] == name)
    run = (
        next(t for t in stored["trials"] if t["run"] == stored["best"])
        if "sweep" in stored
        else stored
    )
    lines = map(json.loads, Path(run["dir"], "metrics.jsonl").read_text().splitlines())
    recorded = max(line["neg_loss"] for line in lines)
    moved = [f"data.path={DATA[name]}"] if name in DATA else []

    evaluated = cli.ok("eval", stored["dir"], *moved)
    resumed = cli.ok("resume", stored["dir"], "train.epochs=3", *moved)

    assert evaluated["metrics"]["neg_loss"] == pytest.approx(recorded, abs=1e-4)
    assert {trial["epochs"] for trial in resumed.get("trials", [resumed])} == {3}
