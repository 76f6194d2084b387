"""What every view shows of a sweep: the terminal, JSON, CSV, the report and MLflow.

A configuration's numbers are means over its seeds. Only a trial's own row has that trial's.
"""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from orchestrator.config.space import Point, label
from orchestrator.run.stored import StoredRun
from orchestrator.store.runs import Cause
from orchestrator.sweeps.analysis.ranking import Estimate, RankedConfig
from orchestrator.trees import Tree, as_text

_ACCURACY = re.compile(r"(?!train)(.*[\W_])?acc(uracy)?([\W_\d].*)?", re.IGNORECASE)
_HEADLINE_METRICS = ("val_auc", "val_perplexity", "val_macro_f1")
_SHORT_LABEL, _SHORT_VALUE = 24, 16


def was_pruned(trial: StoredRun) -> bool:
    """Its scheduler stopped it, and neither the user nor a limit of the whole sweep."""
    return trial.cause in (Cause.PRUNED, Cause.NOT_PROMOTED)


def fate(trial: StoredRun, unended: str) -> str:
    return "pruned" if was_pruned(trial) else trial.outcome.status if trial.outcome else unended


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(counts).most_common())


def counted_trials(ranked: RankedConfig) -> list[StoredRun]:
    """Those whose mean is the configuration's score: the fresh seeds, once there are any."""
    if ranked.estimate is None:
        return []
    fresh = ranked.confirmed is not None
    return [trial for trial in ranked.trials if trial.info.confirms == fresh and trial.history]


def trials_behind(best: StoredRun | None, leaderboard: Sequence[RankedConfig]) -> list[StoredRun]:
    """Those whose mean is the whole sweep's score. A swept `seed` makes no new configuration."""
    if best is None:
        return []
    setting = best.info.params | {"seed": None}
    return [
        trial
        for ranked in leaderboard
        if ranked.trials[0].info.point == best.info.point
        or ("seed" in best.info.params and ranked.trials[0].info.params | {"seed": None} == setting)
        for trial in counted_trials(ranked)
    ]


def mean_metrics(trials: Sequence[StoredRun]) -> dict[str, float | None]:
    """A metric that one of them lacks has no mean."""
    each = [trial.metrics for trial in trials]
    if len(each) < 2:
        return each[0] if each else {}
    means: dict[str, float | None] = {}
    for name in each[0]:
        values = [value for metrics in each if (value := metrics.get(name)) is not None]
        means[name] = statistics.fmean(values) if len(values) == len(each) else None
    return means


def entries(leaderboard: Iterable[RankedConfig], unended: str) -> list[Tree]:
    """A configuration each, best first. This is `ranking` in a sweep's JSON."""
    return [
        {
            "rank": rank,
            "params": ranked.trials[0].params,
            "runs": [trial.folder.id for trial in ranked.trials],
            "search": estimate_json(ranked.search),
            "confirmed": estimate_json(ranked.confirmed),
            "metrics": mean_metrics(counted_trials(ranked)),
            "epochs": max(len(trial.history) for trial in ranked.trials),
            "counts": dict(Counter(fate(trial, unended) for trial in ranked.trials)),
            **({"unmet": ranked.unmet} if ranked.unmet else {}),
            **({"pareto": ranked.on_front} if ranked.others else {}),
            **({"others": _estimates_json(ranked.others)} if ranked.others else {}),
        }
        for rank, ranked in enumerate(leaderboard, 1)
    ]


def _estimates_json(estimates: Mapping[str, Estimate | None]) -> Tree:
    return {name: estimate_json(estimate) for name, estimate in estimates.items()}


def estimate_json(estimate: Estimate | None) -> Tree | None:
    if estimate is None:
        return None
    mean, margin = estimate.mean, estimate.margin
    interval = None if margin is None else [mean - margin, mean + margin]
    return {"mean": mean, "interval": interval, "seeds": len(estimate.values)}


def estimate_text(estimate: Tree | None) -> str:
    if estimate is None:
        return ""
    mean, interval = estimate["mean"], estimate["interval"]
    return number_text(mean) + (f" ± {interval[1] - mean:.2g}" if interval else "")


def number_text(value: float) -> str:
    return format(value, ".4g" if abs(value) < 1e4 else ",.0f" if abs(value) < 1e9 else ".3g")


