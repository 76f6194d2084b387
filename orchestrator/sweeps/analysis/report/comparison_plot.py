"""A comparison's means and intervals as a picture."""

import io
import warnings
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orchestrator.redact import printable, redact_text
from orchestrator.sweeps.analysis.comparison import Comparison

_BLUE, _GREY = "#0072b2", "#a3abb6"
_MOST_PANELS = 4
# Users' text is never read as mathematics, and an SVG leaves its letters to the viewer's fonts.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
}


def plot(comparison: Comparison, file_format: str) -> bytes:
    metrics, rows = comparison.shown[:_MOST_PANELS], comparison.rows
    with rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # Of letters a font lacks.
        size = (1.6 + 2.4 * len(metrics), 1.3 + min(0.32 * len(rows), 30))
        figure = Figure(size, layout="constrained")
        panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
        for axes, metric in zip(panels, metrics, strict=True):
            _draw(axes, comparison, metric)
        panels[0].set_yticks(range(len(rows)), map(_short, comparison.titles))
        panels[0].set_ylim(len(rows) - 0.5, -0.5)
        panels[0].set_ylabel(_short(comparison.by or ""))
        parts = ["Mean and 95% interval." if any(row.varies for row in rows) else "Single runs."]
        if comparison.by:
            parts.append("Each value is at the best settings that were found for it.")
        if comparison.objective.metric in metrics and any(row.rivals for row in rows):
            parts.append("Grey: its other settings.")
        figure.suptitle(" ".join(parts), fontsize=9, wrap=True)
        content = io.BytesIO()
        figure.savefig(content, format=file_format, dpi=150)
    return content.getvalue()


def _draw(axes: Axes, comparison: Comparison, metric: str) -> None:
    for place, row in enumerate(comparison.rows):
        if (found := row.interval(metric)).mean is None:
            axes.text(
                0.5,
                place,
                "no score",
                color=_GREY,
                ha="center",
                va="center",
                transform=axes.get_yaxis_transform(),
            )
        else:
            axes.errorbar(found.mean, place, xerr=found.margin, fmt="o", color=_BLUE, capsize=3)
    if metric == comparison.objective.metric:
        # A setting that blew up must not squeeze the rows together.
        low, high = axes.get_xlim()
        for place, row in enumerate(comparison.rows):
            near = [score for score in row.rivals if 2 * low - high <= score <= 2 * high - low]
            axes.plot(near, [place] * len(near), ".", color=_GREY, zorder=1)
    is_objective = metric == comparison.objective.metric
    direction = (
        comparison.objective.direction
        if is_objective
        else comparison.objective.known_direction(metric)
    )
    better = {"max": " (higher is better)", "min": " (lower is better)", None: ""}[direction]
    axes.set_xlabel(_short(metric) + better)
    axes.locator_params("x", nbins=4)
    axes.grid(axis="x", color="#eceef1")
    axes.spines[["top", "right"]].set_visible(False)


def _short(text: str) -> str:
    text = printable(redact_text(text))
    return text if len(text) <= 30 else f"{text[:12]}…{text[-17:]}"
