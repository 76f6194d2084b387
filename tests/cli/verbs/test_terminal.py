"""What a sweep prints, and that each number belongs to the run or the heading beside it."""

import csv
import fcntl
import io
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest

import orchestrator
from tests.cli.verbs.made_up import FALLING, LOCAL
from tests.support import QUICK

pytestmark = pytest.mark.usefixtures("without_charts")


def row_with(text, word):
    return next(line for line in text.splitlines() if word in line.split()).split()


def test_with_seeds_every_view_has_the_mean_and_not_the_luckiest(cli):
    done = cli("-m", "trainer._target_=made_up.lucky", "optim.lr=1,2", "sweep.confirm=2", *LOCAL)
    sweep = cli.ok("runs", "last")
    (best,) = (trial for trial in sweep["trials"] if trial["run"] == sweep["best"])
    assert best["metrics"]["neg_loss"] == -7

    assert (sweep["score"]["mean"], sweep["metrics"]["val_loss"]) == (-8, 8)
    assert (orchestrator.find("last").score, orchestrator.runs()[0].metrics["val_loss"]) == (-8, 8)
    for text in (done.out, cli("runs", "last").out, cli("show", "last").out):
        assert re.search(r"best run +optim.lr +mean neg_loss +fresh neg_loss", text)
        assert re.search(rf"1 +{best['run']} +1 +-10 +-8 ± 2.5", text)
        assert "Means of 3 runs: neg_loss -8 ± 2.5" in text
    assert "-8" in row_with(cli("runs").out, sweep["sweep"])
    (listed,) = csv.DictReader(io.StringIO(cli("runs", "--csv").out))
    assert float(listed["neg_loss"]) == -8
    assert cli.ok("runs", "--where", "val_loss<7.5") == []
    first = next(csv.DictReader(io.StringIO(cli("runs", "last", "--csv").out)))
    assert [float(first[name]) for name in ("neg_loss", "fresh_neg_loss", "rank")] == [-7, -8, 1]
    assert "neg_loss <b>-8 ± 2.5</b>" in Path(sweep["dir"], "artifacts", "report.html").read_text()


def test_a_swept_seed_does_not_flatter_the_sweep(cli):
    sweep = cli.ok("-m", "trainer._target_=made_up.lucky", "optim.lr=1", "seed=1118,1120", *LOCAL)
    assert (sweep["score"]["mean"], sweep["score"]["seeds"]) == (-2, 2)


def test_a_log_names_the_direction_the_progress_and_the_users_own_metric(cli):
    rates = ",".join(map(str, range(12, 0, -1)))
    trainer = ("trainer._target_=made_up.overfitting", "objective.metric=val_ppl", "train.epochs=2")
    out = cli("-m", *trainer, *LOCAL, f"optim.lr={rates}").out

    assert "minimising val_ppl" in out.splitlines()[0]
    assert re.search(r"1 of 12 trials done; .*best so far val_ppl 12 \(optim.lr=12\)", out)
    assert re.search(r"best val_ppl +val_acc", out)
    assert "neg_loss" not in out
    assert "2 more row(s) are left out" in out
    assert "Winner: optim.lr=1\n" in out
    assert re.search(r"not tested.*resume \w+ sweep.confirm=2", out)


def test_tables_show_accuracy(cli, without_pictures):
    run = cli.ok(*QUICK)
    row = row_with(cli("runs").out, run["run"])
    assert row[-2:] == [f"{100 - run['metrics'][name]:.2f}%" for name in ("val_err1", "test_err1")]


def test_control_characters_in_a_value_never_reach_the_terminal(cli):
    orchestrator.sweep(*FALLING, space={"+vars.note": ["a\x1b[2Jb", "c\x07"]})
    shown = [cli(verb, "last").out for verb in ("runs", "show")]
    shown.append(cli("resume", "last", "train.epochs=4").out)
    cli.ok("report", "last", "--output", "report.html")
    shown.append(Path("report.html").read_text())
    assert all("a [2Jb" in text and not re.search("[\x1b\x07]", text) for text in shown)


def test_a_terminal_shows_a_sweep_live_and_no_line_of_ray_or_mlflow(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 140, 0, 0))
    words = ["-m", *FALLING, "launcher=ray", "optim.lr=0.01,0.1,1", "train.epochs=30"]
    with subprocess.Popen(
        [sys.executable, "-m", "orchestrator", *words, "trainer.pause=0.03"],
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm"},
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    ) as process:
        os.close(theirs)
        written = b""
        with suppress(OSError):  # The last process that had the terminal has ended.
            while chunk := os.read(ours, 1 << 16):
                written += chunk
    os.close(ours)
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", written.decode())

    assert process.returncode == 0, text
    assert re.search(r"\d of 3 trials done; about \d:\d\d:\d\d left; best so far neg_loss", text)
    assert re.search(r"running \w{10}  \d+/30 epochs.*optim.lr=", text)
    assert not re.search(r"INFO|WARN|ERROR|Warning|pid=|\.py:\d", text), text
