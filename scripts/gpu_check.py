"""Runs the CUDA tests and the GPU benchmarks, and writes one table. Start it as scripts/gpu-check.

Without Ray it leaves out what needs Ray. A step that fails is a row that says so.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SECONDS_IN_ALL = 570
DIGITS = ["-m", "+exp=digits", "train.epochs=20", "optim.lr=tag(log,interval(1e-3,0.1))"]


class Check:
    def __init__(self, folder, cifar):
        self.folder, self.cifar, self.rows, self.failed = folder, cifar, [], False
        self.deadline = time.monotonic() + SECONDS_IN_ALL

    def row(self, title, step):
        """Adds what `step` finds to the table."""
        try:
            found = step()
        except subprocess.TimeoutExpired:
            found, self.failed = "FAILED: the time ran out", True
        except subprocess.CalledProcessError as error:
            print(error.stdout[-6000:], error.stderr[-3000:], file=sys.stderr)
            last = (error.stderr.strip() or error.stdout.strip()).rpartition("\n")[2]
            found, self.failed = f"FAILED: {last[:200]}", True
        print(f"{title}: {found}", file=sys.stderr, flush=True)
        self.rows.append((title, found))

    def python(self, *words, folder=ROOT):
        """Its standard output, and its seconds."""
        began, command = time.monotonic(), [sys.executable, *map(str, words)]
        patience = self.deadline - began
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True, timeout=patience
        )
        return done.stdout, time.monotonic() - began

    def ours(self, *words):
        folder = tempfile.mkdtemp(dir=self.folder)
        printed, seconds = self.python("-m", "orchestrator", *words, "--json", folder=folder)
        return json.loads(printed), seconds

    def machine(self):
        found, _ = self.ours("doctor")
        cards = ", ".join(gpu["name"] for gpu in found["gpus"])
        return f"{cards}; {found['cpus']} cores; PyTorch {found['torch']}; Python {found['python']}"

    def tests(self):
        side_by_side = ["-n", min(os.cpu_count() // 2, 6)] if has("xdist") else []
        words = ["-q", "--tb=short", "-p", "no:cacheprovider", "-o", "filterwarnings="]
        printed, _ = self.python("-m", "pytest", "tests/gpu", *words, *side_by_side)
        return printed.strip().splitlines()[-1]

    def cifar_fast(self):
        run, seconds = self.ours("+exp=cifar_fast", f"data.path={self.cifar}", "launcher=local")
        lines = history(run)
        speed = statistics.median(line["samples_per_second"] for line in lines)
        epoch = statistics.median(line["epoch_seconds"] for line in lines)
        return (
            f"{100 - run['metrics']['test_err1']:.2f}% test accuracy; {speed:,.0f} images/s; "
            f"the first epoch {lines[0]['epoch_seconds']:.1f} s and a later one {epoch:.2f} s, "
            f"with validation; the command {seconds:.0f} s"
        )

    def plain_script(self):
        printed, seconds = self.python(ROOT / "scripts/benchmarks/peers/fast_cifar.py", self.cifar)
        found = json.loads(printed)
        return (
            f"{found['accuracy']:.2f}% test accuracy; {found['speed']:,.0f} images/s; "
            f"the command {seconds:.0f} s"
        )

    def sweep(self, trials, *words):
        sweep, seconds = self.ours(*DIGITS, f"sweep.trials={trials}", *words)
        lines = [line for trial in sweep["trials"] for line in history(trial)]
        span = max(line["time"] for line in lines) - min(line["time"] for line in lines)
        return f"{len(lines) / span:,.0f} epochs/s; the command {seconds:.0f} s"


def has(package):
    return importlib.util.find_spec(package) is not None


def history(run):
    return list(map(json.loads, Path(run["dir"], "metrics.jsonl").read_text().splitlines()))


def run_all(check):
    check.row("Machine", check.machine)
    # Nothing here is a timing that counts, and it fills the compiler's cache for those that do.
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(check.row, "CUDA tests", check.tests)]
        if check.cifar:
            cold = "compiling, beside the tests"
            jobs.append(pool.submit(check.row, f"`+exp=cifar_fast`, {cold}", check.cifar_fast))
            jobs.append(pool.submit(check.row, f"The plain script, {cold}", check.plain_script))
        for job in jobs:
            job.result()
    if check.cifar:
        check.row("`+exp=cifar_fast`, compiled before", check.cifar_fast)
        check.row("The plain script, compiled before", check.plain_script)
    else:
        check.row("`+exp=cifar_fast`", lambda: "not run: it needs --cifar DIR")
    local, alone = "launcher=local", "sweep.fuse=off"
    check.row("16 digits trials, one after another", lambda: check.sweep(16, local, alone))
    check.row("64 digits trials, fused", lambda: check.sweep(64, local))
    packed = "64 digits trials, unfused, `resources.gpus=auto`"
    if has("ray"):
        check.row(packed, lambda: check.sweep(64, alone, "resources.gpus=auto"))
    else:
        check.row(packed, lambda: "not run: it needs Ray")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--cifar", type=os.path.abspath, help="the folder of CIFAR-10's .bin files")
    parser.add_argument("--output", type=Path, help="a file for the table too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run_all(check := Check(scratch, options.cifar))
    rows = [("Check", "Result"), ("---", "---"), *check.rows]
    table = "".join(f"| {title} | {found} |\n" for title, found in rows)
    print(table, end="")
    if options.output:
        options.output.write_text(table)
    sys.exit(check.failed)
