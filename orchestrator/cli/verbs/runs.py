"""List the runs, or the leaderboard of SWEEP."""

import argparse
import time
from typing import TYPE_CHECKING, Any

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput, suggest

if TYPE_CHECKING:
    from orchestrator.api.results import RunResult, SweepResult

Row = dict[str, Any]
_ON_SCREEN = ("neg_loss", "val_err1", "test_err1", "val_auc", "val_perplexity")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sort", metavar="COLUMN", help="a metric (best first) or another column")
    parser.add_argument("--reverse", action="store_true", help="the opposite order")
    parser.add_argument("--csv", action="store_true", help="print CSV, with every metric")


def run(call: Call) -> int:
    from orchestrator.api.results import SweepResult, result_of
    from orchestrator.cli.tables import leaderboard, say_conclusion, table
    from orchestrator.store.checkpoints import Checkpoint
    from orchestrator.sweeps.report.spreadsheet import to_csv

    options, store, sweep = call.options, call.location().store(), None
    if options.csv and options.json:
        raise BadInput("--csv and --json each take all of standard output. Choose one.")
    results: list[RunResult | SweepResult] = []
    if operands := call.take_operands("SWEEP", optional=True):
        found = store.find(operands[0])
        if isinstance(found, Checkpoint):
            raise BadInput(f"{operands[0]} is a checkpoint, not a sweep.")
        results = [result_of(found)]
        if isinstance(results[0], SweepResult):
            sweep = results[0]
            results = list(sweep.ranked)
    else:
        for folder in store.top_level():
            try:
                results.append(result_of(folder))
            except BadInput as error:
                call.warn(str(error))
        results.sort(key=lambda result: -result.created)

    pairs = _sorted([(_row(result), result) for result in results], options)
    rows, listed = [row for row, _ in pairs], [result.to_json() for _, result in pairs]
    if options.json:
        call.emit(sweep.to_json() | {"trials": listed} if sweep else listed)
    elif options.csv:
        call.stdout.write(to_csv(rows))
    elif not rows:
        call.say(f"No runs in {store.path}")
    elif sweep and not (options.sort or options.reverse):
        unended = "running" if sweep.status == "running" else "interrupted"
        call.console.print(leaderboard(sweep.standings, sweep.objective, unended))
        say_conclusion(call, sweep)
    else:
        metrics = {name for _, result in pairs for name in _metrics(result)}
        hidden = metrics - {*_ON_SCREEN, options.sort} | {"name" if sweep else "best_epoch"}
        call.console.print(table([{k: v for k, v in r.items() if k not in hidden} for r in rows]))
    return 0


def _metrics(result: "RunResult | SweepResult") -> Row:
    run: Any = getattr(result, "best", result)
    return dict(run.metrics) if run else {}


def _row(result: "RunResult | SweepResult") -> Row:
    from orchestrator.api.results import RunResult

    row: Row = {"run": result.dir.name, "name": result.name.removesuffix(f"-{result.dir.name}")}
    if isinstance(result, RunResult) and result.params is not None:
        row |= {**result.params, "seed": result.config["seed"]}
    else:
        row["created"] = time.strftime("%Y-%m-%d %H:%M", time.localtime(result.created))
    row["status"] = result.status
    if isinstance(result, RunResult):
        row |= {"epochs": result.epochs, "best_epoch": result.best_epoch}
    return row | {k: v for k, v in _metrics(result).items() if k not in row}


def _sorted(pairs: list[tuple[Row, Any]], options: argparse.Namespace) -> list[tuple[Row, Any]]:
    """Rows without the column come last, in either order."""
    from orchestrator.config.objective import Objective

    column = options.sort
    if column is None or not pairs:
        return pairs[::-1] if options.reverse else pairs
    if column not in (columns := {name for row, _ in pairs for name in row}):
        raise BadInput(f"--sort: there is no column '{column}'. {suggest(column, columns)}")
    present = [pair for pair in pairs if pair[0].get(column) is not None]
    numeric = all(isinstance(row[column], int | float) for row, _ in present)
    quality = column.startswith(("train_", "val_", "test_", "neg_"))
    descending = quality and Objective(metric=column).sign > 0
    present.sort(
        key=lambda pair: pair[0][column] if numeric else str(pair[0][column]),
        reverse=descending != options.reverse,
    )
    return present + [pair for pair in pairs if pair[0].get(column) is None]
