"""Reads a W&B sweep file as overrides. What cannot be honoured is refused by name."""

import math
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.config.parameters import parameter_key
from orchestrator.config.space import MAX_GRID_POINTS
from orchestrator.config.yaml_files import read_plain_yaml
from orchestrator.errors import BadInput
from orchestrator.trainables.script.placeholders import WANDB, WANDB_WORDS
from orchestrator.trees import Tree, escaped

# In an entry of `sweep.space`: its values are drawn from this interval, and rounded to the list.
LOG_BETWEEN = "log_between"
_SEARCHES = {"grid": "grid", "random": "random", "bayes": "tpe"}
# These only say where W&B would show the sweep.
_LABELS = ("name", "description", "project", "entity")
_KEYS = ("program", "command", "method", "metric", "parameters", "early_terminate", "run_cap")
_DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
_MACRO = re.compile(r"\$\{([^}]*)\}")
# For each: whether it is logarithmic, whether its bounds are exponents, and whether it takes `q`.
_INTERVALS = {
    "uniform": (False, False, False),
    "q_uniform": (False, False, True),
    "log_uniform": (True, True, False),
    "q_log_uniform": (True, True, True),
    "log_uniform_values": (True, False, False),
    "inv_log_uniform_values": (True, False, False),
    "q_log_uniform_values": (True, False, True),
}


def read_sweep_file(path: Path) -> Tree:
    if not path.is_file():
        raise BadInput(f"--wandb {path}: there is no such file.")
    sweep = read_plain_yaml(path)
    try:
        return dict(escaped(_overrides(_section(sweep, "", (*_KEYS, *_LABELS)))))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _overrides(sweep: Tree) -> Tree:
    if str(sweep.get("method")) not in _SEARCHES:
        raise BadInput(f"method: give {', '.join(_SEARCHES)}, found {sweep.get('method')}.")
    found: Tree = {"command": _command(sweep), "sweep.search": _SEARCHES[sweep["method"]]}
    if sweep.get("name"):
        found["name"] = str(sweep["name"])
    if "run_cap" in sweep:
        found["sweep.trials"] = sweep["run_cap"]
    # W&B ranks a run by its summary, which holds the last value that was logged.
    found |= {"objective.at": "last", "trial.repeated_steps": "last"}
    if "metric" in sweep:
        found |= _objective(_section(sweep["metric"], "metric.", ("name", "goal", "target")))
    if "early_terminate" in sweep:
        found |= _pruning(sweep["early_terminate"])
    space, nested = {}, list[str]()
    for names, spec in _parameters(sweep.get("parameters"), ()):
        name = ".".join(names)
        nested += names[:1] if names[1:] else ()
        if spec.keys() - {"distribution"} == {"value"}:
            found[f"params.{name}"] = spec["value"]
        else:
            space[parameter_key(name)] = _values(f"parameters.{name}.", spec)
    return found | {"sweep.space": space, "trial.wandb": {"nested": sorted(set(nested))}}


def _section(given: Any, where: str, keys: tuple[str, ...]) -> Tree:
    if not isinstance(given, dict):
        raise BadInput(f"{where.rstrip('.') or 'the file'} should be a mapping of keys.")
    for key in given.keys() - {*keys}:
        raise BadInput(f"{where}{key} cannot be honoured. Only these can: {', '.join(keys)}.")
    return given


def _command(sweep: Tree) -> list[str]:
    def expand(macro: re.Match[str]) -> str:
        if (name := macro[1]) == "interpreter":
            return "python" if shutil.which("python") else sys.executable
        if name == "program":
            if not sweep.get("program"):
                raise BadInput("program: the file names none.")
            return str(sweep["program"]).strip()
        if name in (*WANDB_WORDS, "args_json", "args_json_file"):
            return f"{{{WANDB}{name}}}"
        if name.startswith("envvar:") and (value := os.environ.get(name[7:])) is not None:
            return value
        fault = "is not set" if name.startswith("envvar:") else "cannot be honoured"
        raise BadInput(f"command: {macro[0]} {fault}.")

    if not isinstance(words := sweep.get("command") or [*_DEFAULT_COMMAND], list):
        raise BadInput("command should be a list of words.")
    if words[0] == "${env}":
        words = ["env", *words[1:]] if "=" in str(words[1:2]) else words[1:]
    return [_MACRO.sub(expand, word if isinstance(word, str) else str(word)) for word in words]


