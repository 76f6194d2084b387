"""What MLflow should show for a folder. Nothing here talks to MLflow."""

import hashlib
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from orchestrator.config.objective import Objective
from orchestrator.config.parameters import parameter_key
from orchestrator.config.space import Dimension
from orchestrator.config.sweep import SweepConfig
from orchestrator.masking import masked, masked_command
from orchestrator.run.stored import StoredRun
from orchestrator.store.folders import Folder, FolderOutcome, FolderRecord
from orchestrator.store.gpu_use import GpuUse
from orchestrator.store.logged import Logged
from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import RunFolder, gpu_seconds, metrics_of, steps_done
from orchestrator.store.sweeps import SweepFolder, SweepRecord
from orchestrator.store.tags import tags_of
from orchestrator.sweeps.analysis.leaderboard import (
    entries,
    fate,
    has_seeds,
    mean_columns,
    mean_metrics,
    short_label,
    trials_behind,
)
from orchestrator.sweeps.analysis.ranking import rank, winner
from orchestrator.sweeps.lineage import exploits_of
from orchestrator.sweeps.schedulers import SCHEDULERS
from orchestrator.tracking.saved_view import saved_view, width_for
from orchestrator.trainables import trainable_of
from orchestrator.trees import Tree, as_text, flatten, typed

ID_TAG, NAME_TAG, NOTE_TAG = "orchestrator.id", "mlflow.runName", "mlflow.note.content"
USER_TAG_PREFIX = "tag."
# A description without this is the user's own, and is left alone.
NOTE_MARK = "<!-- written by orchestrator -->"
# What the UI's column shows of a name.
_VISIBLE_NAME = 28
_MOST_COLUMNS = 12
# A description wraps no line by itself.
_NOTE_WIDTH, _MOST_NOTE_LINES = 64, 40
STATUS_TAG = "orchestrator.status"
_MAX_KEY, _MAX_VALUE, _MAX_NAME = 240, 6000, 240


class MetricPoint(NamedTuple):
    name: str
    value: float
    step: int
    time: float


@dataclass(frozen=True)
class View:
    record: FolderRecord
    outcome: FolderOutcome | None
    params: dict[str, str]
    tags: dict[str, str]
    # Logged once per step.
    epochs: list[MetricPoint]
    # Logged whenever they change.
    summary: list[MetricPoint]
    # Of a sweep: each trial's rank and means, and the UI's saved view of the trials.
    ranks: dict[RunFolder, list[MetricPoint]] = field(default_factory=dict)
    saved_view: str | None = None
    run: StoredRun | None = None

    @property
    def experiment(self) -> str:
        return str(self.record.config["tracking"]["experiment"])


def view_of(folder: Stored, live: bool) -> View:
    return _run_view(folder) if isinstance(folder, RunFolder) else _sweep_view(folder, live)


def _run_view(folder: RunFolder) -> View:
    run = StoredRun.read(folder)
    record, outcome = run.record, run.outcome
    tags = _common_tags(folder, record) | _checkpoint_tags(run)
    tags["orchestrator.data_fingerprint"] = record.data_fingerprint
    params = _params(record.config)
    if info := record.trial:
        # A config group's choice is no leaf of the config.
        params |= {key: value for key, value in info.params.items() if key not in params}
        tags["orchestrator.sweep"], tags["orchestrator.trial"] = info.sweep, info.number
        tags["orchestrator.fused"] = info.fused
        tags["orchestrator.adoptions"] = exploits_of(record) or None
        tags[NAME_TAG] = _trial_name(run)
        if info.evolves:  # Its params can only tell how it began.
            tags |= {f"swept.{key}": value for key, value in run.params.items()}
    epochs = [
        point
        for line in run.history
        for point in metric_points(
            metrics_of(line), steps_done([line]) or line["epoch"], line["time"]
        )
    ]
    if record.config.get("train", {}).get("log_every"):
        epochs += _step_points(run)
    if (outcome and outcome.gpu_seconds) or gpu_seconds(run.history):
        epochs += _gpu_points(folder)
    if logged := Logged.read_if_present(folder.path):
        params |= {
            _apart(key, params): v for key, v in logged.params.items() if _is_new(key, v, params)
        }
        tags = logged.tags | tags
        epochs += _logged_points(logged, run)
    if outcome:
        tags["orchestrator.reason"] = outcome.reason
    summary = _summary_points(run)
    return View(
        record, outcome, _texts(params), _texts(tags, nulls=False), epochs, summary, run=run
    )


