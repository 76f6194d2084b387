"""How a script is pruned, stopped, paused and killed, with its model and its reports whole."""

from pathlib import Path

import pytest

from orchestrator.store.paths import parse_path
from tests.support import history, wait_until
from tests.trainables.script.support import LOCAL, LOSS, alive, curve, fails, pids_in, succeeds

STEP = ("--metric", r"step=step (\d+)")


def model_of(trial):
    return (Path(trial["dir"]) / "files" / "model").read_text()


def test_delays_between_the_pieces_of_an_output_change_no_record(cli, script):
    text = r"""
        import random
        random.seed(sys.argv[1])
        data = b"loss 9\nacc 1\n\rloss 0\rloss 3\nacc 2\nf1 7\nloss 5\nacc 3\n"
        while data:
            size = random.randrange(1, 9)
            os.write(1, data[:size])
            data = data[size:]
            time.sleep(random.choice([0, 0.03]))
    """
    others = ("--metric", r"acc=acc (\S+)", "--metric", r"f1=f1 (\S+)")
    for trial in succeeds(cli, "-m", "x=1,2,3", *LOSS, *others, *script(text, "{x}"))["trials"]:
        lines = [(line["val_loss"], line["acc"], line.get("f1")) for line in history(trial)]
        assert lines == [(9, 1, None), (3, 2, 7), (5, 3, None)]


def test_the_trial_that_reaches_the_target_finishes_its_save(cli, script):
    text = """
        print("loss 0.1")
        time.sleep(0.2)
        with open(sys.argv[1], "w") as file:
            print("half", file=file, flush=True)
            time.sleep(0.5)
            print("whole", file=file)
        time.sleep(600)
    """
    (trial,) = succeeds(cli, "-m", "sweep.target=1", *LOSS, *script(text, "{dir}/model"))["trials"]
    assert (trial["status"], model_of(trial)) == ("stopped", "half\nwhole\n")


SAVES_IN_PARTS = """
    import orchestrator
    def save(epoch):
        for name in ("weights", "optimiser"):
            with open(f"{sys.argv[1]}/{name}.tmp", "w") as file:
                file.write(str(epoch))
            os.replace(file.name, f"{sys.argv[1]}/{name}")
            time.sleep(0.7 if name == "weights" else 0)
    for epoch in range(1, 9):
        REPORT
        save(epoch)
        time.sleep(0.2)
"""


@pytest.mark.parametrize(
    ("report", "patterns"),
    [("print('loss', 1, file=sys.stderr)", LOSS), ("orchestrator.report(val_loss=1)", ())],
)
def test_the_files_of_one_save_are_not_parted(cli, script, report, patterns):
    program = script(SAVES_IN_PARTS.replace("REPORT", report), "{dir}")
    (trial,) = succeeds(
        cli, "-m", "sweep.target=" + ("1" if patterns else "-1"), *patterns, *program
    )["trials"]
    files = {path.name: path.read_text() for path in Path(trial["dir"], "files").iterdir()}
    assert (files, trial["epochs"]) == ({"weights": "1", "optimiser": "1"}, 1)


def test_the_files_of_a_save_before_its_report_are_not_parted(cli, script):
    text = SAVES_IN_PARTS.replace("REPORT", "time.sleep(0.4)").replace("0.7", "1.5")
    program = script(text.replace("time.sleep(0.2)", "print('loss 1')"), "{dir}")
    (trial,) = succeeds(cli, "-m", "sweep.target=1", *LOSS, *program)["trials"]
    files = [path.read_text() for path in Path(trial["dir"], "files").iterdir()]
    assert files == [str(trial["epochs"])] * 2


def test_a_save_before_a_report_gets_that_report(cli, script):
    text = """
        for epoch in range(1, 9):
            time.sleep(1)
            if epoch > 1:
                open(sys.argv[1], "w").write(str(epoch))
            print("loss", 1 / epoch)
    """
    (trial,) = succeeds(cli, "-m", "sweep.target=1", *LOSS, *script(text, "{dir}/model"))["trials"]
    assert model_of(trial) == str(trial["epochs"]) == "2"


def test_a_log_that_stays_open_is_no_save(cli, script):
    text = "print('loss 1'); log = open(sys.argv[1], 'w'); time.sleep(600)"
    words = ("-m", "sweep.target=1", "trial.grace_seconds=2", *LOSS)
    (trial,) = succeeds(cli, *words, *script(text, "{dir}/train.log"))["trials"]
    assert "outlasted" not in trial["reason"]


def test_no_trial_is_pruned_at_its_last_report(cli, script):
    text = "print('loss', sys.argv[1]); time.sleep(0.2); open(sys.argv[2], 'w').write('saved')"
    words = ("-m", "x=1,2", "sweep.scheduler=asha", *LOSS, *script(text, "{x}", "{dir}/model"))
    trials = succeeds(cli, *words)["trials"]
    assert [(trial["status"], model_of(trial)) for trial in trials] == [("finished", "saved")] * 2


