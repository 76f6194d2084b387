import threading
from pathlib import Path

import pytest

import orchestrator
from tests.support import assert_same_run, crash_states, history

JOB = """
import os
def train(config, context):
    options = config["trainer"]
    total = context.restore() or 0.0
    for epoch in context.epochs():
        if os.path.exists(f"fail-{epoch}"):
            raise OSError("the disk is gone")
        with open("trained", "a") as log:
            log.write(f"{epoch} ")
        total += config["optim"]["lr"] * (1 + torch.rand(()).item() / 100)
        context.report({"val_loss": -total}, None if epoch % options.get("every", 1) else total)
    return {"test_total": total}
def says(config, context):
    while text := config["trainer"]["text"]:
        context.report(*eval(text))
"""
TRAIN = "trainer._target_=job.train"


def test_it_goes_on_from_its_last_saved_state(cli, project):
    words = (*project(job=JOB), TRAIN, "trainer.every=4", "train.epochs=9")
    whole = cli.ok(*words)
    Path("fail-8").touch()
    failed = cli(*words, "--json")
    assert (failed.status, failed.json["epochs"]) == (1, 7)
    assert 'raise OSError("the disk is gone")' in failed.err
    Path("fail-8").unlink()
    Path("trained").unlink()
    resumed = cli.ok("resume", "last")
    assert Path("trained").read_text() == "5 6 7 8 9 "
    assert_same_run(whole, resumed)
    assert resumed["metrics"]["test_total"] == whole["metrics"]["test_total"]


def test_a_crash_at_any_moment_loses_nothing(cli, project, tmp_path):
    with crash_states(tmp_path / "outputs", tmp_path / "states", every=3) as states:
        whole = cli.ok(*project(job=JOB), TRAIN, "trainer.every=2")
    runs = [run for state in states for run in state.glob("runs/[!.]*")]
    assert len(runs) > 4
    for run in runs:
        resumed = cli.ok("resume", run, "--trust-code")
        assert history(resumed) == history(whole)
        assert resumed["metrics"]["test_total"] == whole["metrics"]["test_total"]


def test_a_population_passes_its_state_on(cli, project):
    words = (*project(job=JOB), TRAIN, "train.epochs=4", "sweep.scheduler=pbt")
    sweep = cli.ok("-m", *words, "optim.lr=interval(0.1,1)", "sweep.trials=3")
    at_pause = sorted((history(trial) for trial in sweep["trials"]), key=lambda h: h[1]["neg_loss"])
    assert at_pause[0][2]["neg_loss"] > at_pause[-1][1]["neg_loss"]
    assert not [thread for thread in threading.enumerate() if thread.name == "trainer"]


@pytest.mark.parametrize(
    ("text", "status", "reason"),
    [
        ("[dict(val_loss=1)]", "stopped", "past train.epochs"),
        ("[dict(val_loss=1e999)]", "diverged", "val_loss"),
        ("[dict(score=1)]", "failed", "objective.metric"),
        ("[dict(val_loss=torch.ones(2))]", "failed", "not one number"),
        ("[dict(val_loss=1, epoch=1)]", "failed", "another name"),
        ("[dict(val_loss=1), dict(file=object())]", "failed", "object at 'file'"),
        ("exit(3)", "failed", "SystemExit"),
        ("", "failed", "without a result"),
    ],
)
def test_how_it_ends(cli, project, text, status, reason):
    run = cli(*project(job=JOB), f"trainer={{_target_:job.says,text:'{text}'}}", "--json").json
    assert run["status"] == status
    assert reason in run["reason"]


def test_its_state_can_be_loaded_and_reloaded_but_not_evaluated(cli, project):
    run = cli.ok(*project(job=JOB), TRAIN)
    assert orchestrator.load_state("last") == run["metrics"]["test_total"]
    assert "load_state" in cli.refused("eval", "last")
    again = cli.ok("reload=last", "resources.cpus=1")
    assert again["metrics"]["test_total"] == pytest.approx(2 * run["metrics"]["test_total"])


OWN_WAYS = """
import os, sys
def exits(config, context):
    context.report({"val_loss": 1.0, "recall@5": 0.5})
    sys.exit(0)
def returns(config, context):
    with open("calls", "a") as calls:
        print(config["optim"]["lr"], file=calls)
    return {"val_loss": config["optim"]["lr"]}
def resumes(config, context):
    options, done = config["trainer"], context.artifacts / "done"
    again = os.path.exists("died")
    begin = int(done.read_text()) + 1 if again and options["keeps"] else 1
    for epoch in range(begin, 7):
        if epoch == options["dies"] and not again:
            open("died", "w").close()
            raise OSError("the power is off")
        said = {} if options["first"] is None else {"epoch": epoch - 1 + options["first"]}
        context.report({"val_loss": 1 / epoch + (again and not options["keeps"])}, **said)
        done.write_text(str(epoch))
"""


