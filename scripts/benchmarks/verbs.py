"""Every verb, from the command line and from Python, on a table and a sweep and on larger ones.

The Python calls share one process, which has made each of them once before.
"""

import argparse
import json
import shlex
import subprocess
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from peers.harness import ENVIRONMENT, ORCHESTRATOR, print_table

import orchestrator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=20_000)
parser.add_argument("--trials", type=int, default=40)
options = parser.parse_args()

TABLE = ("+exp=table", "data.path=table.csv", "data.label=kind", "train.epochs=2")
SWEEP = ("+exp=digits", "train.epochs=3", "optim.lr=tag(log,interval(1e-3,0.1))")
SWEEP += ("optim.momentum=0.5,0.9", "sweep.search=random")
# In this order, since some need what others have made.
COMMANDS = """
check {table}
train {table} name=run
sweep {sweep} name=sweep
resume run train.epochs=3
retrain run name=again
eval run
predict run --input table.csv --output answers.csv
export run --output exported
diff run again
show run
tag run good
logs run
wait run
runs
runs sweep
show sweep
resume sweep
report sweep
compare run again
compare sweep --by optim.momentum
sync
gc --yes
rm sweep --yes
"""


def write_table(rows):
    rng = np.random.default_rng(rows)
    frame = pd.DataFrame(rng.normal(size=(rows, 12)).round(4)).add_prefix("x")
    frame["town"] = rng.choice([f"town {n}" for n in range(40)], rows)
    frame["kind"] = np.where(frame.x0 + frame.x1 * frame.x2 > rng.normal(size=rows), "a", "b")
    frame.to_csv("table.csv", index=False)
    return frame.drop(columns="kind")


def from_command_line(sweep):
    for line in COMMANDS.strip().splitlines():
        words = shlex.split(line.format(table=shlex.join(TABLE), sweep=shlex.join(sweep)))
        began = time.perf_counter()
        done = subprocess.run([*ORCHESTRATOR, *words], env=ENVIRONMENT, capture_output=True)
        if done.returncode:
            raise SystemExit(f"{line}: {done.stderr.decode()[-2000:]}")
        yield f"`{line.partition(' {')[0].partition(' name=')[0]}`", time.perf_counter() - began


def from_python(sweep, inputs):
    calls = {
        "train": lambda: orchestrator.train(*TABLE, "name=run"),
        "sweep": lambda: orchestrator.sweep(*sweep, "name=sweep"),
        "resume": lambda: orchestrator.resume("run", "train.epochs=3"),
        "retrain": lambda: orchestrator.retrain("run", "name=again"),
        "evaluate": lambda: orchestrator.evaluate("run"),
        "predict": lambda: orchestrator.predict("run", inputs),
        "load_model": lambda: orchestrator.load_model("run"),
        "log_model": lambda: orchestrator.log_model("run"),
        "find": lambda: json.dumps(orchestrator.find("sweep").to_json()),
        "runs": orchestrator.runs,
        "compare": lambda: orchestrator.compare("sweep", by="optim.momentum"),
    }
    for name, call in calls.items():
        began = time.perf_counter()
        call()
        yield f"`{name}()`", time.perf_counter() - began


def timed(way, scale):
    with tempfile.TemporaryDirectory() as folder, chdir(Path(folder)):
        inputs = write_table(int(options.rows * scale))
        sweep = (*SWEEP, f"sweep.trials={int(options.trials * scale)}")
        return dict(from_python(sweep, inputs) if way == "python" else from_command_line(sweep))


timed("python", 0.2)
small, large = (timed("command line", scale) | timed("python", scale) for scale in (1, 10))
sizes = (f"{options.rows * n:,} rows, {options.trials * n} trials" for n in (1, 10))
print_table(
    ["Seconds", *sizes], [[name, f"{small[name]:.2f}", f"{large[name]:.2f}"] for name in small]
)