def _objective(metric: Tree) -> Tree:
    goal = str(metric.get("goal", "minimize"))
    if goal not in ("minimize", "maximize") or not metric.get("name"):
        raise BadInput("metric: give a name, and the goal minimize or maximize.")
    found = {"objective.metric": str(metric["name"]), "objective.mode": goal[:3]}
    return found | ({"sweep.target": metric["target"]} if "target" in metric else {})


def _pruning(given: Any) -> Tree:
    keys = ("type", "min_iter", "max_iter", "s", "eta")
    rule = {"eta": 3} | _section(given, "early_terminate.", keys)
    if rule.pop("type", None) != "hyperband":
        raise BadInput("early_terminate.type: only hyperband can be honoured.")
    for key, value in rule.items():
        if type(value) not in (int, float) or not 1 <= value < 1e9 or value != int(value):
            raise BadInput(f"early_terminate.{key}: give a whole number above 0, found {value}.")
    if "min_iter" in rule:
        first = rule["min_iter"]
    elif {"max_iter", "s"} <= rule.keys():
        first = max(rule["max_iter"] // rule["eta"] ** min(int(rule["s"]), 30), 1)
    else:
        raise BadInput("early_terminate: give min_iter, or max_iter and s.")
    asha = {"sweep.asha.grace_epochs": int(first), "sweep.asha.reduction": int(rule["eta"])}
    return {"sweep.scheduler": "asha", **asha}


def _parameters(given: Any, above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Tree]]:
    where = ".".join(("parameters", *above))
    if not isinstance(given, dict) or not given:
        raise BadInput(f"{where} should be a mapping of parameters.")
    for name, spec in given.items():
        keys = ("value", "values", "distribution", "min", "max", "q")
        if isinstance(spec, dict) and "parameters" in spec:
            inner = _section(spec, f"{where}.{name}.", ("parameters",))["parameters"]
            yield from _parameters(inner, (*above, str(name)))
        else:
            if isinstance(spec, dict) and (kind := spec.get("distribution")):
                known = ("constant", "categorical", "int_uniform", *_INTERVALS)
                if kind not in known:
                    raise BadInput(
                        f"{where}.{name}: the distribution {kind} cannot be honoured. Only these "
                        f"can: {', '.join(known)}."
                    )
            yield (*above, str(name)), _section(spec, f"{where}.{name}.", keys)


def _values(where: str, spec: Tree) -> Any:
    """An entry of `sweep.space`."""
    if spec.keys() - {"distribution"} == {"values"} and isinstance(spec["values"], list):
        return spec["values"]
    low, high, step = spec.get("min", ""), spec.get("max", ""), spec.get("q", 1)
    is_whole = type(low) is type(high) is int
    kind = spec.get("distribution", "int_uniform" if is_whole else "uniform")
    numbers = all(type(x) in (int, float) and abs(x) < 1e300 for x in (low, high, step))
    if not numbers or spec.keys() & {"value", "values"} or kind not in (*_INTERVALS, "int_uniform"):
        raise BadInput(f"{where[:-1]}: give a value, a list of values, or numbers for min and max.")
    is_log, are_exponents, has_step = _INTERVALS.get(kind, (False, False, False))
    if ("q" in spec and not has_step) or step <= 0:
        raise BadInput(f"{where}q: it must be above 0, and needs a distribution that begins q_.")
    if are_exponents:
        low, high = math.exp(min(low, 700)), math.exp(min(high, 700))
    if low > high or (is_log and low <= 0):
        raise BadInput(f"{where}min: it must not exceed max, and on a log scale must be above 0.")
    if kind == "int_uniform":
        return [int(low)] if int(low) == int(high) else f"int(interval({int(low)}, {int(high)}))"
    if has_step:
        return _multiples(where, low, high, step, is_log)
    interval = f"interval({float(low)!r}, {float(high)!r})"
    return [float(low)] if low == high else f"tag(log, {interval})" if is_log else interval


def _multiples(where: str, low: float, high: float, step: float, is_log: bool) -> Tree:
    first, last = round(low / step), round(high / step)
    if last - first >= MAX_GRID_POINTS:
        if step != 1:
            raise BadInput(f"{where}q: it gives more than {MAX_GRID_POINTS:,} values.")
        interval = f"int(interval({max(first, is_log)}, {last}))"
        return {"values": f"tag(log, {interval})" if is_log else interval}
    values = [round(n * step, 12) for n in range(first, last + 1)]
    whole = [int(value) for value in values] if step == int(step) else values
    return {"values": whole, LOG_BETWEEN: [low, high]} if is_log else {"values": whole}
