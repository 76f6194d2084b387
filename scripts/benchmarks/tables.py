"""Loading a CSV of N and of 10 N rows: `data=table` against pandas with scikit-learn, and pyarrow.

The first two read the file, split it, fit on the training rows and encode every row. pyarrow only
reads it. Each measurement is a new process.
Imports are left out of its time, and of its peak memory.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

SIZES = (100_000, 1_000_000)
REPEATS = 3
NAMES = {"ours": "orchestrator", "peer": "pandas and scikit-learn", "reader": "pyarrow"}
NUMBERS = [f"x{n}" for n in range(12)]
CATEGORIES = {"colour": 5, "region": 40, "shop": 5000}


def write_table(path: Path, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.csv

    random = np.random.default_rng(0)
    columns = {"key": [f"order-{n}" for n in range(rows)]}
    for name in [*NUMBERS, "y"]:
        gaps = random.random(rows) < 0.02 * (name in NUMBERS[:4])
        columns[name] = pa.array(random.normal(50, 20, rows).round(4), mask=gaps)
    for name, count in CATEGORIES.items():
        columns[name] = [f"{name} {n}" for n in random.zipf(1.3, rows) % count]
    pyarrow.csv.write_csv(pa.table(columns), path)


def ours():
    import orchestrator.tables.columns.decoding  # noqa: F401
    from orchestrator.data.dataset import DATASETS

    DATASETS.classes()
    return lambda path: DATASETS.validate({"name": "table", "path": path, "label": "y"}).load()


def peer():
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    def load(path):
        frame = pd.read_csv(path)
        encoder = make_column_transformer(
            (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), NUMBERS),
            (OneHotEncoder(max_categories=100, handle_unknown="ignore"), list(CATEGORIES)),
            sparse_threshold=1,
        )
        return encoder.fit(frame.sample(frac=0.9, random_state=0)).transform(frame)

    return load


def reader():
    import pyarrow.csv

    return pyarrow.csv.read_csv


def measure_here(who: str, path: str) -> None:
    load = {"ours": ours, "peer": peer, "reader": reader}[who]()
    before, began, cpu = (
        psutil.Process().memory_info().rss,
        time.perf_counter(),
        time.process_time(),
    )
    load(path)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    # Unlike ru_maxrss, this does not start from the parent's peak.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    began = time.perf_counter()
    again = who == "ours" and load(path) and time.perf_counter() - began
    print(json.dumps([seconds, cpu, (peak - before) / 1e6, again]))


def measure(who: str, path: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, __file__, who, str(path)],
            env=os.environ | {"ORCHESTRATOR_CACHE": cache},
            capture_output=True,
            check=True,
        )
    return json.loads(done.stdout)


def main() -> None:
    print("| Rows | File MB | Loader | Seconds | CPU seconds | Peak MB | Seconds when cached |")
    print("|---|---|---|---|---|---|---|")
    medians = {}
    with tempfile.TemporaryDirectory() as folder:
        for rows in SIZES:
            write_table(path := Path(folder, f"{rows}.csv"), rows)
            runs = [{who: measure(who, path) for who in NAMES} for _ in range(REPEATS)]
            for who, name in NAMES.items():
                found = [statistics.median(run[who][n] for run in runs) for n in range(4)]
                medians[who, rows] = np.array(found[:3])
                cached = f"{found[3]:.3f}" if found[3] else ""
                print(
                    f"| {rows:,} | {path.stat().st_size / 1e6:.0f} | {name} | {found[0]:.2f} | "
                    f"{found[1]:.2f} | {found[2]:.0f} | {cached} |"
                )
    small, large = SIZES
    for name, ratios in (
        ("orchestrator, ten times the rows", medians["ours", large] / medians["ours", small]),
        ("peer over orchestrator, larger file", medians["peer", large] / medians["ours", large]),
        ("orchestrator over pyarrow", medians["ours", large] / medians["reader", large]),
    ):
        print(f"| | | {name} | " + " | ".join(f"{ratio:.1f}x" for ratio in ratios) + " | |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure_here(*sys.argv[1:])
    else:
        main()