def has_seeds(ranking: Iterable[Tree]) -> bool:
    return any(len(entry["runs"]) > 1 for entry in ranking)


def mean_columns(entry: Tree, metric: str) -> Tree:
    """What a trial's row says of its configuration, in CSV, data frames and MLflow."""
    search, fresh = entry["search"], entry["confirmed"]
    columns = {"rank": entry["rank"], f"mean_{metric}": search and search["mean"]}
    return columns | ({f"fresh_{metric}": fresh["mean"]} if fresh else {})


def table_rows(ranking: Sequence[Tree], metric: str, at: str) -> tuple[list[Tree], str]:
    """The leaderboard as people read it, and a note on how to read it."""
    repeated = has_seeds(ranking)
    confirmed = any(entry["confirmed"] for entry in ranking)
    swept = dict.fromkeys(key for entry in ranking for key in entry["params"])
    rows = []
    for entry in ranking:
        row = {"#": entry["rank"], "best run" if repeated else "run": entry["runs"][0]}
        # A parameter of a script may have any name, also that of another column.
        taken = (*row, "epochs", "status")
        row |= {f"{key} " if key in taken else key: entry["params"].get(key) for key in swept}
        row[f"{'mean' if repeated else at} {metric}"] = estimate_text(entry["search"])
        if confirmed:
            row[f"fresh {metric}"] = estimate_text(entry["confirmed"])
        row |= {name: estimate_text(other) for name, other in entry.get("others", {}).items()}
        if "pareto" in entry:
            row["Pareto front"] = "yes" * entry["pareto"]
        if "unmet" in entry:
            row["breaks"] = ", ".join(entry["unmet"])
        rows.append(row | companions(entry["metrics"], metric) | row)
    columns = dict.fromkeys(column for row in rows for column in row)
    rows = [
        columns | row | {"epochs": entry["epochs"], "status": _status_text(entry["counts"])}
        for row, entry in zip(rows, ranking, strict=True)
    ]
    note = (
        "A row's numbers are means over its seeds or folds (± 95%), and not those of its best run."
    )
    fresh = " Fresh seeds decide among the leaders, and give the other metrics." * confirmed
    return rows, (note + fresh) * repeated


def _status_text(counts: dict[str, int]) -> str:
    return counts_text(counts) if len(counts) > 1 else next(iter(counts))


def companions(metrics: Mapping[str, Any], objective: str, test: bool = False) -> Tree:
    """What a table shows beside the objective: an accuracy, or else the loss as it was named."""
    shown = {
        name: value
        for name, value in metrics.items()
        if (name in _HEADLINE_METRICS or ("acc" in name.lower() and _ACCURACY.fullmatch(name)))
        and name != objective
        and (test or not name.startswith("test"))
    }
    for split in ("val", "test") if test else ("val",):
        if (error := metrics.get(f"{split}_err1")) is not None:
            shown[f"{split} accuracy"] = f"{100 - error:.2f}%"
    if not shown and objective == "neg_loss" and "val_loss" in metrics:
        shown["val_loss"] = metrics["val_loss"]
    return shown


def short_label(params: Point, choices: Mapping[str, Sequence[Any] | None]) -> str:
    """For a narrow column, which cuts off the end: what all trials share is left out."""
    if len(full := label(params)) <= _SHORT_LABEL:
        return full
    keys = list(dict.fromkeys([*choices, *params]))
    return label(
        {
            _distinct_end(key, keys): _distinct_part(value, choices.get(key))
            for key, value in params.items()
        }
    )


def _distinct_end(key: str, keys: list[str]) -> str:
    parts = key.split(".")
    for start in range(len(parts) - 1, 0, -1):
        end = ".".join(parts[start:])
        if not end.isdecimal() and sum(f".{k}".endswith(f".{end}") for k in keys) == 1:
            return end
    return key


def _distinct_part(value: Any, choices: Sequence[Any] | None) -> Any:
    text = as_text(value)
    if isinstance(value, float) or len(text) <= _SHORT_VALUE or not choices or len(choices) < 2:
        return value
    shared = len(commonprefix([text, *map(as_text, choices)]))  # noqa: RUF071
    # It is cut between words, where there are any.
    start = max((m.end() for m in re.finditer(r"[\W_]", text[:shared])), default=shared)
    return f"…{text[start:]}" if start > 1 else value
