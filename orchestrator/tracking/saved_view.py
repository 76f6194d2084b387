"""How MLflow's UI lays out a sweep's trials: the order, the columns and the first chart."""

import json

# In pixels. The UI's own columns cannot be hidden, only narrowed.
_OWN_COLUMNS = {"attributes.`Run Name`": 160, "runDateAndNestInfo": 44}
_LETTER, _PADDING, _WIDEST = 8, 30, 220


def width_for(*texts: str) -> int:
    return min(_PADDING + _LETTER * max(map(len, texts)), _WIDEST)


def saved_view(sweep: str, name: str, created: float, columns: dict[str, int], curve: str) -> str:
    """The value of an experiment's tag. `columns` has their widths, and the first one sorts."""
    widths = _OWN_COLUMNS | columns
    section = {"uuid": "objective", "name": "Objective", "display": True, "columns": 1}
    chart = {"uuid": "curve", "type": "LINE", "metricKey": curve, "metricSectionId": "objective"}
    state = {
        "searchFilter": f"tags.`orchestrator.sweep` = '{sweep}'",
        "orderByKey": next(iter(columns)),
        "orderByAsc": True,
        "selectedColumns": list(columns),
        "columnOrder": list(widths),
        "columnWidths": widths,
        "compareRunSections": [section],
        "compareRunCharts": [chart | {"xAxisKey": "step", "lineSmoothness": 0}],
        # Or the sections would be put in alphabetical order.
        "isAccordionReordered": True,
    }
    return json.dumps({"name": name, "createdAt": int(created * 1000), "state": json.dumps(state)})
