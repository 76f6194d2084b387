"""A sweep's report: one HTML page that needs no network and runs no script."""

from collections.abc import Sequence
from importlib import resources

import jinja2

from orchestrator.config.objective import Objective
from orchestrator.config.space import Dimension, label
from orchestrator.sweeps.ranking import Stage, Standing
from orchestrator.sweeps.report.charts import draw_charts
from orchestrator.sweeps.report.importance import FEWEST_CONFIGURATIONS, parameter_importance
from orchestrator.trees import as_text


def report_page(
    title: str,
    standings: Sequence[Standing],
    dimensions: Sequence[Dimension],
    objective: Objective,
    verdict: str,
    lineage: Sequence[Stage],
) -> str:
    importance = parameter_importance(standings, dimensions)
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page: jinja2.Template = jinja2.Template(template, autoescape=True)
    return page.render(
        title=title,
        standings=standings,
        dimensions=dimensions,
        objective=objective,
        verdict=verdict,
        lineage=lineage,
        charts=draw_charts(standings, dimensions, objective, importance),
        has_importance=bool(importance),
        fewest=FEWEST_CONFIGURATIONS,
        label=label,
        show=lambda value: f"{value:.4g}" if isinstance(value, float) else as_text(value),
    )
