"""A sweep's report: one HTML page that needs no network, and tells a colleague all of it."""

import base64
import hashlib
import math
import time
from collections.abc import Sequence
from importlib import resources

import jinja2

from orchestrator.config.objective import Objective
from orchestrator.config.space import Dimension, label
from orchestrator.masking import masked, masked_command
from orchestrator.redact import redact_text
from orchestrator.run.output import CONTROL_CHARACTERS
from orchestrator.store.sweeps import SweepRecord
from orchestrator.sweeps.analysis.leaderboard import (
    companions,
    estimate_text,
    number_text,
    table_rows,
)
from orchestrator.sweeps.analysis.ranking import RankedConfig
from orchestrator.sweeps.analysis.report.charts import draw_charts
from orchestrator.sweeps.analysis.report.importance import (
    is_full_grid,
    parameter_importance,
    too_few_for,
)
from orchestrator.sweeps.analysis.report.reproducing import winning_command
from orchestrator.sweeps.lineage import kept_its_values
from orchestrator.sweeps.repeats import Repeat
from orchestrator.trainables import trainable_of
from orchestrator.trees import Tree, as_text

_MOST_ROWS = 1000


def report_page(
    sweep: Tree,
    record: SweepRecord,
    leaderboard: Sequence[RankedConfig],
    space: list[Dimension],
    objective: Objective,
) -> str:
    """`sweep` is its JSON."""
    # Before a label or a cell shortens one, after which it could not be recognised.
    sweep, swept = masked(sweep), {dimension.key: dimension.choices for dimension in space}
    charts = draw_charts(leaderboard, space, objective) if masked(swept) == swept else []
    library = resources.files("plotly") / "package_data" / "plotly.min.js"
    drawing = resources.files(__package__) / "draw.js"
    scripts = [file.read_text("utf-8") for file in (library, drawing)] if charts else []
    winner = next(
        (s.trials[0] for s in leaderboard if s.trials[0].folder.id == sweep["best"]), None
    )
    rows, note = table_rows(sweep["ranking"][:_MOST_ROWS], objective.metric, objective.at)
    reasons = [
        {
            masked(t.outcome.reason)
            for t in ranked.trials
            if t.broken and t.outcome and t.outcome.reason
        }
        for ranked in leaderboard[:_MOST_ROWS]
    ]
    tested = {name: value for name, value in sweep["metrics"].items() if name.startswith("test_")}
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page: jinja2.Template = jinja2.Template(template, autoescape=True, finalize=_masked)
    return page.render(
        sweep=sweep,
        record=record,
        objective=objective,
        space=masked({dimension.key: dimension.describe() for dimension in space}),
        typed=masked_command(record.provenance.command),
        subject=masked(_subject(record, leaderboard)),
        started=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(record.created)),
        counts=dict.fromkeys(("finished", "pruned", "diverged", "failed"), 0) | sweep["counts"],
        score=estimate_text(sweep["score"]),
        scores=companions(sweep["metrics"], objective.metric, test=True) | tested,
        is_tested=bool(tested),
        command=masked_command((winner and winning_command(record, space, winner)) or ""),
        rows=list(zip(rows, reasons, strict=True)),
        note=note,
        charts=charts,
        figures=masked([figure for chart in charts for figure in chart.figures]),
        scripts=scripts,
        allowed=" ".join(map(_hash_source, scripts)) or "'none'",
        **_importance(leaderboard, space, objective),
        label=label,
        show=_show,
    )


def _masked(value: object) -> object:
    """Markup is the page's own, and the library's addresses must stay as they are."""
    return CONTROL_CHARACTERS.sub(" ", redact_text(value)) if type(value) is str else value


def _show(value: object) -> str:
    return (
        number_text(value) if isinstance(value, float) else "" if value is None else as_text(value)
    )


def _hash_source(script: str) -> str:
    """The browser runs only the scripts that the page's policy names."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _subject(record: SweepRecord, leaderboard: Sequence[RankedConfig]) -> dict[str, str]:
    """What was trained, and on what."""
    config = leaderboard[0].trials[0].record.config if leaderboard else record.config
    facts = trainable_of(config).facts(config)
    prints = {trial.record.data_fingerprint for ranked in leaderboard for trial in ranked.trials}
    if (
        "Data" in facts
        and len(known := [fingerprint for fingerprint in prints if fingerprint]) == 1
    ):
        facts["Data"] += f" (fingerprint {known[0][:12]})"
    return facts


def _importance(
    leaderboard: Sequence[RankedConfig], space: list[Dimension], objective: Objective
) -> Tree:
    if not all(kept_its_values(t.record) for ranked in leaderboard for t in ranked.trials):
        return {"importance": {}, "why_none": "Their values changed while they trained."}
    # A crash says nothing about the score.
    judged = [
        ranked
        for ranked in leaderboard
        if ranked.settled
        and (
            ranked.search
            or any(t.outcome and t.outcome.status == "diverged" for t in ranked.trials)
        )
    ]
    scores = [objective.sign * s.search.mean if s.search else float("-inf") for s in judged]
    points = [ranked.trials[0].params for ranked in judged]
    keys, repeats = [dimension.key for dimension in space], []
    # Seeds that a script never reads repeat one result, and are no further evidence.
    if any(s.search and s.search.margin for s in judged) and is_full_grid(points, keys):
        trials = [
            trial
            for ranked in judged
            for trial in ranked.trials
            if trial.outcome and not trial.info.confirms
            if trial.outcome.status == "diverged" or math.isfinite(trial.score(objective))
        ]
        points, scores = [t.params for t in trials], [t.score(objective) for t in trials]
        repeats = [] if "seed" in keys else list(map(Repeat.of, trials))
    importance = parameter_importance(points, scores, keys, repeats)
    why_none = "No key explains their scores better than chance does."
    if not importance and (hopeless := too_few_for(points, keys)):
        why_none = (
            f"This sweep is too small to tell: even if {' or '.join(hopeless)} decided the scores, "
            "chance could have done the same. Try more values, or a grid with more sweep.seeds."
        )
    return {"importance": importance, "why_none": why_none}
