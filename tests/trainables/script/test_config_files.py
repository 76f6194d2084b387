"""`{config:FILE}` and `--wandb FILE`."""

import json
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from orchestrator.errors import BadInput
from orchestrator.trainables.script.config_files import with_values
from tests.trainables.script.support import curve, log_of, succeeds

BASE = {"optim": {"lr": 0.1, "name": "sgd"}, "layers": [{"size": 1}], "a.b": 1}
TOML = '"a.b" = 1\n[optim]\nlr = 0.1\nname = "sgd"\n[[layers]]\nsize = 1\n'


@pytest.mark.parametrize(
    ("name", "text", "load"),
    [
        ("c.yaml", yaml.safe_dump(BASE), yaml.safe_load),
        ("c.json", json.dumps(BASE), json.loads),
        ("c.toml", TOML, tomllib.loads),
    ],
)
def test_values_are_set_in_a_copy_of_the_file(cli, name, text, load):
    Path(name).write_text(text)
    words = ("optim.lr=1e-5", "layers.0.size=[2]", "a.b=no", "+new.out={dir}/m")
    result = succeeds(cli, *words, "--", "cat", f"{{config:{name}}}")
    assert load(log_of(result)) == {
        "optim": {"lr": 1e-5, "name": "sgd"},
        "layers": [{"size": [2]}],
        "a.b": "no",
        "new": {"out": f"{result['dir']}/files/m"},
    }
    assert Path(name).read_text() == text
    assert "'optim.lr'?" in cli.refused("optim.lrr=1", "--", "cat", f"{{config:{name}}}")


def test_a_version_keeps_its_spelling_where_the_file_has_text(cli):
    Path("c.yaml").write_bytes(b'\xef\xbb\xbf# a\r\nversion: "1.9" # b\r\nlr: 1e-3\r\n')
    result = succeeds(cli, "version=1.10", "lr=0.10", "--", "cat", "{config:c.yaml}")
    assert yaml.safe_load(log_of(result)) == {"version": "1.10", "lr": 0.1}


def test_yaml_is_changed_as_by_hand_and_its_tags_are_kept():
    text = "base: &b {x: &x 1, y: 2}\nuse: *x\nsame: *b\nmore: {<<: *b}\nt: !own 1e-5\n"
    changed = with_values({"c.yml": text}, {"base.x": 5, "more.y": 6, "same.y": 7}, ())["c.yml"]
    assert yaml.safe_load(changed.replace("!own", "")) == {
        "base": {"x": 5, "y": 2},
        "use": 5,
        "same": {"x": 5, "y": 7},
        "more": {"x": 5, "y": 6},
        "t": "1e-5",
    }
    assert "!own" in changed


@pytest.mark.parametrize(
    ("name", "text"), [("c.yaml", "a: ["), ("c.json", "[1]"), ("c.toml", "a ="), ("c.ini", "")]
)
def test_a_file_that_is_no_config_is_refused(name, text):
    with pytest.raises(BadInput, match=name):
        with_values({name: text}, {}, ())


SWEEP = {
    "program": "train.py",
    "method": "grid",
    "metric": {"name": "val/score", "goal": "maximize"},
    "parameters": {
        "rate": {"values": [1, 2]},
        "seed": {"value": True},
        "net": {"parameters": {"width": {"value": 10}}},
    },
}


def written(**changes):
    Path("train.py").touch()
    Path("sweep.yaml").write_text(yaml.safe_dump(SWEEP | changes))
    return "-m", "--wandb", "sweep.yaml"


def test_a_wandb_sweep_runs_as_it_is(cli):
    Path("train.py").write_text(
        "import sys, wandb\n"
        "wandb.login()\n"
        "run = wandb.init(config={'rate': 0, 'epochs': 2})\n"
        "wandb.config.rate = 0\n"
        "assert run.disabled\n"
        "for epoch in range(wandb.config.epochs):\n"
        "    wandb.log({'loss': epoch, 'note': 'text'})\n"
        "    run.log({'val': {'x': 1}, 'val/score': run.config.net['width'] * run.config.rate})\n"
        "run.summary['test'] = 7\n"
    )
    words = written(command=[sys.executable, "${program}", "${args}"])
    (trial,) = succeeds(cli, *words, "rate=3")["trials"]
    assert (curve(trial, "val/score"), curve(trial, "loss")) == ([30, 30], [0, 1])
    assert (trial["metrics"]["val.x"], trial["metrics"]["test"]) == (1, 7)


