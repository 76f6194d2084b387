"""What `show` prints."""

import re
import time
from collections.abc import Iterable

from orchestrator.cli.call import Call
from orchestrator.cli.tables import cell, print_table, say_conclusion, say_leaderboard
from orchestrator.config.composer import OPERATIONAL_KEYS
from orchestrator.config.objective import Objective
from orchestrator.config.space import label
from orchestrator.redact import printable
from orchestrator.store.runs import metrics_of
from orchestrator.sweeps.analysis.leaderboard import companions, counts_text
from orchestrator.trees import Tree, flatten, typed

_LEADERS, _LAST_EPOCHS, _CURVE_WIDTH, _TEXT_WIDTH = 10, 5, 60, 100
_BARS = "▁▂▃▄▅▆▇█"
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def print_details(call: Call, found: Tree) -> None:
    config, is_sweep = found["config"], "sweep" in found
    objective = Objective.parse(config["objective"])
    own_id = found["sweep" if is_sweep else "run"]
    title = f"{'Sweep' if is_sweep else 'Run'} {own_id}: {found['name'].removesuffix(f'-{own_id}')}"
    call.say(printable(title), "bold")
    reason = counts_text(found["counts"]) if is_sweep else found["reason"]
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(found["created"]))
    _say_facts(
        call,
        {
            "status": found["status"] + f": {reason}" * bool(reason),
            "started": started + f" by {found['user']}" * bool(found["user"]),
            "objective": objective.describe(),
            "tags": " ".join(found["tags"]),
            "values": label(found.get("params", {})),
            "folder": found["dir"],
            "MLflow run": found["mlflow_run"],
            "command": found["command"],
        },
    )
    if is_sweep:
        if found["space"]:
            _heading(call, "Space")
            _say_facts(call, found["space"])
        _heading(call, "Scores")
        say_leaderboard(call, found, _LEADERS, f"`runs {own_id}` shows them.")
        say_conclusion(call, found)
    elif metrics := found["metrics"]:
        _heading(call, f"Scores of the best epoch, {found['best_epoch']}")
        shown = metrics | companions(metrics, objective.metric, test=True)
        _say_wrapped(call, (f"{name} {cell(value)}" for name, value in shown.items()))
    whose = f" of {found['best'] or 'the first trial'}" if is_sweep else ""
    if found["history"]:
        _heading(call, f"Curve{whose}")
        _say_curve(call, found["history"], objective.metric)
    if checkpoints := {kind: path for kind, path in found.get("checkpoints", {}).items() if path}:
        _heading(call, f"Checkpoints{whose}")
        _say_facts(call, checkpoints)
    _heading(call, "Config")
    _say_config(call, config, is_sweep)
    code = found["code"]
    _heading(call, "Code")
    facts = {"git commit": code["git_commit"] or "none", "changes": code["git_diff"]}
    _say_facts(call, facts | {"own modules": ", ".join(code["modules"])})
    _heading(call, "Packages")
    _say_wrapped(call, (f"{name}=={version}" for name, version in found["packages"].items()))
    if log := [*found["log"], *(found["traceback"] or "").splitlines()]:
        _heading(call, f"End of the log{whose}")
        for line in log:
            call.say(f"  {printable(_ESCAPES.sub('', line))}")


def _heading(call: Call, text: str) -> None:
    call.say(f"\n{text}", "bold")


def _say_facts(call: Call, facts: Tree) -> None:
    width = max(map(len, facts), default=0)
    for name, text in facts.items():
        if text:
            call.say(printable(f"  {name:<{width}}  {text}"))


def _say_wrapped(call: Call, items: Iterable[str], indent: str = "  ") -> None:
    """Lines break only between items."""
    line, width = indent, min(call.console.width, _TEXT_WIDTH)
    for place, item in enumerate(map(printable, items)):
        if place and len(line) + len(item) > width:
            call.say(line.rstrip())
            line = " " * len(indent)
        line += f"{item}  "
    call.say(line.rstrip())


def _say_curve(call: Call, history: list[Tree], metric: str) -> None:
    values = [line[metric] for line in history if line.get(metric) is not None]
    if len(values) > 1:
        low, span = min(values), max(values) - min(values) or 1
        drawn = values[::-1][:: (len(values) - 1) // _CURVE_WIDTH + 1][::-1]
        bars = "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in drawn)
        call.say(printable(f"  {metric}  {cell(values[0])} {bars} {cell(values[-1])}"))
    best, rows = history[-1]["best_epoch"], []
    for line in (line for line in history if line["epoch"] in (best, *_last(history))):
        metrics = metrics_of(line)
        names = dict.fromkeys(
            name for name in ("train_loss", "val_loss", metric) if name in metrics
        )
        row: Tree = {"epoch": line["epoch"], **{name: metrics[name] for name in names}}
        rows.append(row | companions(metrics, metric) | {"": "best" * (line["epoch"] == best)})
    print_table(call, rows)
    if len(rows) < len(history):
        call.say(f"{len(history) - len(rows):,} epoch(s) are left out. --json has them.", "dim")


def _last(history: list[Tree]) -> list[int]:
    return [line["epoch"] for line in history[-_LAST_EPOCHS:]]


def _say_config(call: Call, config: Tree, is_sweep: bool) -> None:
    """As overrides, a section a line, without what is unset or only says where it ran."""
    hidden = {*OPERATIONAL_KEYS, "name", "objective"} - {"resources", "sweep" * is_sweep}
    single: list[str] = []
    for section, content in config.items():
        values = flatten({section: content}, lists=False)
        words = [
            f"{key}={typed(value)}"
            for key, value in values.items()
            if value not in (None, [], {})
            and not key.startswith(("sweep.space", "sweep.suggested"))
        ]
        if section in hidden or not words:
            continue
        if isinstance(content, dict):
            _say_wrapped(call, words)
        else:
            single += words
    _say_wrapped(call, single)
