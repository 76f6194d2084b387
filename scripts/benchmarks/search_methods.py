"""How good a search's winner is for the training spent, on stored learning curves.

`auto` was tuned on every other task of each family, and this reports the rest.

Syne Tune runs if it is installed. Its own requirements bring an NCCL library, which could replace
PyTorch's, so install it with: pip install --no-deps syne-tune==0.16.0 xgboost-cpu sortedcontainers
"""

import argparse
import os
import sys
import tempfile
import time
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
from peers.harness import print_table
from search.ours import Replay, run_ours, run_ours_in_time, shuffled
from search.results import Results
from search.rivals import PRUNERS, SAMPLERS, run_best_three, run_cqr, run_optuna
from search.tasks import EPOCHS, Task, Trainer
from search.trained import Trained

from orchestrator.config.sweep import SweepConfig

PARTS = ("cold", "warm", "guess", "workers", "time", "trained", "proposals")
EARLIER_SWEEPS, EARLIER_TRAININGS = 3, 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--curves", type=Path, help="a folder for each family of tasks")
parser.add_argument("--families", nargs="*", help="by default, all")
parser.add_argument("--parts", nargs="*", default=PARTS, choices=PARTS)
parser.add_argument("--trainings", nargs="*", type=int, default=(5, 10, 20), choices=(5, 10, 20))
parser.add_argument("--seeds", type=int, default=10)
parser.add_argument("--slow-seeds", type=int, default=3, help="for Optuna's TPE and GP")
parser.add_argument("--cqr-seeds", type=int, default=1, help="for Syne Tune, which is slow")
parser.add_argument("--samplers", nargs="*", default=SAMPLERS, choices=SAMPLERS)
parser.add_argument("--keep", type=Path, help="a file that keeps the results, to go on later")
options = parser.parse_args()
curves = options.curves or Path(os.getenv("ORCHESTRATOR_TEST_DATA", ""), "curves")
families = sorted(space.parent for space in curves.glob("*/space.json"))
if not families:
    print("Skipped: give the folder of learning curves with --curves.")
    sys.exit()


def resampled_means(regrets):
    """A bootstrap over the tasks, which are the same for every method, and over the seeds."""
    tasks = np.random.default_rng(0).integers(len(regrets), size=(2000, len(regrets), 1))
    seeds = np.random.default_rng(1).integers(regrets.shape[1], size=(2000, *regrets.shape))
    return regrets[tasks, seeds].mean((1, 2))


def with_interval(value, resampled):
    low, high = np.quantile(resampled, [0.05, 0.95])
    return f"{value:.2f} ({low:.2f} to {high:.2f})"


def mean_text(regrets):
    return with_interval(regrets.mean(), resampled_means(regrets))


def ratio_text(ours, theirs):
    resampled = resampled_means(ours) / np.maximum(resampled_means(theirs), 1e-9)
    return with_interval(ours.mean() / theirs.mean(), resampled)


def cold(results, tasks):
    rows = {}
    for sampler, pruner in product(options.samplers, PRUNERS):
        name = f"Optuna: {sampler}, {pruner}"
        method = partial(run_optuna, sampler=sampler, pruner=pruner)
        seeds = options.seeds if sampler == "random" else options.slow_seeds
        rows[name] = [results.regrets(name, method, tasks, seeds, n, 20) for n in options.trainings]
    best = [min(column, key=np.mean) for column in zip(*rows.values(), strict=True)]
    name = "`auto`"
    rows[name] = [
        results.regrets(name, run_ours, tasks, options.seeds, n) for n in options.trainings
    ]
    ratios = ["`auto` as a share of Optuna's best", *map(ratio_text, rows[name], best)]
    return [[name, *map(mean_text, found)] for name, found in rows.items()] + [ratios]


def warm(results, tasks, others):
    @cache
    def earlier(task):
        budget = EARLIER_TRAININGS * EPOCHS
        return run_ours(Trainer(task, distinct=True), budget, task.seed)

    def run(trainer, budget, seed, misleading):
        chosen = np.random.default_rng(seed).choice(others, EARLIER_SWEEPS, replace=False)
        sweeps = [shuffled(earlier(t), seed) if misleading else earlier(t) for t in chosen]
        run_ours(trainer, budget, seed, earlier=sweeps)

    def row(name, misleading, trainings):
        method = partial(run, misleading=misleading)
        found = [results.regrets(name, method, tasks, options.seeds, n) for n in trainings]
        return [name, *map(mean_text, found)]

    return [
        row("`auto`, warm, with half the epochs", False, [n / 2 for n in options.trainings]),
        row("`auto`, warm from shuffled results", True, options.trainings),
    ]


