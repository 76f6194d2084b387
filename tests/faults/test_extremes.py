"""Long and odd paths and values, through real Ray and MLflow."""

import pytest
import yaml

from tests.faults.support import assert_shown_once, folder_of
from tests.support import mlflow_client

LONG_VALUE = "é0123456789 " * 583 + "end."


@pytest.mark.long
def test_a_sweep_works(shell, tmp_path):
    temporary = tmp_path / ("a very long TMPDIR, à rallonge " * 6 + "1") / ("x" * 200)
    temporary.mkdir(parents=True)
    shell.folder = tmp_path / "données d'été (1)"
    shell.folder.mkdir()
    output_dir = shell.folder / "mes résultats 100%"
    keys = [f"vars.a_rather_long_name_for_key_{number}" for number in range(29)]
    space = ["optim.lr=interval(0.01,0.1)", *(f"+{key}=interval(0,1)" for key in keys)]
    words = ("+exp=digits", "data.limit=100", "train.epochs=2", "resources.cpus=1", *space)
    words += ("sweep.search=random", "sweep.scheduler=none", f"+vars.note='{LONG_VALUE}'")
    words += ("sweep.trials=3", f"output_dir={output_dir.name}")

    sweep = shell.ok("-m", *words, env={"TMPDIR": str(temporary)})

    assert [trial["status"] for trial in sweep["trials"]] == ["finished"] * 3
    assert_shown_once(sweep)
    trial, client = sweep["trials"][-1], mlflow_client(output_dir)
    params = client.get_run(trial["mlflow_run"]).data.params
    assert len(trial["params"]) == 30
    assert {key: float(params[key]) for key in trial["params"]} == trial["params"]
    assert (len(LONG_VALUE), params["vars.note"]) == (7000, LONG_VALUE[:6000])
    assert folder_of(trial).record().config["vars"]["note"] == LONG_VALUE
    config = client.download_artifacts(trial["mlflow_run"], "config.yaml", str(tmp_path))
    with open(config) as file:
        assert yaml.safe_load(file)["vars"]["note"] == LONG_VALUE