def _summary_points(run: StoredRun) -> list[MetricPoint]:
    if not (run.outcome or run.history):
        return []
    summary = dict(run.outcome.metrics) if run.outcome else {}
    if run.best_epoch and not run.broken:
        # MLflow's table shows a metric's last value, but a run is judged by its best.
        objective = Objective.parse(run.record.config["objective"]).metric
        summary |= {"best_epoch": run.best_epoch, f"best_{objective}": run.metrics.get(objective)}
    if run.record.trial and "epochs" not in run.metrics:
        summary["epochs"] = len(run.history)
    time = run.outcome.time if run.outcome else run.history[-1]["time"]
    return metric_points(summary, steps_done(run.history) or len(run.history), time)


def _params(config: dict[str, Any]) -> dict[str, Any]:
    """Parameters keep the names that were typed."""
    settings = {k: v for k, v in config.items() if k not in ("sweep", "params", "as_typed")}
    typed = {parameter_key(name): value for name, value in config.get("params", {}).items()}
    return flatten(settings) | typed


def _is_new(key: str, value: Any, params: dict[str, Any]) -> bool:
    return key not in params or as_text(value) not in (as_text(params[key]), str(params[key]))


def _apart(name: str, taken: Collection[str]) -> str:
    """What a script logs never takes the place of what its run has recorded."""
    return f"script.{name}" if name in taken else name


def _logged_points(logged: Logged, run: StoredRun) -> list[MetricPoint]:
    taken = {name for line in run.history for name in metrics_of(line)} | run.metrics.keys()
    return [
        metric_points({_apart(name, taken): value}, step, time)[0]
        for name, value, step, time in logged.points
    ]


def _trial_name(trial: StoredRun) -> str:
    """The values that trained its best epoch, and the id, since the UI searches only names."""
    values = masked(trial.params)
    if trial.info.confirms or trial.record.config["sweep"].get("seeds", 1) > 1:
        values = values | {"seed": trial.record.config["seed"]}
    shown = short_label(values, _choices(trial.folder.owner.path)) or trial.record.name
    return f"{shown[: _MAX_NAME - 20]} {trial.folder.id}"


@lru_cache(maxsize=4)
def _choices(sweep: AnyPath) -> dict[str, list[Any] | None]:
    """Empty for a trial that was copied out of its sweep."""
    record = SweepRecord.read_if_present(sweep)
    return (
        {dimension["key"]: dimension.get("choices") for dimension in record.space} if record else {}
    )


def _checkpoint_tags(run: StoredRun) -> Tree:
    """A run that trains has a new checkpoint at each epoch, so only its folder is named."""
    folder, config = run.folder, run.record.config
    best, last = folder.best_and_last(run.history) if run.outcome else (None, None)
    places = {"folder": folder.path, "best checkpoint": best, "last checkpoint": last}
    commands = {"show": ["show", str(folder.path)], "resume": ["resume", str(folder.path)]}
    if trainable_of(config).HAS_MODEL and (best or not run.outcome):
        commands["evaluate"] = ["eval", str(folder.path)]
        commands["reload"] = [f"reload={typed(str(folder.path))}"]
    lines = {name: str(path) for name, path in places.items() if path}
    lines |= {name: f"orchestrator {shlex.join(words)}" for name, words in commands.items()}
    ending = ""
    if (outcome := run.outcome) and outcome.reason:
        ending = f"{fate(run, '').title()}: {outcome.reason}"
        ending += "\n\n" + "\n".join((outcome.traceback or "").splitlines()[-10:])
    sentence = "Checkpoints stay in the run's folder, and are not copied to MLflow."
    return {
        "orchestrator.best_checkpoint": best and str(best),
        NOTE_TAG: _note(ending, sentence, lines),
    }


