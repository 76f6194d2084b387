"""The parameter server against a bare loop over a sparse `nn.EmbeddingBag`, on ten million ids.

    python scripts/benchmarks/paramserver.py [BATCH_SIZE]

Both train the `ctr` experiment's network. The bare loop has its table allocated and its batches
in memory beforehand, and needs no hashing, since the generated ids are its row numbers.
"""

import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import pyarrow as pa
import torch
import torch.nn.functional as F
from pyarrow import csv
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from orchestrator.api.request import Request
from orchestrator.api.training import check
from orchestrator.clicks.sparse_table import STATISTICS
from orchestrator.launch.session import ray_session
from orchestrator.trainables.builtin.build import build_setup
from orchestrator.training.hardware import claim

# Every id of a rare slot is new, which is the most work for a table that grows.
EXAMPLES, RARE_SLOTS, COMMON_SLOTS, COMMON_IDS = 501_000, 20, 6, 10_000
WIDTH, EPOCHS, BARE_EXAMPLES = 8, 3, 100_000
BATCH_SIZE = int(sys.argv[1]) if sys.argv[1:] else 2048
CPU = torch.device("cpu")


def generate(path):
    """Writes MultiSlot text, and returns the same examples as tensors."""
    rng = np.random.default_rng(0)
    common = rng.zipf(1.2, (EXAMPLES, COMMON_SLOTS)) % COMMON_IDS
    rare = rng.permutation(EXAMPLES * RARE_SLOTS).reshape(EXAMPLES, -1) + COMMON_IDS
    ids = np.hstack([common, rare]) + 1
    labels = (rng.random(EXAMPLES) < 0.15 + 0.2 * (common[:, 0] % 2)).astype(np.int64)
    ones = np.ones(EXAMPLES, np.int8)
    columns = [column for values in (labels, *ids.T) for column in (ones, values)]
    table = pa.table({str(number): column for number, column in enumerate(columns)})
    csv.write_csv(table, path, csv.WriteOptions(include_header=False, delimiter=" "))
    return torch.from_numpy(ids), torch.from_numpy(labels).float()


class BareLoop:
    def __init__(self, ids, labels, tower):
        self.batches = list(zip(ids.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))
        self.bag = nn.EmbeddingBag(int(ids.max()) + 1, WIDTH, mode="sum", sparse=True)
        self.tower = tower
        self.optimisers = [
            torch.optim.Adagrad(self.bag.parameters(), 0.05),
            torch.optim.AdamW(tower.parameters(), 1e-3),
        ]

    def examples_per_second(self, threads):
        torch.set_num_threads(threads)
        began, count = time.perf_counter(), 0
        for ids, labels in self.batches[: BARE_EXAMPLES // BATCH_SIZE]:
            logits = self.tower(self.bag(ids.view(-1, 1)).view(len(ids), -1))
            F.binary_cross_entropy_with_logits(logits.squeeze(1), labels).backward()
            for optimiser in self.optimisers:
                optimiser.step()
                optimiser.zero_grad()
            count += len(ids)
        return count / (time.perf_counter() - began)


def setup_for(path, workers):
    words = ["+exp=ctr", f"data.path={path}", "data.val_fraction=0.001", "engine=paramserver"]
    words += [f"engine.workers={workers}", f"train.batch_size={BATCH_SIZE}"]
    checked = check(Request(words))
    return checked.config.engine, build_setup(checked.config, checked.dataset, CPU)


def timeline(engine, epoch):
    """Seconds and batches done at each report of progress, and the epoch's metrics."""
    steps, points = engine.train_epoch(epoch), []
    while True:
        try:
            done = next(steps).done
        except StopIteration as end:
            return np.array(points) - (points[0][0], 0), end.value
        points.append((time.perf_counter(), done))


def milliseconds_per_batch(points, low, high):
    """The median over the reports between these shares of the epoch."""
    seconds, batches = np.diff(points, axis=0).T
    share = points[1:, 1] / points[-1, 1]
    return 1000 / median((batches / seconds)[(low < share) & (share <= high)])


def peak_server_bytes():
    """Of the whole process, with Python, Ray and the shared memory that it has touched."""
    for process in psutil.Process().children(recursive=True):
        if process.name().startswith("ray::SparseS") and process.status() != psutil.STATUS_ZOMBIE:
            status = Path(f"/proc/{process.pid}/status").read_text()
            return int(status.split("VmHWM:")[1].split()[0]) * 1024
    raise RuntimeError("There is no server process.")


def main(folder):
    claim(1, gpu=False)
    torch.sparse.check_sparse_tensor_invariants.disable()
    ids, labels = generate(path := folder / "clicks.txt")
    bare = BareLoop(ids, labels, setup_for(path, 1)[1].model[1:-1])
    speeds, facts = defaultdict(list), []
    for workers in (1, 2):
        config, setup = setup_for(path, workers)
        with closing(config.build(setup)) as engine:
            for epoch in range(1, EPOCHS + 1):
                points, metrics = timeline(engine, epoch)
                stage = "creating every row" if epoch == 1 else "later epochs"
                name = f"{workers} worker(s), {stage}"
                speeds[name].append(len(setup.dataset.train) / points[-1, 0])
                threads = 1 + (epoch + workers) % 2
                speeds[f"Bare loop, {threads} thread(s)"].append(bare.examples_per_second(threads))
                if epoch == workers == 1:
                    early, late = (milliseconds_per_batch(points, s, s + 1 / 3) for s in (0, 2 / 3))
            if workers == 1:
                rows, peak = metrics["rows"], peak_server_bytes()
                payload = rows * (8 + 4 * (WIDTH + len(STATISTICS)))
                facts = [
                    ("Rows", f"{rows:,}"),
                    ("Payload: ids, values and statistics", f"{payload / 1e6:.0f} MB"),
                    ("Server's peak memory", f"{peak / 1e6:.0f} MB ({peak / payload:.2f}x)"),
                    ("A batch, in the first third of the table's growth", f"{early:.1f} ms"),
                    ("A batch, in the last third", f"{late:.1f} ms ({late / early:.2f}x)"),
                ]
    fastest = max(median(values) for name, values in speeds.items() if name.startswith("Bare"))
    print(f"| Batches of {BATCH_SIZE} | Examples/s | To the faster bare loop |\n|---|---|---|")
    for name, values in sorted(speeds.items()):
        print(f"| {name} | {median(values):,.0f} | {median(values) / fastest:.2f} |")
    print("\n| One worker, one server | |\n|---|---|")
    for name, value in facts:
        print(f"| {name} | {value} |")


if __name__ == "__main__":
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["ORCHESTRATOR_CACHE"] = str(scratch / "cache")
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        stack.enter_context(ray_session(None))
        main(scratch)