STOPS_ITSELF = """
    import signal
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("loss 1")))
    with open(sys.argv[1] + "/../stop.json", "w") as file:
        file.write('{"format_version": 2, "reason": "asked", "cause": "run_stopped"}')
    time.sleep(0.5)
    if sys.argv[2] == "reports":
        print("loss 2")
        open(sys.argv[1] + "/model", "w")
    time.sleep(600)
"""


@pytest.mark.parametrize(("how", "grace", "losses"), [("reports", 60, [2, 1]), ("hangs", 1, [1])])
def test_stop_waits_for_a_report_and_drops_none(cli, script, how, grace, losses):
    result = succeeds(
        cli, f"trial.grace_seconds={grace}", *LOSS, *script(STOPS_ITSELF, "{dir}", how)
    )
    assert (result["status"], curve(result)) == ("stopped", losses)


def test_a_kill_loses_no_report(cli, shell, script):
    text = """
        import orchestrator, psutil
        if "--resume" in sys.argv:
            sys.exit(print("step 41 loss 1"))
        driver = psutil.Process().parents()[2]
        driver.suspend()
        for step in range(1, 41):
            orchestrator.report(acc=step)
            print("step", step, "loss", 1 / step)
        print(os.getpid(), os.getppid(), driver.pid, file=open("pids", "w"), flush=True)
        time.sleep(600)
    """
    driver = shell.start(*LOCAL, *LOSS, *STEP, "--resume-with=--resume", *script(text))
    pids = pids_in(Path("pids"), process=driver)
    driver.kill()
    wait_until(lambda: not alive(pids))
    result = cli.ok("resume", "last")
    assert curve(result) == [1 / step for step in range(1, 41)] + [1]
    assert history(result)[39]["acc"] == 40


@pytest.mark.parametrize("wrapper", [(), ("sh", "-c", '"$0" "$1"; true')], ids=["alone", "shell"])
def test_a_script_that_caught_a_signal_has_not_finished(cli, script, wrapper):
    text = """
        import signal
        print("loss 2")
        try:
            if not os.path.exists("again"):
                os.kill(os.getpid(), signal.SIGINT)
            print("loss 1")
        except KeyboardInterrupt:
            open("again", "w")
    """
    assert cli(*LOCAL, *LOSS, "--", *wrapper, *script(text)[1:]).json["status"] == "interrupted"
    assert curve(cli.ok("resume", "last")) == [2, 1]


def test_training_in_the_background_is_waited_for(cli):
    loop = "(for n in 4 3 2 1; do sleep 0.35; echo loss $n; done) &"
    assert curve(succeeds(cli, *LOSS, "--", "sh", "-c", loop)) == [4, 3, 2, 1]


def test_background_training_that_has_reported_gets_the_time_of_a_report(cli):
    loop = "(for n in 2 1; do sleep 1.5; echo loss $n; done; true) & sleep 1.6"
    assert curve(succeeds(cli, *LOSS, "--", "sh", "-c", loop)) == [2, 1]


def test_a_busy_process_that_is_left_behind_fails_the_trial(cli):
    done = fails(cli, *LOSS, "--", "sh", "-c", "echo loss 1; (while :; do :; done) &")
    assert "`wait`" in done["reason"]


def test_a_trial_whose_model_was_cut_short_cannot_win(cli, script):
    program = script(
        "print('loss 1'); file = open(sys.argv[1], 'w'); time.sleep(600)", "{dir}/m.pt"
    )
    (trial,) = fails(cli, "-m", "sweep.target=1", "trial.grace_seconds=1", *LOSS, *program)[
        "trials"
    ]
    assert (trial["status"], "trial.grace_seconds" in trial["reason"]) == ("failed", True)


def test_a_script_that_can_resume_is_paused_and_promoted(cli, script):
    text = """
        done = int(open(sys.argv[2]).read()) if "--resume" in sys.argv else 0
        for epoch in range(done + 1, 6):
            time.sleep(0.3)
            print("loss", float(sys.argv[1]) / epoch)
            with open(sys.argv[2], "w") as file:
                file.write(str(epoch))
    """
    words = ("-m", "x=3,1,2", "sweep.scheduler=promote", "--resume-with=--resume", *LOSS)
    trials = succeeds(cli, *words, *script(text, "{x}", "{dir}/model"))["trials"]
    assert [curve(trial) for trial in trials] == [[3], [1 / n for n in range(1, 6)], [2]]
    assert "Started again" in (Path(trials[1]["dir"]) / "output.log").read_text()


def test_in_s3_a_command_may_remove_files_while_they_are_stored(cli, script, bucket):
    text = """
        os.chdir(sys.argv[1])
        open(".state", "w")
        for epoch in range(1, 6):
            for part in range(4):
                open(f"{epoch}-{part}", "wb").write(bytes(100_000))
                if epoch > 1:
                    os.remove(f"{epoch - 1}-{part}")
            print("loss", 1 / epoch)
            time.sleep(0.02)
    """
    result = succeeds(cli, f"output_dir={bucket}/out", *LOSS, *script(text, "{dir}"))
    names = sorted(file.name for file in parse_path(result["files"]).files_below())
    assert (result["epochs"], names) == (5, [".state", "5-0", "5-1", "5-2", "5-3"])