def wandb_trial(cli, text, *words):
    Path("train.py").write_text(f"import wandb\n{text}")
    sweep = written(command=[sys.executable, "${program}"])
    (trial,) = succeeds(cli, *sweep, "rate=1", *words)["trials"]
    return trial


@pytest.mark.parametrize(
    ("before", "after", "metric"),
    [
        ("wandb.define_metric('val/*', summary='max')", "", "val/score"),
        ("run.define_metric('val/score', summary='min,max')", "", "val/score.max"),
        ("", "run.summary['val/score'] = 9", "val/score"),
    ],
)
def test_wandbs_summary_ranks(cli, before, after, metric):
    logs = "for x in (1, 9, 2): run.log({'val/score': x}, step=run.step, commit=True)"
    text = f"run = wandb.init()\n{before}\n{logs}\n{after}"
    trial = wandb_trial(cli, text, f"objective.metric={metric}")
    assert (trial["metrics"][metric], trial["epochs"]) == (9, 3)
    assert trial["metrics"].get("val/score.last", trial["metrics"]["val/score"]) == 2


def test_wandb_syncs_tensorboard_and_keeps_a_logged_model(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / ".data"))
    text = (
        "import tempfile, tensorboardX\n"
        "run, model = wandb.init(sync_tensorboard=True), wandb.Artifact('m', type='model')\n"
        "with tensorboardX.SummaryWriter(run.dir) as writer:\n"
        "    writer.add_scalar('val/score', 4, 1)\n"
        "with tempfile.NamedTemporaryFile('w') as file:\n"
        "    print('weights', file=file, flush=True)\n"
        "    model.add_file(file.name, 'net.pt')\n"
        "run.log_artifact(model).wait()\n"
    )
    trial = wandb_trial(cli, text)
    assert curve(trial, "val/score") == [4]
    assert [path.read_text() for path in Path(trial["dir"]).rglob("net.pt")] == ["weights\n"]


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("args", ["--net={'width': 10}", "--rate=1", "--seed=True"]),
        ("args_no_boolean_flags", ["--net={'width': 10}", "--rate=1", "--seed"]),
        ("args_no_hyphens", ["net={'width': 10}", "rate=1", "seed=True"]),
    ],
)
def test_wandbs_macros(cli, macro, words):
    check = cli.ok("check", *written(command=["${env}", "echo", f"${{{macro}}}"]))
    assert sorted(check["commands"][0][1:]) == words


def test_wandbs_distributions_and_run_cap(cli):
    parameters = {
        "a": {"min": 1, "max": 4},
        "b": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1},
        "c": {"distribution": "q_log_uniform_values", "min": 8, "max": 800, "q": 8},
    }
    pruning = {"type": "hyperband", "min_iter": 2}
    words = written(method="random", run_cap=40, parameters=parameters, early_terminate=pruning)
    commands = cli.ok("check", *words)["commands"]
    a, b, c = zip(*([json.loads(w[4:]) for w in sorted(c[2:])] for c in commands), strict=True)
    assert (len(a), set(a)) == (40, {1, 2, 3, 4})
    assert sorted(b)[20] < 0.1
    assert sorted(c)[20] < 200
    assert {size % 8 for size in c} == {0}


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"controller": {"type": "local"}}, "controller"),
        ({"method": "custom"}, "method"),
        ({"parameters": {"a": {"distribution": "normal", "mu": 1}}}, "normal"),
        ({"parameters": {"a": {"values": [1], "probabilities": [1]}}}, "a.probabilities"),
        ({"parameters": {"a": {"min": "x", "max": 1}}}, "parameters.a"),
        ({"early_terminate": {"type": "envelope"}}, "early_terminate.type"),
        ({"command": ["${other}"]}, "${other}"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(cli, changes, name):
    assert name in cli.refused(*written(**changes))
