"""A sweep's charts, as figures for Plotly's JavaScript library. Hovering names a trial."""

import html
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.config.objective import Objective
from orchestrator.config.space import Dimension, label
from orchestrator.sweeps.analysis.leaderboard import counted_trials, number_text, short_label
from orchestrator.sweeps.analysis.ranking import RankedConfig
from orchestrator.trees import Tree, as_text

# These can be told apart with any kind of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
_GREY, _RED = "rgba(120, 130, 145, 0.45)", "#b3261e"
_MOST_LINES, _MOST_POINTS, _MOST_TICKS, _MOST_KEYS = 400, 200, 12, 12
# An axis reaches this many times as far as the better half of the configurations do.
_REACH = 4


@dataclass(frozen=True)
class Chart:
    title: str
    figures: list[Tree]
    note: str = ""


@dataclass(frozen=True)
class _Line:
    """A configuration as the charts draw it."""

    rank: int
    ranked: RankedConfig
    # None if one of its trials diverged or failed.
    score: float | None
    hover: str

    @property
    def style(self) -> Tree:
        width = 1 if self.colour in (_GREY, _RED) else 2
        return {"color": self.colour, "width": width, "dash": "dot" if self.score is None else None}

    @property
    def colour(self) -> str:
        if self.score is None:
            return _RED
        return _COLOURS[self.rank - 1] if self.rank <= len(_COLOURS) else _GREY

    def value(self, key: str) -> Any:
        return self.ranked.trials[0].params.get(key)


def draw_charts(
    leaderboard: Sequence[RankedConfig], dimensions: Sequence[Dimension], objective: Objective
) -> list[Chart]:
    """A chart with nothing to show is left out."""
    lines = [
        _Line(
            rank,
            ranked,
            ranked.search.mean if ranked.search else None,
            _hover(rank, ranked, objective),
        )
        for rank, ranked in enumerate(leaderboard, 1)
        if ranked.search or _breakage(ranked)
    ]
    broken = sum(line.score is None for line in lines)
    every = len(lines) // _MOST_LINES + 1
    lines = lines[: len(_COLOURS)] + lines[len(_COLOURS) :: every]
    if all(line.score is None for line in lines):
        return []
    notes = [f"After the leaders, one configuration in {every} is drawn."] if every > 1 else []
    if broken:
        notes.append(f"{broken} configuration(s) diverged or failed, and are red.")
    if unscored := sum(not (ranked.search or _breakage(ranked)) for ranked in leaderboard):
        notes.append(f"{unscored} have no result yet, and are left out.")
    charts = [_learning_curves(lines, dimensions, objective, notes)]
    if dimensions:
        charts.append(_scores_by_key(lines, dimensions[:_MOST_KEYS], objective, notes))
    if len(dimensions) > 1:
        charts.append(_parallel_coordinates(lines, dimensions, objective, notes))
    return charts


def _text(text: str) -> str:
    """Plotly reads a part of HTML in its labels."""
    return html.escape(text, quote=False)


def _breakage(ranked: RankedConfig) -> str:
    return " and ".join(sorted({t.outcome.status for t in ranked.trials if t.outcome and t.broken}))


def _hover(rank: int, ranked: RankedConfig, objective: Objective) -> str:
    best, seeds = ranked.trials[0], len(ranked.search.values) if ranked.search else 0
    who = f"best run {best.folder.id}" if len(ranked.trials) > 1 else best.folder.id
    score = f"mean {objective.metric}" if seeds > 1 else f"best {objective.metric}"
    values = [label({key: value})[:80] for key, value in best.params.items()]
    result = f"{score} {ranked.search}" if ranked.search else _breakage(ranked)
    return "<br>".join(map(_text, [f"#{rank} {who}", *values, result]))


def _figure(data: list[Tree], height: int, x: Tree, y: Tree, **layout: Any) -> Tree:
    axis = {"gridcolor": "#eceef1", "zeroline": False, "automargin": True}
    return {
        "data": [{"type": "scatter", "hoverinfo": "text"} | trace for trace in data],
        "layout": {
            "height": height,
            "margin": {"t": 10, "r": 20, "b": 45, "l": 60},
            "font": {"family": "system-ui, sans-serif", "size": 12},
            "hovermode": "closest",
            "hoverlabel": {"bgcolor": "white", "align": "left", "font": {"color": "#1d232b"}},
            "showlegend": False,
            "xaxis": axis | x,
            "yaxis": axis | y,
            **layout,
        },
    }