def from_guesses(results, tasks, family):
    """Returns a function that gives a method's regrets from a kind of guess."""
    guesses = {task: task.guesses([t for t in family if t is not task]) for task in tasks}

    def regrets(name, method, kind, seeds, trainings=5, timed=False):
        def run(trainer, **budget_and_seed):
            method(trainer, guess=guesses[trainer.task].get(kind), **budget_and_seed)

        return results.regrets(f"{name}, from {kind}", run, tasks, seeds, trainings, timed=timed)

    return regrets


def from_a_guess(regrets):
    # The quick ones differ by little.
    many = 4 * options.seeds
    optuna = partial(run_optuna, pruner="halving")
    methods = {
        "Optuna: random, halving": (partial(optuna, sampler="random"), many),
        "Optuna: TPE, halving": (partial(optuna, sampler="TPE"), options.slow_seeds),
        "Syne Tune: CQR, halving": (run_cqr, options.cqr_seeds if find_spec("syne_tune") else 0),
        "One epoch each, then the best three": (run_best_three, many),
        "`auto`": (run_ours, many),
    }
    rows = {
        name: [regrets(name, method, kind, seeds) for kind in ("sensible", "bad")]
        for name, (method, seeds) in methods.items()
        if seeds
    }
    best = [min(pair, key=np.mean) for pair in zip(*list(rows.values())[:2], strict=True)]
    share = ["`auto` as a share of Optuna's best", *map(ratio_text, rows["`auto`"], best)]
    return [[name, *map(mean_text, found)] for name, found in rows.items()] + [share]


def compared(regrets, methods):
    """Two ways of running `auto`, from cold and from a sensible guess."""
    rows = {
        name: [regrets(name, method, kind, 2 * options.seeds) for kind in ("cold", "sensible")]
        for name, method in methods.items()
    }
    share = ["The first as a share of the second", *map(ratio_text, *rows.values())]
    return [[name, *map(mean_text, found)] for name, found in rows.items()] + [share]


def with_workers(regrets):
    methods = {"`auto`, 16 workers": partial(run_ours, workers=16), "`auto`": run_ours}
    return compared(regrets, methods)


def in_time(regrets):
    methods = {
        "`auto`, counting seconds": run_ours_in_time,
        "`auto`, told only the mean pace": partial(run_ours_in_time, tells_seconds=False),
    }
    return compared(partial(regrets, trainings=10, timed=True), methods)


def trained(results, task):
    def row(name, method, longest):
        found = (results.regrets(name, method, [task], options.seeds, n, longest) for n in (5, 10))
        return [name, *map(mean_text, found)]

    return [
        *(
            row(f"Optuna: {name}, halving", partial(run_optuna, sampler=name, pruner="halving"), 10)
            for name in ("random", "TPE")
        ),
        row("`auto`", run_ours, None),
    ]


def proposal_seconds(task, search):
    """Each trial is trained for one epoch, which is all that a proposal needs."""
    pool = Replay(Trainer(task, distinct=False), SweepConfig(search=search))
    seconds = []
    for _ in range(1000):
        began = time.perf_counter()
        (curve,) = pool.add_point().curves
        seconds.append(time.perf_counter() - began)
        pool.end_epoch(curve)
    return [f"{np.mean(seconds[count - 50 : count]):.3f}" for count in (200, 1000)]


with tempfile.TemporaryDirectory() as scratch:
    results = Results(options.keep or Path(scratch, "results.jsonl"), distinct=True)
    for family in (f for f in families if f.name in (options.families or [f.name])):
        tasks = [Task(path) for path in sorted(family.glob("*.npz"))]
        tuned_on, reported = tasks[::2], tasks[1::2]
        rows = cold(results, reported) if "cold" in options.parts else []
        rows += warm(results, reported, tuned_on) if "warm" in options.parts else []
        if rows:
            print_table([family.name, *(f"{n} trainings" for n in options.trainings)], rows)
        regrets = from_guesses(results, reported, tasks)
        starts = ["From cold", "From a sensible guess", "From a bad one"]
        if "guess" in options.parts:
            print_table([f"{family.name}, 5 trainings", *starts[1:]], from_a_guess(regrets))
        if "workers" in options.parts:
            print_table([f"{family.name}, 5 trainings", *starts[:2]], with_workers(regrets))
        if "time" in options.parts:
            heading = f"{family.name}, the time of 10 average trainings"
            print_table([heading, *starts[:2]], in_time(regrets))
    for name in ("digits", "diabetes") if "trained" in options.parts else ():
        heading = [f"{name}: validation loss x 100", "5 trainings", "10 trainings"]
        print_table(heading, trained(results, Trained(name)))
if "proposals" in options.parts:
    task = Task(min(families[0].glob("*.npz")))
    print_table(
        ["Seconds for a proposal", "At 200 trials", "At 1,000"],
        [[f"`{search}`", *proposal_seconds(task, search)] for search in ("gp", "tpe")],
    )
