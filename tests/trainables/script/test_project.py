"""Trials run the code that their sweep began with, and cannot touch each other."""

import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from orchestrator.errors import Interrupted
from orchestrator.store.runs import RunFolder
from orchestrator.trainables.script.scripts import named_files
from orchestrator.trainables.script.shared_files import Sighting, require_unshared
from tests.trainables.script.support import LOCAL, LOSS, curve, fails, log_of, succeeds


def test_an_edit_during_a_sweep_changes_no_trial(cli):
    Path("run.sh").write_text(f'{sys.executable} train.py "$1"')
    Path("offset.py").write_text("OFFSET = 10")
    Path("extra.yaml").write_text("100")
    Path("train.py").write_text(
        "import sys\n"
        "x, extra = int(sys.argv[1]), int(open('extra.yaml').read())\n"
        "if x == 1:\n"
        "    import subprocess\n"
        "    subprocess.run(open('edit.txt').read(), shell=True)\n"
        "import offset\n"
        "open(f'result-{x}', 'w')\n"
        "print('loss', offset.OFFSET + extra + x)\n"
    )
    edit = "echo OFFSET = 0 > offset.py; echo 0 > extra.yaml; sed -i s/+.x/-x/ train.py"
    Path("edit.txt").write_text(f"cd {Path.cwd()}; {edit}")
    sweep = succeeds(cli, "-m", "x=1,2", *LOSS, "--", "sh", "run.sh", "{x}")
    assert [curve(trial) for trial in sweep["trials"]] == [[111], [112]]
    assert Path("result-2").is_file()
    assert Path("offset.py").read_text() == "OFFSET = 0\n"
    assert curve(cli.ok("resume", "last", "x=1,2,3", "--update-code")["trials"][2]) == [-3]


def test_a_copied_project_runs_in_its_own_folder(cli, tmp_path, monkeypatch):
    (first := tmp_path / "first").mkdir()
    (first / "t.sh").write_text('echo "loss $1"; echo "$1" >> ran')
    monkeypatch.chdir(first)
    succeeds(cli, "-m", "x=1,2", *LOSS, "--", "sh", "t.sh", "{x}")
    monkeypatch.chdir(shutil.copytree(first, tmp_path / "copy"))
    cli.ok("retrain", "last", "--trust-code")
    cli.ok("resume", next(Path("outputs/sweeps").iterdir()), "x=1,2,3", "--trust-code")
    assert Path("ran").read_text().split() == ["1", "2", "1", "3"]
    assert (first / "ran").read_text().split() == ["1", "2"]


def test_a_sweep_stops_when_its_trials_overwrite_one_model(cli):
    program = ("--", "sh", "-c", "echo $0 > model.pt; echo loss $0", "{x}")
    done = cli(*LOCAL, "-m", "x=1,2,3", *LOSS, *program)
    assert (done.status, done.json["status"], len(done.json["trials"])) == (1, "interrupted", 2)
    assert "model.pt" in done.err
    trials = cli.ok("resume", "last", "trial.shared_files=true")["trials"]
    assert [curve(trial) for trial in trials] == [[1], [2], [3]]


@pytest.mark.parametrize(
    "body",
    [
        "print('loss 1'); open(path, 'w').write(x)",
        "open('t.tmp', 'w').write(x); os.replace('t.tmp', path); print('loss 1')",
        "print('loss', open(path).read() if os.path.exists(path) else 1); open(path, 'a').close()\n"
        "x == '1' and open(path, 'w').write(x)",
    ],
    ids=["writes", "renames", "loads"],
)
def test_a_python_script_is_stopped_before_it_touches_anothers_model(cli, script, body):
    Path("a/b").mkdir(parents=True)
    program = script(f"x, path = sys.argv[1], 'a/b/forest.joblib'\n{body}", "{x}")
    done = cli(*LOCAL, "-m", "x=1,2", *LOSS, *program)
    assert (done.status, Path("a/b/forest.joblib").read_text()) == (1, "1")
    assert "trial.shared_files" in done.err


def test_prepared_data_and_results_may_be_shared(cli, script):
    text = """
        open("train.pt", "w"), open("model_results.csv", "w")
        time.sleep(0.1)
        print("loss 2\\nloss 1")
        open(f"model-{sys.argv[1]}.pt", "w"), open("model.png", "w")
    """
    assert len(succeeds(cli, "-m", "x=1,2", *LOSS, *script(text, "{x}"))["trials"]) == 2


