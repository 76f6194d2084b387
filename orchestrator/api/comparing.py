"""`compare`: runs and sweeps side by side."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.api.destinations import free_destination, write_output
from orchestrator.api.finding import store_for
from orchestrator.api.results import RunResult, SweepResult
from orchestrator.errors import BadInput, suggest
from orchestrator.run.stored import StoredRun
from orchestrator.store.folders import Tuning
from orchestrator.store.lookup import Stored
from orchestrator.store.sweeps import SweepFolder
from orchestrator.sweeps.analysis.comparison import Comparison
from orchestrator.sweeps.analysis.report.comparison_formats import FORMATS, flat_rows
from orchestrator.sweeps.analysis.rows import Row, best_of, rows_by

if TYPE_CHECKING:
    from pandas import DataFrame

_SUFFIXES = {".csv": "csv", ".tex": "latex", ".html": "html", ".htm": "html"}
_PICTURES = (".png", ".pdf", ".svg")


def compare(
    *runs: Any,
    by: str | None = None,
    metrics: str | Sequence[str] = (),
    format: str | None = None,
    output: str | os.PathLike[str] | None = None,
    plot: str | os.PathLike[str] | None = None,
) -> "DataFrame":
    """A row for each run or sweep, or for each value of the key `by`, indexed by its name.

    Overrides such as `output_dir=DIR` go among the runs. `attrs["notes"]` has the caveats.
    """
    from pandas import DataFrame

    given = [one for item in runs for one in (item if isinstance(item, list | tuple) else [item])]
    store = store_for("compare", list(filter(_is_override, given)))
    places = (r.dir if isinstance(r, RunResult | SweepResult) else r for r in given)
    folders = [store.find_stored(str(place)) for place in places if not _is_override(place)]
    comparison = comparison_of(folders, by, metrics)
    if format and output is None:
        raise BadInput("format: it is that of the file, so give output=FILE too.")
    write_files(comparison, format, output, plot)
    frame = DataFrame(flat_rows(comparison)).set_index("name")
    frame.attrs["notes"] = comparison.notes
    return frame


def _is_override(given: object) -> bool:
    is_pair = isinstance(given, str) and re.match(r"[+\w.]+=", given) and not os.path.isdir(given)
    return bool(is_pair) or isinstance(given, Mapping)


def comparison_of(
    folders: Sequence[Stored], by: str | None, metrics: str | Sequence[str]
) -> Comparison:
    if isinstance(metrics, str):
        metrics = [name for part in metrics.split(",") if (name := part.strip())]
    if not folders:
        raise BadInput("compare needs at least one run or sweep. `orchestrator runs` lists them.")
    if by is None:
        return Comparison(list(map(_row, folders)), metrics)
    if len(folders) > 1 or not isinstance(folders[0], SweepFolder):
        raise BadInput(f"--by {by}: it takes one sweep, and compares the values of a swept key.")
    sweep = SweepResult.read(folders[0])
    rows = rows_by(by, sweep.sweep, sweep.standings, sweep.space, sweep.objective)
    return Comparison(rows, metrics, by)


def _row(folder: Stored) -> Row:
    record = folder.record()
    chosen = record.tuning.params if record.tuning else {}
    if isinstance(folder, SweepFolder):
        sweep = SweepResult.read(folder)
        if not sweep.standings:
            raise BadInput(f"Sweep {folder.id} has no trial yet.")
        params, runs, rivals = best_of(sweep.standings, sweep.objective)
        params = params or chosen
        return Row(
            record.name, record.config["name"], folder.id, params, runs, sweep.tuning, rivals
        )
    run = StoredRun.read(folder)
    tuning = RunResult.of(run).tuning or Tuning(epochs=len(run.history))
    row = Row(record.name, record.config["name"], folder.id, chosen, [run], tuning)
    if run.record.trial is None:
        return row
    return replace(row, name=f"{record.config['name']}-{folder.id}", params=run.params)


def write_files(
    comparison: Comparison,
    format: str | None,
    output: str | os.PathLike[str] | None,
    plot: str | os.PathLike[str] | None,
) -> list[Path]:
    """Without a `format`, the file's suffix says which, and any other gets Markdown."""
    if format and format not in FORMATS:
        raise BadInput(f"--format: there is no '{format}'. {suggest(format, FORMATS)}")
    files = {}
    if output is not None:
        chosen = format or _SUFFIXES.get(Path(output).suffix.lower(), "markdown")
        text = FORMATS[chosen](comparison)
        files[free_destination(Path(output), folder=False)] = text.encode(errors="replace")
    if plot is not None:
        from orchestrator.sweeps.analysis.report import comparison_plot

        if (suffix := Path(plot).suffix.lower()) not in _PICTURES:
            raise BadInput(f"--plot: the file's name should end in {', '.join(_PICTURES)}.")
        picture = comparison_plot.plot(comparison, suffix[1:])
        files[free_destination(Path(plot), folder=False)] = picture
    for path, content in files.items():
        write_output(path, content)
    return list(files)