def _note(result: str, sentence: str, lines: dict[str, str]) -> str:
    """Markdown. What users wrote goes into indented blocks, where it stays text."""
    wrapped = [
        f"    {part}"
        for line in masked(result).strip().splitlines()
        for part in textwrap.wrap(line, _NOTE_WIDTH, break_on_hyphens=False)
    ]
    if len(wrapped) > _MOST_NOTE_LINES:
        wrapped[_MOST_NOTE_LINES // 4 : -_MOST_NOTE_LINES * 3 // 4] = ["    …"]
    block = (f"    {name + ':':<17}{' '.join(text.splitlines())}" for name, text in lines.items())
    return "\n".join([NOTE_MARK, "", *wrapped, "", sentence, "", *block])


def _gpu_points(folder: RunFolder) -> list[MetricPoint]:
    """Under the names of MLflow's own system metrics, which have a tab of their own."""
    use = GpuUse.read_if_present(folder.path) or GpuUse()
    return [
        MetricPoint(f"system/gpu_{name}", value, step, point.time)
        for step, point in enumerate(use.points)
        for name, value in (
            ("0_utilization_percentage", 100 * point.busy),
            ("0_memory_usage_megabytes", point.used / 1e6),
        )
    ]


def _step_points(run: StoredRun) -> list[MetricPoint]:
    """An epoch that was not saved will be trained again, unless the run diverged in it."""
    last_epoch = len(run.history) + (run.outcome is not None and run.outcome.status == "diverged")
    return [
        point
        for line in run.folder.steps()
        if line["epoch"] <= last_epoch
        for point in metric_points(metrics_of(line), line["step"], line["time"])
        if point.name != "step"
    ]


def _sweep_view(folder: SweepFolder, live: bool) -> View:
    record, outcome = folder.record(), folder.outcome()
    dimensions = [Dimension.parse(dimension) for dimension in record.space]
    settings = SweepConfig.parse(record.config["sweep"])
    shown = {k: v for k, v in record.config["sweep"].items() if k not in ("space", "suggested")}
    params = flatten({"sweep": shown, "objective": record.config["objective"]})
    params |= {f"space.{dimension.key}": dimension.describe() for dimension in dimensions}
    tags = _common_tags(folder, record) | {"orchestrator.fusion": record.fusion.reason}
    objective = Objective.parse(record.config["objective"])
    # While it is live, `ranks.LiveRanks` stands in for reading all of them.
    trials = StoredRun.read_all(folder) if outcome or not live else []
    leaderboard = rank(trials, objective, settings.confirm)
    ranking = entries(leaderboard, "interrupted")
    times = (t.outcome.time if t.outcome else t.history[-1]["time"] for t in trials if t.history)
    when = max([outcome.time if outcome else record.created, *times])
    seeded, ranks = has_seeds(ranking), dict[RunFolder, list[MetricPoint]]()
    for ranked, entry in zip(leaderboard, ranking, strict=True):
        columns = mean_columns(entry, objective.metric) if seeded else {"rank": entry["rank"]}
        ranks |= {trial.folder: metric_points(columns, 0, when) for trial in ranked.trials}
    best = winner(leaderboard, objective)
    means = mean_metrics(trials_behind(best, leaderboard))
    summary = metric_points({f"best_{name}": value for name, value in means.items()}, 0, when)
    lines = {"objective": objective.describe(), "folder": str(folder.path)}
    if outcome:
        tags["orchestrator.best"] = outcome.best
        tags |= {f"best.{key}": value for key, value in outcome.best_params.items()}
        lines["best run"] = outcome.best or "none"
    lines["trials"] = f"orchestrator ui {shlex.quote(str(folder.path))}"
    sentence = "The metrics are the winner's, as means over its seeds."
    tags[NOTE_TAG] = _note(outcome.verdict if outcome else "", sentence, lines)
    columns = _columns(settings, objective, dimensions, trials)
    name, curve = _storable(masked(record.name))[-60:], _key(objective.of_epochs.metric)
    saved = saved_view(record.id, name, record.created, columns, curve)
    return View(
        record, outcome, _texts(params), _texts(tags, nulls=False), [], summary, ranks, saved
    )


def _columns(
    settings: SweepConfig,
    objective: Objective,
    dimensions: list[Dimension],
    trials: list[StoredRun],
) -> dict[str, int]:
    """Those of the terminal's leaderboard, each wide enough for a number's exponent to show."""
    is_repeated = settings.repeats > 1 or settings.confirm
    kinds = [*(["mean"] if is_repeated else []), *(["fresh"] if settings.confirm else []), "best"]
    scores = [_key(f"{kind}_{objective.metric}") for kind in kinds]
    columns = {"metrics.`rank`": width_for("rank^")}
    columns |= {f"metrics.`{name}`": width_for(name) for name in scores}
    columns["metrics.`epochs`"] = width_for("epochs")
    columns[f"tags.`{STATUS_TAG}`"] = width_for("finished")
    evolves = SCHEDULERS.named(settings.scheduler, "sweep.scheduler").EVOLVES
    for dimension in dimensions[:_MOST_COLUMNS]:
        key = dimension.key
        values = [*(dimension.choices or [1.234e-5]), *(t.params.get(key) for t in trials)]
        column = f"tags.`{_key(f'swept.{key}')}`" if evolves else f"params.`{_key(key)}`"
        columns[column] = width_for(key[:14], *map(as_text, values))
    if is_repeated:
        columns["params.`seed`"] = width_for("seed")
    return columns | {f"tags.`{ID_TAG}`": width_for(ID_TAG[:12])}


def _common_tags(folder: Folder, record: FolderRecord) -> dict[str, Any]:
    provenance, name = record.provenance, masked(record.name)
    if len(name) > _VISIBLE_NAME:  # The id at its end is what tells it from others.
        name = f"{record.id} {name.removesuffix(f'-{record.id}')}"
    return {
        ID_TAG: record.id,
        NAME_TAG: name[:_MAX_NAME],
        **{f"{USER_TAG_PREFIX}{tag}": tag for tag in masked(tags_of(folder, record.config))},
        "orchestrator.dir": str(folder.path),
        "mlflow.user": provenance.user,
        "mlflow.source.name": "orchestrator",
        "mlflow.source.git.commit": provenance.git_commit,
        "orchestrator.git_dirty": provenance.git_dirty if provenance.git_commit else None,
        "orchestrator.command": masked_command(provenance.command) or None,
        "orchestrator.threads": record.threads,
        **{f"version.{name}": version for name, version in provenance.versions.items()},
    }


def metric_points(metrics: dict[str, Any], step: int, time: float) -> list[MetricPoint]:
    keys = _distinct_keys(metrics)
    return [
        MetricPoint(keys[name], float("nan") if value is None else value, step, time)
        for name, value in metrics.items()
    ]


def _distinct_keys(names: Collection[str]) -> dict[str, str]:
    """`val/loss` becomes `val_loss`, unless that is another metric's name."""
    keys = {name: _key(name) for name in names}
    uses = Counter(keys.values())
    for name, key in keys.items():
        if uses[key] > 1 and key != name:
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
            keys[name] = name if re.fullmatch(r"[\w -]+(/[\w -]+)+", name) else f"{key}_{digest}"
    return keys


def _key(name: str) -> str:
    """MLflow takes few characters in a name, and nothing that looks like a path upwards."""
    return re.sub(r"[^\w.\- ]|^\.", "_", name)[:_MAX_KEY]


def _texts(values: dict[str, Any], nulls: bool = True) -> dict[str, str]:
    given = {key: value for key, value in values.items() if nulls or value is not None}
    keys, shown = _distinct_keys(given), masked(given)
    return {keys[key]: _storable(as_text(value))[:_MAX_VALUE] for key, value in shown.items()}


def _storable(text: str) -> str:
    """PostgreSQL takes no NUL, and nothing takes the undecodable bytes of a file's name."""
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text)
