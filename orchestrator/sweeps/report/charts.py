"""A sweep's charts, as SVG."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orchestrator.config.objective import Objective
from orchestrator.config.space import Dimension
from orchestrator.sweeps.ranking import Standing
from orchestrator.trees import as_text

# Labels are users' text, so '$' must not start a formula.
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_NAMED_CURVES = 5
_MOST_LINES = 300
_MOST_TICKS = 12


def draw_charts(
    standings: Sequence[Standing],
    dimensions: Sequence[Dimension],
    objective: Objective,
    importance: dict[str, float],
) -> dict[str, str]:
    """SVG in base 64, by title. A chart with nothing to show is left out."""
    scored = [standing for standing in standings if standing.search]
    scored = scored[:_NAMED_CURVES] + scored[_NAMED_CURVES :: len(scored) // _MOST_LINES + 1]
    charts = {}
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        if any(standing.trials[0].history for standing in scored):
            charts["Learning curves"] = _learning_curves(scored, objective)
        if scored and dimensions:
            charts["Parallel coordinates"] = _parallel_coordinates(scored, dimensions, objective)
        if importance:
            charts["Parameter importance"] = _importance(importance)
    return charts


def _axes(height: float, width: float = 9.5) -> tuple[Figure, Axes]:
    figure = Figure((width, height))
    figure.subplots_adjust(left=0.7 / width, right=1 - 0.8 / width, bottom=0.55 / height, top=0.96)
    return figure, figure.subplots()


def _svg(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(buffer.getvalue()).decode()


def _learning_curves(standings: Sequence[Standing], objective: Objective) -> str:
    figure, axes = _axes(3.8)
    curves = [
        np.array(
            [(line["epoch"], line.get(objective.metric)) for line in s.trials[0].history], float
        )
        for s in standings
    ]
    others = [curve for curve in curves[_NAMED_CURVES:] if len(curve)]
    axes.add_collection(LineCollection(others, colors="#c3c8cf", linewidths=0.7))
    if others:  # A dot shows where each ended, also after a single epoch.
        axes.plot(*np.array([curve[-1] for curve in others]).T, ".", color="#9aa1ab", markersize=4)
    for place, (standing, curve) in enumerate(zip(standings[:_NAMED_CURVES], curves, strict=False)):
        label = f"#{place + 1} {standing.trials[0].folder.id}"
        axes.plot(*curve.reshape(-1, 2).T, ".-", label=label, zorder=9 - place)
    # A trial that blew up must not flatten all the others.
    scores = objective.sign * np.concatenate([curve[:, 1] for curve in curves if len(curve)])
    low, middle, high = np.nanquantile(scores, [0, 0.35, 1])
    if high - low > 20 * (high - middle) > 0:
        span = 20 * (high - middle)
        axes.set_ylim(*sorted(objective.sign * np.array([high - span, high + span / 20])))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epoch", ylabel=objective.metric)
    axes.legend(frameon=False)
    return _svg(figure)


def _parallel_coordinates(
    standings: Sequence[Standing], dimensions: Sequence[Dimension], objective: Objective
) -> str:
    figure, axes = _axes(4.2, max(9.5, 1.5 * len(dimensions)))
    columns = [
        _positions([standing.trials[0].params.get(d.key) for standing in standings], d.log)
        for d in dimensions
    ]
    means = [standing.search.mean for standing in standings if standing.search]
    columns.append(_positions(means, log=False, by_rank=True))
    heights = np.array([positions for positions, _ in columns]).T
    lines = [np.column_stack([np.arange(len(columns)), row]) for row in heights]
    colours = colormaps["viridis"](np.linspace(0, 0.95, len(lines)))
    widths = [2.5] + [1.0] * (len(lines) - 1)
    axes.add_collection(
        LineCollection(lines[::-1], colors=colours[::-1], linewidths=widths[::-1], alpha=0.8)
    )
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for x, (_, ticks) in enumerate(columns):
        axes.axvline(x, color="#444", linewidth=0.8)
        for height, text in ticks:
            axes.text(x, height, f" {text[:22]}", va="center", fontsize=8, bbox=backing)
    names = [dimension.key[-28:] for dimension in dimensions] + [f"{objective.metric} (by rank)"]
    axes.set_xticks(range(len(columns)), names)
    axes.set(xlim=(-0.02, len(columns) - 0.98), ylim=(-0.05, 1.05), yticks=[])
    axes.spines[:].set_visible(False)
    return _svg(figure)


def _positions(
    values: list[Any], log: bool, by_rank: bool = False
) -> tuple[list[float], list[tuple[float, str]]]:
    """Each value's height on its axis, from 0 to 1, and the axis's ticks."""
    numbers = sorted({value for value in values if type(value) in (int, float)})
    if len(numbers) > _MOST_TICKS and not by_rank:
        scale, unscale = (math.log, math.exp) if log else (float, float)
        low, span = scale(numbers[0]), scale(numbers[-1]) - scale(numbers[0])
        heights = [-0.04 if value is None else (scale(value) - low) / span for value in values]
        return heights, [(h, f"{unscale(low + h * span):.3g}") for h in (0, 0.25, 0.5, 0.75, 1)]
    keys = [v if type(v) in (int, float) else "unset" if v is None else as_text(v) for v in values]
    levels = [*dict.fromkeys(key for key in keys if isinstance(key, str)), *numbers]
    height = {level: place / max(len(levels) - 1, 1) for place, level in enumerate(levels)}
    places = np.linspace(0, len(levels) - 1, 5 if by_rank else _MOST_TICKS)
    shown = {levels[round(place)] for place in places}
    ticks = [(height[key], key if isinstance(key, str) else f"{key:.4g}") for key in shown]
    return [height[key] for key in keys], ticks


def _importance(importance: dict[str, float]) -> str:
    figure, axes = _axes(0.9 + 0.32 * len(importance))
    figure.subplots_adjust(left=0.27)
    bars = axes.barh(range(len(importance)), list(importance.values()), color="#3b6fb6")
    axes.set_yticks(range(len(importance)), [key[-36:] for key in importance])
    axes.bar_label(bars, fmt="{:.0%}", padding=3)
    axes.set(
        xlim=(0, 1), xlabel="share of the variation in rank that a random forest explains by it"
    )
    axes.invert_yaxis()
    return _svg(figure)
