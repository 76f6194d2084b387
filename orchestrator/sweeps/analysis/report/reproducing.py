"""The command that trains a sweep's winner again, for someone who has not got its folder."""

import re
import shlex

from orchestrator.config.space import Dimension
from orchestrator.run.stored import StoredRun
from orchestrator.store.sweeps import SweepRecord
from orchestrator.sweeps.lineage import kept_its_values
from orchestrator.sweeps.repeats import data_overrides
from orchestrator.trees import typed

_ONLY_FOR_THE_SWEEP = ("-m", "--multirun", "sweep", "--json")
_OVERRIDE = re.compile(r"([+~]*)([\w.@/-]+)=")


def winning_command(record: SweepRecord, space: list[Dimension], winner: StoredRun) -> str | None:
    """The sweep's own command, with the winner's values in place of the ranges.

    None where no single run gives the winner, or the sweep was started from Python.
    """
    words = shlex.split(record.provenance.command)
    if words[:1] != ["orchestrator"] or not kept_its_values(winner.record):
        return None
    end = words.index("--") if "--" in words else len(words)
    config = winner.record.config
    # A resume may have changed the length, and results on a CPU depend on the threads.
    train = config.get("train") or {}
    length = "steps" if train.get("steps") else "epochs"
    fixed = {f"train.{length}": train[length]} if train.get(length) else {}
    fixed |= winner.info.params | {"seed": config["seed"], "resources.cpus": winner.record.threads}
    fixed |= data_overrides(winner)
    replaced = {*fixed, *(dimension.key for dimension in space)}
    kept, prefixes = [], {}
    for word in words[:end]:
        prefix, key = found.groups() if (found := _OVERRIDE.match(word)) else ("", "")
        if key in replaced or key.removeprefix("params.") in replaced:
            prefixes[key] = prefix
        elif word not in _ONLY_FOR_THE_SWEEP and key.split(".")[0] not in ("sweep", "output_dir"):
            kept.append(word)
    keys = {key: f"params.{key}" if f"params.{key}" in prefixes else key for key in fixed}
    values = [f"{prefixes.get(keys[k], '')}{keys[k]}={typed(v)}" for k, v in fixed.items()]
    return shlex.join([*kept, *values, *words[end:]])
