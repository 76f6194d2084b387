"""Turns whatever an earlier release stored into today's form, as it is read.

No file is changed by that, so checksums hold. A run that is resumed then has files of several
versions, each of which names its own.

Format 1 is that of releases 0.1.0 and 0.2.0. The files of 0.1.0 lack some of its keys.
"""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.config.directions import by_any_word, by_name
from orchestrator.trees import Tree, lookup

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 2
_LIKE_A_LOSS = re.compile(
    r"(loss(es)?|err(ors?)?|perplexity|seconds|mae|mse)\d*"
    r"(train|val|valid|validation|dev|eval|test|best|mean|avg)?(?![^\W_])"
)


def migrate_record(file: str, content: Tree) -> None:
    """In place. `format_version` stays as it was stored, and a record is written as today's."""
    if content["format_version"] == 1:
        for migrate in _RECORDS_FROM_1.get(file, ()):
            migrate(content)


def migrate_training_state(version: int, state: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """`version` is that of the checkpoint's manifest."""
    if version == 1:
        for migrate in _TRAINING_STATE_FROM_1:
            migrate(state)
    return state


def migrate_mid_epoch(version: int, workers: list[Tree]) -> None:
    """In place: what each worker's meter had counted, at a checkpoint inside an epoch."""
    if version == 1:
        for worker in workers:
            worker["tally"] = _totals_from_1(worker["tally"])


def _totals_from_1(totals: Any) -> Any:
    """0.1.0 wrapped those of `task=auto`, and did not count the examples of each class."""
    if not isinstance(totals, dict):
        return totals
    totals = totals.get("tally", totals)
    if "built_in" in totals:
        return totals | {"built_in": _totals_from_1(totals["built_in"])}
    return {"counts": 0, "uncounted": totals["loss"][1]} | totals if "misses" in totals else totals


def first_direction(metric: str) -> Literal["min", "max"]:
    """What chose the best epochs in the earlier form of format 1. No migration can undo that."""
    lower = re.search("loss|err|perplexity|seconds|mae|mse", metric)
    return "min" if lower and not metric.startswith("neg_") else "max"


def _keep_first_data_rules(record: Tree) -> None:
    """What was stored without `data.version` goes on reading its files as it did."""

    def is_unmarked(config: Tree) -> bool:
        is_versioned = lookup(config, "data.name") in ("table", "image_folder")
        return is_versioned and "version" not in config["data"]

    for config in filter(is_unmarked, _configs(record) if is_unmarked(record["config"]) else []):
        config["data"]["version"] = 1


def _keep_assumed_encoding(record: Tree) -> None:
    """Any text but Unicode was read as Windows-1252 or escaped, where today it may be refused."""
    readers = ("table", "image_folder", "hub_text", "hub_language", "hub_images", "clicks")
    if isinstance(layout := lookup(record, "data.preprocessing.layout"), dict):
        layout.setdefault("encoding", "unchecked")
    for config in _configs(record):
        if lookup(config, "data.name") in readers and not config["data"].get("encoding"):
            config["data"]["encoding"] = "unchecked"


def _keep_assumed_layout(record: Tree) -> None:
    """Four axes had their channels first unless the last looked like them. Today may refuse."""
    for config in _configs(record):
        is_assumed = lookup(config, "data.layout") in (None, "auto")
        if is_assumed and lookup(config, "data.name") == "arrays":
            config["data"]["layout"] = "unchecked"


def _keep_overlap(sweep: Tree) -> None:
    """A sweep is checked again as it goes on, and its splits may have shared examples."""
    for config in _configs(sweep):
        if isinstance(data := config.get("data"), dict) and "split_seed" in data:
            given = any(data.get(key) is not None for key in ("test_path", "val_path"))
            with_splits = data.get("name") in ("arrays", "image_folder", "hub_images", "python")
            if config.get("reload") or given or with_splits or "_target_" in data:
                data["allow_overlap"] = True


def _keep_first_fine_tuning_rules(record: Tree) -> None:
    """Chats were read by fewer of their keys and not packed, and a cell was always one label."""
    for config in _configs(record):
        if lookup(config, "data.name") == "hub_language":
            config["data"] |= {"version": 1, "pack": False}
        if lookup(config, "data.name") == "hub_text":
            config["data"]["label_separator"] = False
    if lookup(record, "data.preprocessing.name") == "hub_language":
        record["data"]["preprocessing"]["version"] = 1


def _keep_guessed_direction(record: Tree) -> None:
    """A metric whose name says nothing for sure had one guessed, where today it is refused."""

    def mode_of(metric: str, mode: str, declared: Tree) -> str:
        if mode != "auto" or metric in declared or by_name(metric):
            return mode
        is_loss = _LIKE_A_LOSS.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower())
        return by_any_word(metric) or ("min" if is_loss and metric[:4] != "neg_" else "max")

    for objective in filter(None, (config.get("objective") for config in _configs(record))):
        metrics, modes = objective.get("metric", "neg_loss"), objective.get("mode", "auto")
        declared = objective.get("declared", {})
        if not isinstance(metrics, list):
            objective["mode"] = mode_of(metrics, modes, declared)
        else:
            modes = modes if isinstance(modes, list) else [modes] * len(metrics)
            kept = [mode_of(*pair, declared) for pair in zip(metrics, modes, strict=True)]
            objective["mode"] = kept if len(set(kept)) > 1 else kept[0]


