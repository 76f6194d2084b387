from pathlib import Path

import psutil

from tests.support import history, is_alive, wait_until

LOCAL = ("launcher=local", "--json")
LOSS = ("--metric", r"val_loss=loss (\S+)")


def succeeds(cli, *words, **options):
    """`Runner.ok` would put --json after the command."""
    done = cli(*LOCAL, *words, **options)
    assert done.status == 0, done.err
    return done.json


def fails(cli, *words):
    done = cli(*LOCAL, *words)
    assert done.status == 1, done.err
    return done.json


def curve(result, metric="val_loss"):
    return [line[metric] for line in history(result)]


def log_of(result):
    return (Path(result["dir"]) / "output.log").read_text(errors="replace")


def pids_in(path, count=1, process=None):
    """Waits for a script to have written that many."""
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= count, process)
    return [int(word) for word in path.read_text().split()]


def alive(pids):
    return [pid for pid in pids if psutil.pid_exists(pid) and _is_alive(pid)]


def _is_alive(pid):
    try:
        return is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False
