"""What a command prints or reports, and what its run records of it."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.run import output
from tests.support import history, mlflow_client
from tests.trainables.script.support import LOCAL, LOSS, curve, fails, log_of, succeeds


def printing(text):
    return "--", "printf", text


def test_each_match_of_the_objective_is_a_report_and_later_values_are_final(cli):
    others = ("--metric", r"acc=acc ([\d.]+)", "--metric", r"test_acc=test: (\S+)")
    text = r"acc 1\nloss 0\rloss 3,\nacc 2.5e-1 \033[1mloss\033[0m 1\r\n"
    text += r"\377\0loss 2\nacc 9\ntest: 80%%"
    done = cli(*LOCAL, *LOSS, *others, *printing(text))
    assert [(line["val_loss"], line.get("acc")) for line in history(done.json)] == [
        (3, 1),
        (1, 0.25),
        (2, None),
    ]
    assert (done.json["epochs"], done.json["best_epoch"]) == (3, 2)
    assert (done.json["metrics"]["val_loss"], done.json["metrics"]["test_acc"]) == (1, 80)
    assert "test: 80%" in done.err
    assert "test: 80%" in log_of(done.json)


def test_a_loss_that_is_not_finite_ends_the_run(cli):
    result = fails(cli, *LOSS, *printing(r"loss 1\nloss nan\nloss 0\n"))
    assert (result["status"], curve(result)) == ("diverged", [1])


def test_a_pattern_that_never_matches_shows_the_nearest_and_the_last_lines(cli):
    text = r"epoch 1 | validation loss 0.5\n" + r"saving\n" * 30 + "bye"
    reason = fails(cli, "--metric", r"val_loss=valid loss (\S+)", *printing(text))["reason"]
    nearest, last = reason.split("Its last lines")
    assert "epoch 1 | validation loss 0.5" in nearest
    assert last.endswith("bye")


def test_a_failure_after_reports_is_a_failure(cli, script):
    result = fails(cli, *LOSS, *script("print('loss 1')\nraise ValueError('no data')"))
    assert (result["status"], result["epochs"]) == ("failed", 1)
    assert "status 1" in result["reason"]
    assert "ValueError: no data" in result["reason"]


def test_a_sweep_whose_first_trials_fail_alike_stops_and_a_resume_goes_on(cli, script):
    program = script("assert int(sys.argv[1]) > 7, sys.argv\nprint('loss 1')", "{n}")
    done = cli(*LOCAL, "-m", "n=range(10)", *LOSS, *program)
    assert (done.status, done.json["status"]) == (1, "failed")
    assert [trial["status"] for trial in done.json["trials"]] == ["failed"] * 5
    assert "failed in the same way" in done.err
    statuses = [trial["status"] for trial in cli.ok("resume", "last")["trials"]]
    assert statuses == ["failed"] * 8 + ["finished"] * 2


@pytest.mark.parametrize(
    ("first", "step"), [("9", ()), ("9.{x}", ("--metric", r"step=step (\d+)"))], ids=["tie", "step"]
)
def test_a_report_before_training_is_no_pruning_round(cli, first, step):
    text = rf"step 0 loss {first}\n" + "".join(rf"step {n} loss {{x}}\n" for n in range(1, 6))
    result = succeeds(cli, "-m", "x=2,3,1", "sweep.scheduler=asha", *LOSS, *step, *printing(text))
    assert [trial["epochs"] for trial in result["trials"]] == [6, 2, 6]


def test_seeds_and_confirmation(cli):
    words = ("-m", "x=1,2", "sweep.seeds=2", "sweep.confirm=1", "sweep.confirm_seeds=1", "seed=5")
    trials = succeeds(cli, *words, *LOSS, *printing("loss {x}.{seed}"))["trials"]
    assert [trial["metrics"]["val_loss"] for trial in trials] == [1.5, 1.6, 2.5, 2.6, 1.7]


FLAKY = """
    import orchestrator
    resumed = "--resume" in sys.argv
    for step in range(2 if resumed else 1, 5):
        if step == 4 and os.path.exists("broken"):
            sys.exit(3)
        orchestrator.report(val_loss=step + os.path.exists("broken") / 2, **STEP)