def _configs(record: Tree) -> list[Tree]:
    variants = record.get("template", {}).get("variants", [])
    return [record["config"], *(variant["tree"] for variant in variants)]


def _mark_evolving_trial(run: Tree) -> None:
    if run.get("trial") and "evolves" not in run["trial"]:
        run["trial"]["evolves"] = lookup(run, "config.sweep.scheduler") == "pbt"


def _track_again_without_page(link: Tree) -> None:
    """The next sync then adds the experiment's id, and a sweep's table of trials."""
    if link.get("experiment_id") is None:
        link["settled"] = None


# How each reason that format 1 decided by begins.
_CAUSES = {
    "no new best for": "patience",
    "it reported past train.epochs": "past_epochs",
    "stopped by the user": "run_stopped",
    "the sweep was stopped": "sweep_stopped",
    "the sweep's time ran out": "sweep_minutes",
    "the sweep's epochs ran out": "sweep_epochs",
    "the sweep reached its target": "sweep_target",
    "pruned: it was not promoted": "not_promoted",
}


def _name_cause_of_stop(stop: Tree) -> None:
    """Any other reason was a scheduler's own."""
    reason = str(stop.get("reason"))
    stop["cause"] = next((c for text, c in _CAUSES.items() if reason.startswith(text)), "pruned")


def _name_cause_of_end(outcome: Tree) -> None:
    """A sweep's own outcome has no reason."""
    if not (reason := outcome.get("reason")):
        return
    if outcome["status"] == "stopped":
        _name_cause_of_stop(outcome)
    elif str(reason).startswith("It was ended after trial.max_minutes"):
        outcome["cause"] = "trial_minutes"


_RECORDS_FROM_1: dict[str, list[Callable[[Tree], None]]] = {
    "run.json": [
        _keep_guessed_direction,
        _keep_first_data_rules,
        _keep_assumed_encoding,
        _keep_assumed_layout,
        _keep_first_fine_tuning_rules,
        _mark_evolving_trial,
    ],
    "sweep.json": [
        _keep_overlap,
        _keep_guessed_direction,
        _keep_first_data_rules,
        _keep_assumed_encoding,
        _keep_assumed_layout,
        _keep_first_fine_tuning_rules,
    ],
    "manifest.json": [
        _keep_guessed_direction,
        _keep_first_data_rules,
        _keep_assumed_encoding,
        _keep_assumed_layout,
        _keep_first_fine_tuning_rules,
    ],
    "outcome.json": [_name_cause_of_end],
    "stop.json": [_name_cause_of_stop],
    "mlflow.json": [_track_again_without_page],
}
_TRAINING_STATE_FROM_1: list[Callable[[dict[str, "Tensor"]], None]] = []