def test_it_may_name_metrics_freely_and_end_with_exit_status_0(cli, project):
    run = cli.ok(*project(own=OWN_WAYS), "trainer._target_=own.exits")
    assert (run["status"], run["metrics"]["recall@5"]) == ("finished", 0.5)


def test_a_resume_leaves_one_that_finished_early_alone(cli, project, without_charts):
    words = ("trainer._target_=own.returns", "optim.lr=1,2,3", "sweep.trials=2")
    cli.ok("-m", *project(own=OWN_WAYS), *words)
    cli.ok("resume", "last", "sweep.trials=3")
    cli.ok("resume", "last")
    assert sorted(map(float, Path("calls").read_text().split())) == [1, 2, 3]


@pytest.mark.parametrize(
    ("dies", "first"), [(4, "null"), (2, "null"), (6, "null"), (4, 1), (3, 0), (2, 10)]
)
def test_one_that_resumes_from_its_own_file_loses_no_epoch(cli, project, dies, first):
    trainer = f"trainer={{_target_:own.resumes,dies:{dies},first:{first},keeps:true}}"
    assert cli(*project(own=OWN_WAYS), trainer, "train.epochs=6").status == 1
    run = cli.ok("resume", "last")
    assert [line["val_loss"] for line in history(run)] == [1 / epoch for epoch in range(1, 7)]
    assert (run["status"], run["best_epoch"]) == ("finished", 6)


def test_one_that_starts_over_with_other_numbers_is_scored_by_those_alone(cli, project):
    trainer = "trainer={_target_:own.resumes,dies:4,first:null,keeps:false}"
    assert cli(*project(own=OWN_WAYS), trainer, "train.epochs=6").status == 1
    run = cli.ok("resume", "last")
    assert [line["val_loss"] for line in history(run)] == [1 / epoch + 1 for epoch in range(1, 7)]
    assert (run["best_epoch"], run["metrics"]["val_loss"]) == (6, 1 / 6 + 1)
    assert Path(run["checkpoints"]["best"]).is_dir()


def test_a_best_score_that_may_be_of_a_lost_model_fails_the_run(cli, project):
    trainer = "trainer={_target_:own.resumes,dies:4,first:null,keeps:false}"
    assert cli(*project(own=OWN_WAYS), trainer, "train.epochs=20").status == 1
    done = cli("resume", "last", "--json")
    assert (done.status, done.json["status"]) == (1, "failed")
    assert "context.report(metrics, epoch=N)" in done.err


def test_a_best_score_of_the_last_call_holds_whether_or_not_it_started_over(cli, project):
    trainer = "trainer={_target_:own.resumes,dies:4,first:null,keeps:false}"
    words = (*project(own=OWN_WAYS), trainer, "train.epochs=20")
    words += ("objective.metric=val_loss", "objective.mode=max")
    assert cli(*words).status == 1
    run = cli.ok("resume", "last")
    assert [line["val_loss"] for line in history(run)] == [1 / epoch + 1 for epoch in range(1, 7)]


TALKS = """
import logging, os, sys
def train(config, context):
    print("printed")
    print("warned", file=sys.stderr)
    context.report({"val_loss": 1})
    os.system("echo from a child")
"""


def test_its_output_goes_to_its_log_and_a_single_run_also_shows_it(cli, project, without_charts):
    words, said = (*project(job=TALKS), TRAIN, "--json"), "printed\nwarned\nfrom a child\n"
    alone, swept = cli(*words), cli(*words, "-m", "optim.lr=0.1")
    for result in (alone.json, *swept.json["trials"]):
        assert (Path(result["dir"]) / "output.log").read_text() == said
    assert all(line in alone.err and line not in swept.err for line in said.splitlines())


def test_with_no_gpu_asked_for_its_code_sees_no_card(shell):
    (shell.folder / "job.py").write_text(
        "import os\n"
        "seen = len(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "def train(config, context):\n"
        "    return {'val_loss': seen}\n"
    )
    words = ("--config-dir", ".", "+exp=digits", TRAIN, "launcher=local", "resources.gpus=0")
    swept = shell.ok(
        "-m", *words, "trial.isolate=false", "seed=1,2", env={"CUDA_VISIBLE_DEVICES": "0"}
    )
    assert swept["metrics"]["val_loss"] == 0