"""


@pytest.mark.parametrize(
    ("flags", "step", "expected"),
    [
        ((), "{}", [1, 2, 3, 4]),
        (("--resume-with", "--resume"), "dict(step=step)", [1.5, 2, 3, 4]),
    ],
    ids=["afresh", "twins"],
)
def test_what_a_restart_reports_again_replaces_the_record(cli, script, flags, step, expected):
    Path("broken").touch()
    assert fails(cli, *flags, *script(FLAKY.replace("STEP", step)))["epochs"] == 3
    Path("broken").unlink()
    assert curve(cli.ok("resume", "last")) == expected


def test_report_does_nothing_outside_a_trial():
    assert orchestrator.report(val_loss="no number", step=1) is None
    assert orchestrator.params() == {}


def test_a_resume_says_what_has_changed_and_runs_no_command_from_elsewhere(cli, script):
    Path("helper.py").write_text("LOSS = None")
    result = fails(cli, *LOSS, *script("import helper; print('loss', helper.LOSS + 1)"))
    record = Path(result["dir"]) / "run.json"
    content = json.loads(record.read_text())
    assert content["provenance"]["versions"]["pytest"] == pytest.__version__
    content["provenance"]["versions"]["pytest"] = "0.1"
    record.write_text(json.dumps(content))
    Path("helper.py").write_text("LOSS = 1")

    copy = shutil.copytree(result["dir"], Path("download", result["run"]))
    assert "--trust-code" in cli.refused("resume", copy)
    done = cli("resume", "last", "--json")
    assert "helper.py changed after" in done.err
    assert "pytest (0.1, now" in done.err
    assert "NoneType" in done.json["reason"]
    assert curve(cli.ok("resume", "last", "--update-code")) == [2]
    assert "is a command" in cli.refused("eval", "last")


def test_endless_output_is_cut_in_the_log_and_still_read(cli, script, monkeypatch):
    monkeypatch.setattr(output, "MAX_LOG_BYTES", 4 << 20)
    text = """
        print("first")
        sys.stdout.buffer.write(bytes(range(128, 256)) * 80_000)
        print("loss 1")
    """
    (trial,) = succeeds(cli, "-m", *LOSS, *script(text))["trials"]
    assert curve(trial) == [1]
    assert (Path(trial["dir"]) / "output.log").stat().st_size <= 4 << 20
    assert log_of(trial).startswith("first\n")
    assert log_of(trial).endswith("loss 1\n")


def test_a_scripts_own_mlflow_calls_land_in_its_run(tracked_cli, script, tmp_path):
    text = """
        import mlflow
        mlflow.set_tracking_uri("sqlite:///stray.db")
        mlflow.set_experiment("mine")
        with mlflow.start_run():
            mlflow.log_params({"width": 3, "seed": 0})
            mlflow.set_tag("team", "vision")
            for step in range(3):
                mlflow.log_metrics({"gradient": step / 2, "val_loss": 7}, step)
            mlflow.log_text("hello", "notes/a.txt")
        print("loss 1")
    """
    run_id = succeeds(tracked_cli, *LOSS, *script(text))["mlflow_run"]
    client = mlflow_client(tmp_path / "outputs")
    data = client.get_run(run_id).data
    assert (data.params["width"], data.params["script.seed"]) == ("3", "0")
    assert data.tags["team"] == "vision"
    assert (data.metrics["val_loss"], data.metrics["script.val_loss"]) == (1, 7)
    assert [point.value for point in client.get_metric_history(run_id, "gradient")] == [0, 0.5, 1]
    assert [file.path for file in client.list_artifacts(run_id, "notes")] == ["notes/a.txt"]
    assert {path.name for path in tmp_path.iterdir()} == {"main.py", "outputs"}


ACCURACY = ("--metric", r"val_acc=acc (\S+)")
THREE_EPOCHS = "for step, (loss, acc) in enumerate([(9, 50), (1, 90), (8, 60)]):\n"


@pytest.mark.parametrize(
    ("patterns", "body"),
    [
        ((*LOSS, *ACCURACY), "print('loss', loss); print('acc', acc)"),
        ((*LOSS, *ACCURACY), "print('acc', acc); print('loss', loss)"),
        ((), "o.report(val_loss=loss); o.report(val_acc=acc)"),
        ((), "o.report(val_loss=loss, step=step); o.report(val_acc=acc, step=step)"),
    ],
)
def test_a_metric_beside_the_objective_belongs_to_its_epoch(cli, script, patterns, body):
    program = script(f"import orchestrator as o\n{THREE_EPOCHS}    {body}")
    result = succeeds(cli, *patterns, *program)
    assert curve(result, "val_acc") == [50, 90, 60]
    assert (result["metrics"]["val_loss"], result["metrics"]["val_acc"]) == (1, 90)


def test_training_after_a_first_validation_belongs_to_the_next_report(cli):
    text = r"loss 9\ntrain 5\nloss 4\ntrain 3\nloss 2\n"
    result = succeeds(cli, *LOSS, "--metric", r"train_loss=train (\S+)", *printing(text))
    assert [line.get("train_loss") for line in history(result)] == [None, 5, 3]


def test_asha_stops_all_seeds_of_a_configuration_or_none(cli, script):
    offsets = {"bad1": 0.05, "bad2": 0.04, "good1": 0, "good2": 0.035}
    text = f"for e in range(1, 10): print('loss', {offsets}[sys.argv[1]] + 1 / e)"
    words = ("-m", "k=bad,good", "seed=1", "sweep.seeds=2", "sweep.scheduler=asha", *LOSS)
    sweep = succeeds(cli, *words, *script(text, "{k}{seed}"))
    assert [trial["epochs"] for trial in sweep["trials"]] == [9] * 4
    assert sweep["best_params"] == {"k": "good"}
    sweep = succeeds(cli, "-m", "k=good,bad", *words[2:], *script(text, "{k}{seed}"))
    assert [trial["epochs"] for trial in sweep["trials"]] == [9, 9, 1, 1]


def test_infinity_reaches_the_command(cli, script):
    program = script("print('loss', 1 / float(sys.argv[1]) + 1 / float(sys.argv[2]))", "{a}", "{b}")
    sweep = succeeds(cli, "-m", "a=2,inf", "b=inf", *LOSS, *program)
    assert [curve(trial) for trial in sweep["trials"]] == [[0.5], [0]]
    assert "inf" in cli("runs", "last", "--csv").out.lower()


def test_a_fresh_start_keeps_the_record_until_it_reports(cli, script):
    program = script("assert not os.path.exists('ran')\nopen('ran', 'w')\nprint('loss 1')\nexit(1)")
    fails(cli, *LOSS, *program)
    assert curve(cli("resume", "last", "--json").json) == [1]


def test_a_grown_sweep_knows_the_added_key_of_its_old_trials(cli):
    succeeds(cli, "-m", "x=1,2", "n=3", *LOSS, *printing("loss {x}.{n}"))
    trials = cli.ok("resume", "last", "n=3,5")["trials"]
    assert [trial["params"]["n"] for trial in trials] == [3, 3, 5, 5]


def test_no_edge_is_named_where_the_sweep_has_been_beyond_it(cli):
    program = printing("loss {x}")
    words = ("launcher=local", "-m", "x=3,5", *LOSS, *program)
    assert "edge of its range" in cli(*words).out
    cli(*words[:2], "x=3,5,7", "objective.require=val_loss>4", *words[3:])
    assert "edge of its range" not in cli("resume", "last", "x=5,6").out


@pytest.mark.parametrize(
    "word", ["objective.metric=[val_loss,val_ac]", "objective.require=val_ac>0"]
)
def test_every_metric_that_ranks_needs_a_pattern(cli, word):
    done = cli(*LOCAL, "-m", "x=1,2", word, *LOSS, *ACCURACY, *printing("loss {x} acc 1"))
    assert done.status == 2
    assert "no --metric is named 'val_ac'" in done.err


def test_the_winners_last_score_and_files_and_a_ranking_by_the_last(cli):
    text = "echo $0 > $1; for n in 5 $0 $((9 - $0)); do echo loss $n; done"
    words = ("-m", "x=1,4", *LOSS, "--", "sh", "-c", text, "{x}", "{dir}/model")
    assert "Its last report: val_loss 8" in cli("launcher=local", *words).out
    sweep = succeeds(cli, "objective.at=last", *words)
    assert (sweep["score"]["mean"], sweep["last_score"]) == (5, 5)
    assert Path(sweep["files"], "model").read_text() == "4\n"