def _score_axis(series: Sequence[Sequence[float]], objective: Objective) -> tuple[Tree, list[str]]:
    """`series` are best first. One that blew up must not flatten all the others."""
    axis: Tree = {"title": {"text": _text(objective.metric)}}
    signed = [objective.sign * np.array(values) for values in series if len(values)]
    if not signed:
        return axis, []
    everything = np.concatenate(signed)
    top = everything.max()
    span = top - np.quantile(np.concatenate(signed[: (len(signed) + 1) // 2]), 0.05)
    # Where the leaders tie, the next best score gives the scale.
    span = span or top - everything[everything < top].max(initial=-np.inf)
    if len(signed) <= _MOST_TICKS:  # Of so few, the better half may lie close together by chance.
        span = max(span, 10 * abs(top))
    bottom = everything[everything >= top - _REACH * span].min()
    if not (cut := sum(values.min() < bottom for values in signed)):
        return axis, []
    edge = (top - bottom) / 20 or span
    axis["range"] = sorted(float(objective.sign * end) for end in (bottom - edge, top + edge))
    return axis, [f"{cut} configuration(s) go beyond the axis. Double-click to see everything."]


def _mean_curve(ranked: RankedConfig, metric: str) -> dict[int, float]:
    """Over the epochs that all of its seeds have."""
    trials = [t for t in ranked.trials if not t.info.confirms] or counted_trials(ranked)
    curves = [{line["epoch"]: line.get(metric) for line in t.history} for t in trials if t.history]
    epochs = [e for e in (curves or [{}])[0] if all(curve.get(e) is not None for curve in curves)]
    kept = {*epochs[:: len(epochs) // _MOST_POINTS + 1], *epochs[-1:], trials[0].best_epoch}
    return {e: sum(curve[e] or 0 for curve in curves) / len(curves) for e in epochs if e in kept}


def _learning_curves(
    lines: list[_Line], dimensions: Sequence[Dimension], objective: Objective, notes: list[str]
) -> Chart:
    choices = {dimension.key: dimension.choices for dimension in dimensions}
    curves = [_mean_curve(line.ranked, objective.metric) for line in lines]
    traces = [
        {
            "x": list(curve),
            "y": list(curve.values()),
            "name": _text(
                f"#{line.rank} {short_label(line.ranked.trials[0].params, choices)[:60]}"
            ),
            "meta": [line.hover, [f"<br>epoch {x}: {y:.4g}" for x, y in curve.items()]],
            "mode": "lines+markers",
            "line": line.style,
            "marker": {"size": 3 if line.colour not in _COLOURS or len(curve) > 50 else 6},
            "showlegend": line.colour in _COLOURS,
            "legendrank": line.rank,
        }
        for line, curve in zip(lines, curves, strict=True)
    ]
    y, cut = _score_axis([list(curve.values()) for curve in curves], objective)
    x: Tree = {"title": {"text": "epoch"}}
    if max(max(curve, default=0) for curve in curves) <= _MOST_TICKS:
        x["dtick"] = 1
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom"}
    is_repeated = any(len(line.ranked.trials) > 1 for line in lines)
    means = ["Each is the mean over a configuration's seeds."] if is_repeated else []
    # What is drawn last lies on top.
    figure = _figure(traces[::-1], 440, x, y, showlegend=True, legend=legend)
    empty = sum(not curve for curve in curves)
    missing = [f"{empty} finished no epoch, and so have no curve."] if empty else []
    note = " ".join(["Point at a curve to see its values.", *means, *notes, *missing, *cut])
    return Chart("Learning curves", [figure], note)


def _scores_by_key(
    lines: list[_Line], dimensions: Sequence[Dimension], objective: Objective, notes: list[str]
) -> Chart:
    estimates = (line.ranked.search for line in lines if line.ranked.search)
    y, cut = _score_axis(
        [[e.mean - (e.margin or 0), e.mean + (e.margin or 0)] for e in estimates], objective
    )
    figures, lines, layout = [], lines[::-1], {}
    scored = [index for index, line in enumerate(lines) if line.score is not None]
    margins = [(estimate := lines[index].ranked.search) and estimate.margin for index in scored]
    # Those without a score get a strip of their own, below the axis.
    if broken := [index for index, line in enumerate(lines) if line.score is None]:
        y |= {"domain": [0.14, 1]}
        strip = {"tickvals": [0], "ticktext": ["no score"], "zeroline": False, "fixedrange": True}
        layout = {"yaxis2": {"domain": [0, 0.1], "anchor": "x", "showgrid": False} | strip}
    for dimension in dimensions:
        values = [line.value(dimension.key) for line in lines]
        x: Tree = {"title": {"text": _text(dimension.key)}}
        if dimension.choices is None:
            x["type"] = "log" if dimension.log else "linear"
        else:
            values, ticks = _positions(values, dimension.log)
            x |= {"tickvals": list(ticks), "ticktext": list(ticks.values()), "range": [-0.15, 1.15]}
            values = _side_by_side(values, len(ticks)) if any(margins) else values

        def dots(chosen: list[int], values: list[Any] = values) -> Tree:
            return {
                "x": [values[index] for index in chosen],
                "y": [lines[index].score or 0 for index in chosen],
                "hovertext": [lines[index].hover for index in chosen],
                "mode": "markers",
                "marker": {"color": [lines[index].colour for index in chosen], "size": 8},
            }

        traces = [dots(scored)]
        if any(margins):
            traces[0]["error_y"] = {
                "array": margins,
                "color": "#5c6672",
                "thickness": 1,
                "width": 3,
            }
        if broken:
            crosses = {"color": _RED, "symbol": "x", "size": 8}
            traces.append(dots(broken) | {"yaxis": "y2", "marker": crosses})
            x["anchor"] = "y2"
        figures.append(_figure(traces, 280, x, y, **layout))
    what = "A dot is a configuration" + (", with its 95% interval." if any(margins) else ".")
    return Chart("Score by value", figures, " ".join([what, *notes, *cut]))


def _side_by_side(places: list[float], levels: int) -> list[float]:
    """Dots at one value would hide each other's error bars."""
    counts, seen, spread = Counter(places), Counter[float](), []
    for place in places:
        step = min(0.03, 0.25 / levels / counts[place])
        spread.append(place + step * (seen[place] - (counts[place] - 1) / 2))
        seen[place] += 1
    return spread


def _parallel_coordinates(
    lines: list[_Line], dimensions: Sequence[Dimension], objective: Objective, notes: list[str]
) -> Chart:
    columns = [_positions([line.value(d.key) for line in lines], d.log) for d in dimensions]
    scores = ["no score" if line.score is None else line.score for line in lines]
    columns.append(_positions(scores, log=False, by_rank=True))
    traces = [
        {
            "x": list(range(len(columns))),
            "y": [heights[row] for heights, _ in columns],
            "meta": [line.hover, []],
            "mode": "lines+markers",
            "line": line.style,
            "marker": {"size": 4},
        }
        for row, line in enumerate(lines)
    ]
    labels = [
        {"x": x, "y": y, "text": text, "showarrow": False, "xanchor": "left", "bgcolor": "#fffc"}
        for x, (_, ticks) in enumerate(columns)
        for y, text in ticks.items()
    ]
    names = [*(dimension.key[-28:] for dimension in dimensions), f"{objective.metric} (by rank)"]
    x = {"tickvals": list(range(len(names))), "ticktext": list(map(_text, names))}
    figure = _figure(traces[::-1], 400, x | {"gridcolor": "#444"}, {"visible": False})
    figure["layout"]["annotations"] = labels
    return Chart("Parallel coordinates", [figure], " ".join(["A line is a configuration.", *notes]))


def _positions(
    values: list[Any], log: bool, by_rank: bool = False
) -> tuple[list[float], dict[float, str]]:
    """Each value's place on its axis, from 0 to 1, and the axis's ticks."""
    numbers = sorted({value for value in values if type(value) in (int, float)})
    if len(numbers) > _MOST_TICKS and not by_rank:
        scale, unscale = (math.log, math.exp) if log else (float, float)
        low, span = scale(numbers[0]), scale(numbers[-1]) - scale(numbers[0])
        places = [(scale(v) - low) / span if type(v) in (int, float) else -0.04 for v in values]
        return places, {h: f"{unscale(low + h * span):.3g}" for h in (0, 0.25, 0.5, 0.75, 1)}
    keys = [v if type(v) in (int, float) else "unset" if v is None else as_text(v) for v in values]
    levels = [*sorted({key for key in keys if isinstance(key, str)}), *numbers]
    place = {level: index / max(len(levels) - 1, 1) for index, level in enumerate(levels)}
    indices = np.linspace(0, len(levels) - 1, 5 if by_rank else _MOST_TICKS)
    shown = {levels[round(index)] for index in indices}
    ticks = {place[k]: _text(k[-22:]) if isinstance(k, str) else number_text(k) for k in shown}
    return [place[key] for key in keys], dict(sorted(ticks.items()))