@pytest.mark.parametrize(
    ("sightings", "is_shared"),
    [
        ([(0, 9, {"m": 5}, {"m": 1}), (0, 9, {"m": 5}, {"m": 1})], True),
        ([(0, 9, {"m": 5}, {}), (0, 9, {"m": 5}, {})], True),
        ([(0, 4, {"m": 3, "n": 3}, {}), (5, 9, {"m": 8, "n": 8}, {})], True),
        ([(0, 4, {"a": 3, "b": 2}, {}), (0, 9, {"a": 3, "b": 8}, {})], False),
    ],
    ids=["both say so", "one file for two", "one after the other", "each its own"],
)
def test_whose_model_it_is_when_trials_run_at_once(cli, sightings, is_shared):
    trials = succeeds(cli, "-m", "x=1,2", *LOSS, "--", "echo", "loss {x}")["trials"]
    with pytest.raises(Interrupted) if is_shared else nullcontext():
        for trial, seen in zip(trials, sightings, strict=True):
            require_unshared(RunFolder(Path(trial["dir"])), Sighting(*seen, needs_one=True))


@pytest.mark.parametrize(
    ("words", "is_kept"),
    [
        ("a.json", True),
        ("-c a.json --lr 1", True),
        ("--deepspeed=a.json", True),
        ("--params a.json", True),
        ("--save-params a.json", False),
        ("--data a.json", False),
        ("--target a.json", False),
    ],
)
def test_a_json_file_is_kept_where_the_command_gives_it_as_settings(tmp_path, words, is_kept):
    (tmp_path / "a.json").write_text("{}")
    found = named_files(["python", "train.py", *words.split()], str(tmp_path))
    assert found == ([tmp_path / "a.json"] if is_kept else [])


def test_a_late_edit_reaches_neither_the_next_program_nor_its_config(cli):
    Path("config.json").write_text("100")
    Path("score.py").write_text(
        "import os, sys\n"
        "with open(os.path.join(os.path.dirname(__file__), 'config.json')) as file:\n"
        "    print('loss', int(file.read()) + int(sys.argv[1]))\n"
    )
    Path("edit.txt").write_text(f"cd {Path.cwd()}; echo 0 > config.json; echo 1/0 > score.py")
    Path("run.sh").write_text(f"echo loss 500; sleep 1; sh edit.txt; {sys.executable} score.py $1")
    (trial,) = succeeds(cli, "-m", "x=1", *LOSS, "--", "sh", "run.sh", "{x}")["trials"]
    assert curve(trial) == [500, 101]


def test_a_trial_has_its_own_port_and_nothing_of_another_job(cli, monkeypatch):
    for name in ("SLURM_NTASKS", "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "MASTER_PORT"):
        monkeypatch.setenv(name, "7")
    log = log_of(succeeds(cli, "at=x:{port}", "--", "env", "OWN={at}"))
    variables = dict(line.partition("=")[::2] for line in log.splitlines())
    assert not variables.keys() & {"SLURM_NTASKS", "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"}
    assert variables["OWN"] == f"x:{variables['MASTER_PORT']}" != "x:7"


def test_ranks_that_print_without_a_step_are_refused(cli):
    ranks = f"for r in 0 1; do RANK=$r {sys.executable} -c 'print(\"loss\", 1)'; done"
    assert "trial.repeated_steps" in fails(cli, *LOSS, "--", "sh", "-c", ranks)["reason"]


@pytest.mark.long
def test_lightning_trials_have_their_own_checkpoints(cli, scripts):
    own = "callbacks=[lightning.pytorch.callbacks.ModelCheckpoint('saved', save_last=True)]"
    text = Path("lit.py").read_text().replace('"cpu"', f'"cpu", {own}')
    Path("lit.py").write_text(text.replace("data, data)", "data, data, ckpt_path='last')"))
    sweep = succeeds(cli, "-m", "lr=0.01,0.1", "--", sys.executable, "lit.py", "{lr}")
    assert [trial["epochs"] for trial in sweep["trials"]] == [4, 4]
    assert sweep["best_params"] == {"lr": 0.1}
    assert not Path("saved").exists()


@pytest.mark.long
def test_a_trainer_takes_no_checkpoint_of_an_earlier_run(cli, scripts):
    succeeds(cli, "--", sys.executable, "hf.py", "0.001")
    text = Path("hf.py").read_text()
    Path("hf.py").write_text(text.replace("train()", "train('out/checkpoint-4')"))
    (trial,) = succeeds(cli, "-m", "--", sys.executable, "hf.py", "0.1")["trials"]
    assert curve(trial, "eval_loss")[0] == pytest.approx(0.64)


def test_gc_and_the_disk_limit_free_the_files_of_the_losers(cli):
    program = ("--", "sh", "-c", "echo $0 > $1; echo loss $0", "{x}", "{dir}/model")
    succeeds(cli, "-m", "x=2,1,3", "sweep.keep_top=1", *LOSS, *program)
    cli.ok("gc", "--yes")
    succeeds(cli, "-m", "x=2,1,3", "sweep.keep_top=1", "sweep.max_disk_gb=0", *LOSS, *program)
    assert [path.read_text() for path in Path("outputs").rglob("model")] == ["1\n"] * 2
