"""What a run or a sweep came to, read from its folder."""

import os
import shlex
from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from orchestrator.config.objective import Objective
from orchestrator.config.space import Dimension, Point
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import BadInput
from orchestrator.run.stored import StoredRun
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.damage import forget_below, noted_below
from orchestrator.store.doubts import doubts_of
from orchestrator.store.files import replace_file
from orchestrator.store.folders import Status, Tuning
from orchestrator.store.gpu_use import GpuUse
from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath, read_many
from orchestrator.store.runs import FILES, EpochLine, RunFolder, gpu_seconds, metrics_of, steps_done
from orchestrator.store.sweeps import Fusion, SweepFolder
from orchestrator.store.tags import tags_of
from orchestrator.sweeps.analysis.leaderboard import (
    entries,
    estimate_json,
    has_seeds,
    mean_columns,
    mean_metrics,
    trials_behind,
    was_pruned,
)
from orchestrator.sweeps.analysis.ranking import (
    Estimate,
    RankedConfig,
    budget_to_confirm,
    rank,
    winner,
)
from orchestrator.sweeps.analysis.rows import tuning_of
from orchestrator.sweeps.analysis.verdict import verdict
from orchestrator.sweeps.baseline import against_baseline, baseline_place
from orchestrator.sweeps.growth import edge_advice
from orchestrator.sweeps.lineage import Stage, lineage
from orchestrator.sweeps.repeats import Repeat
from orchestrator.sweeps.schedulers import SCHEDULERS
from orchestrator.trainables import trainable_of
from orchestrator.trees import Tree

if TYPE_CHECKING:
    from pandas import DataFrame

REPORT_FILE = "report.html"


@dataclass(frozen=True)
class RunResult:
    run: str
    name: str
    mlflow_run: str | None
    dir: AnyPath
    status: Status
    reason: str | None
    traceback: str | None
    epochs: int
    best_epoch: int | None
    metrics: dict[str, float | None]
    best_checkpoint: AnyPath | None
    last_checkpoint: AnyPath | None
    # The swept values, for a sweep's trial.
    params: Point | None
    config: Tree = field(repr=False)
    history: list[EpochLine] = field(repr=False)
    created: float
    # The fold that it validates on, under sweep.folds.
    fold: int | None = None
    tags: list[str] = field(default_factory=list)
    # Its sweep's scheduler stopped it.
    pruned: bool = False
    # Its share of a card's time.
    gpu_seconds: float = 0.0
    gpu_peak_bytes: int | None = None
    # Why its scores may flatter.
    doubts: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, run: StoredRun) -> Self:
        folder, outcome = run.folder, run.outcome
        best, last = folder.best_and_last(run.history)
        best_epoch = run.best_epoch
        if run.record.config["eval_only"] and best:
            best_epoch = Checkpoint.open(best).manifest.epoch
        seconds = (outcome and outcome.gpu_seconds) or gpu_seconds(run.history)
        use = GpuUse.read_if_present(folder.path) if seconds else None
        return cls(
            run=folder.id,
            name=run.record.name,
            mlflow_run=folder.mlflow_run,
            dir=folder.path,
            status=outcome.status if outcome else folder.status(),
            reason=outcome.reason if outcome else None,
            traceback=outcome.traceback if outcome else None,
            epochs=len(run.history),
            best_epoch=best_epoch,
            metrics=run.metrics,
            best_checkpoint=best,
            last_checkpoint=last,
            params=run.params if run.record.trial else None,
            config=run.record.config,
            history=run.history,
            created=run.record.created,
            fold=run.info.fold if run.record.trial else None,
            tags=tags_of(folder, run.record.config),
            pruned=was_pruned(run),
            gpu_seconds=seconds,
            gpu_peak_bytes=(use and use.peak) or None,
            doubts=doubts_of(folder),
        )

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        return cls.of(StoredRun.read(folder))

    @property
    def tuning(self) -> Tuning | None:
        """A trial owes its settings to its sweep."""
        folder = RunFolder(self.dir)
        if folder.owner.path == folder.path:
            return folder.record().tuning
        return SweepResult.read(SweepFolder(folder.owner.path)).tuning

    @property
    def steps(self) -> int | None:
        """The updates that are done, if the run's length is `train.steps`."""
        return steps_done(self.history)

    @property
    def last_metrics(self) -> dict[str, float | None]:
        return metrics_of(self.history[-1]) if self.history else {}

    @property
    def files(self) -> AnyPath | None:
        """What `{dir}` stood for, if it is a script's run and still has any."""
        path = self.dir / FILES
        is_own = not trainable_of(self.config).SAVES_CHECKPOINTS
        return path if is_own and any(path.glob("*")) else None

    def to_dataframe(self) -> "DataFrame":
        """A row of metrics for each epoch, indexed by the epoch."""
        from pandas import DataFrame

        epochs = [line["epoch"] for line in self.history]
        return DataFrame(map(metrics_of, self.history), epochs, dtype=float).rename_axis("epoch")

    def to_json(self) -> dict[str, Any]:
        checkpoints = {"best": self.best_checkpoint, "last": self.last_checkpoint}
        own: Tree = {"params": self.params, "seed": self.config["seed"], "pruned": self.pruned}
        if self.params is None:
            own = {"objective": _objective_json(Objective.parse(self.config["objective"]))}
        return {
            "run": self.run,
            "name": self.name,
            "mlflow_run": self.mlflow_run,
            "dir": str(self.dir),
            "status": self.status,
            "reason": self.reason,
            "epochs": self.epochs,
            "steps": self.steps,
            "gpu_seconds": self.gpu_seconds,
            "gpu_peak_bytes": self.gpu_peak_bytes,
            "doubts": self.doubts,
            "best_epoch": self.best_epoch,
            "metrics": self.metrics,
            "last_metrics": self.last_metrics,
            "files": (files := self.files) and str(files),
            "checkpoints": {kind: path and str(path) for kind, path in checkpoints.items()},
            "created": self.created,
            "tags": self.tags,
            **own,
            **({} if self.fold is None else {"fold": self.fold}),
        }


@dataclass(frozen=True)
class SweepResult:
    sweep: str
    name: str
    mlflow_run: str | None
    dir: AnyPath
    status: Status
    objective: Objective
    space: list[Dimension]
    # In the order in which they were created.
    trials: list[RunResult] = field(repr=False)
    standings: list[RankedConfig] = field(repr=False)
    best: RunResult | None
    verdict: str
    # How the winner was trained, under population-based training.
    lineage: list[Stage]
    fusion: Fusion
    created: float
    tags: list[str] = field(default_factory=list)
    # A sentence for each of its files that is missing or cannot be read.
    damage: list[str] = field(default_factory=list)
    _baseline_place: int | None = field(default=None, repr=False)

    @classmethod
    def read(cls, folder: SweepFolder) -> Self:
        forget_below(folder.path)
        record = folder.record()
        objective = Objective.parse(record.config["objective"])
        settings = SweepConfig.parse(record.config["sweep"])
        trials = StoredRun.read_all(folder)
        leaderboard = rank(trials, objective, settings.confirm)
        best = winner(leaderboard, objective)
        evolved = SCHEDULERS.named(settings.scheduler, "sweep.scheduler").EVOLVES
        space = [Dimension.parse(dimension) for dimension in record.space]
        resume = _resume_command(folder)
        advice = [] if evolved else edge_advice(leaderboard, space, settings, resume)
        place = baseline_place(leaderboard, record.template.get("baseline"))
        advice = [*against_baseline(leaderboard, place, objective), *advice]
        if budget := settings.budget_epochs:
            needed = budget_to_confirm(trials, settings.model_copy(update={"confirm": 2}))
            resume += f" sweep.budget_epochs={needed}" * (needed > budget)
        return cls(
            sweep=folder.id,
            name=record.name,
            mlflow_run=folder.mlflow_run,
            dir=folder.path,
            status=folder.status(),
            objective=objective,
            space=space,
            trials=read_many(RunResult.of, trials, folder.path),
            standings=leaderboard,
            best=RunResult.of(best) if best else None,
            verdict="\n".join([verdict(leaderboard, objective, not evolved, resume), *advice]),
            lineage=lineage(best, trials) if best and evolved else [],
            fusion=record.fusion,
            _baseline_place=place,
            created=record.created,
            tags=tags_of(folder, record.config),
            damage=noted_below(folder.path),
        )

    @cached_property
    def ranking(self) -> list[Tree]:
        """The configurations, best first, each with its means over seeds."""
        return entries(self.standings, "running" if self.status == "running" else "interrupted")

    @property
    def baseline(self) -> Tree | None:
        """The entry of `ranking` for the settings that the user had before the sweep."""
        return None if self._baseline_place is None else self.ranking[self._baseline_place]

    @property
    def counts(self) -> dict[str, int]:
        """How many trials ended in each way."""
        counts = Counter[str]()
        for entry in self.ranking:
            counts.update(entry["counts"])
        return dict(counts)

    @property
    def gpu_hours(self) -> float:
        return sum(trial.gpu_seconds for trial in self.trials) / 3600

    @property
    def score(self) -> float | None:
        """The winner's objective, as a mean over seeds. `best` is only its luckiest seed."""
        return self._estimate.mean if self._estimate else None

    @property
    def metrics(self) -> dict[str, float | None]:
        """The winner's, as means over the same seeds."""
        return mean_metrics(self._behind_score)

    @property
    def best_params(self) -> Tree:
        """The winner's swept values. Those of a retraining come from the sweep that chose them."""
        if self.best is None or self.space:
            return (self.best and self.best.params) or {}
        earlier = SweepFolder(self.dir).record().tuning
        return earlier.params if earlier else {}

    @property
    def tuning(self) -> Tuning:
        return tuning_of(self.standings, SweepFolder(self.dir).record().tuning)

    @cached_property
    def _behind_score(self) -> list[StoredRun]:
        leaders = (ranked.trials[0] for ranked in self.standings)
        best = next((t for t in leaders if self.best and t.folder.id == self.best.run), None)
        return trials_behind(best, self.standings)

    @cached_property
    def _estimate(self) -> Estimate | None:
        each = ((t.metrics.get(self.objective.metric), Repeat.of(t)) for t in self._behind_score)
        known = [(value, repeat) for value, repeat in each if value is not None]
        return Estimate([v for v, _ in known], [r for _, r in known]) if known else None

    def write_report(self, path: AnyPath) -> None:
        from orchestrator.sweeps.analysis.report.page import report_page

        record = SweepFolder(self.dir).record()
        page = report_page(self.to_json(), record, self.standings, self.space, self.objective)
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, page.encode(errors="replace"))

    @property
    def pareto(self) -> list[RunResult]:
        """Of several objectives: the best trial of each configuration on the front."""
        by_id = {trial.run: trial for trial in self.trials}
        return [by_id[s.trials[0].folder.id] for s in self.standings if s.on_front]

    @property
    def ranked(self) -> list[RunResult]:
        """The trials, best first."""
        by_id = {trial.run: trial for trial in self.trials}
        return [by_id[t.folder.id] for ranked in self.standings for t in ranked.trials]

    def to_dataframe(self) -> "DataFrame":
        """A row for each trial, best first and indexed by its id, with its best epoch's metrics."""
        from pandas import DataFrame

        ranked, repeated = self.ranked, self.ranking if has_seeds(self.ranking) else []
        means = {run: mean_columns(e, self.objective.metric) for e in repeated for run in e["runs"]}
        rows = [
            {
                **trial.metrics,
                **(trial.params or {}),
                "seed": trial.config["seed"],
                "status": trial.status,
                "epochs": trial.epochs,
                "best_epoch": trial.best_epoch,
                **means.get(trial.run, {}),
            }
            for trial in ranked
        ]
        columns = dict.fromkeys([*(d.key for d in self.space), *(k for row in rows for k in row)])
        return DataFrame(rows, [trial.run for trial in ranked], list(columns)).rename_axis("run")

    def to_json(self) -> dict[str, Any]:
        return {
            "sweep": self.sweep,
            "name": self.name,
            "mlflow_run": self.mlflow_run,
            "dir": str(self.dir),
            "status": self.status,
            "created": self.created,
            "tags": self.tags,
            "objective": _objective_json(self.objective),
            "best": self.best and self.best.run,
            **({"pareto": [trial.run for trial in self.pareto]} if self.objective.others else {}),
            "best_params": self.best_params,
            "score": estimate_json(self._estimate),
            "last_score": self.best and self.best.last_metrics.get(self.objective.metric),
            "files": (files := self.best and self.best.files) and str(files),
            "metrics": self.metrics,
            "counts": self.counts,
            "gpu_hours": self.gpu_hours,
            "verdict": self.verdict,
            "damage": self.damage,
            "ranking": self.ranking,
            "baseline": self.baseline,
            "lineage": [asdict(stage) for stage in self.lineage],
            "fusion": self.fusion.model_dump(),
            "trials": [trial.to_json() for trial in self.trials],
        }


def _resume_command(folder: SweepFolder) -> str:
    """An id is enough only for a sweep in the default store."""
    here = str(folder.output_dir) == os.path.abspath("outputs")
    return f"orchestrator resume {folder.id if here else shlex.quote(str(folder.path))}"


def _objective_json(objective: Objective) -> Tree:
    at = {"at": "last"} if objective.at == "last" else {}
    return {"metric": objective.metric, "mode": "max" if objective.sign > 0 else "min", **at}


def result_of(folder: Stored) -> RunResult | SweepResult:
    return RunResult.read(folder) if isinstance(folder, RunFolder) else SweepResult.read(folder)


def model_checkpoint(found: Stored | Checkpoint) -> Checkpoint:
    """A run stands for its best checkpoint, and a sweep for its best trial."""
    if isinstance(found, Checkpoint):
        return found
    result = result_of(found)
    run = result.best if isinstance(result, SweepResult) else result
    if run is None:
        raise BadInput(f"Sweep {found.id} has no trial with a result, and so no model.")
    if not (trainable := trainable_of(run.config)).SAVES_CHECKPOINTS:
        raise BadInput(trainable.why_no_model(run.dir))
    if run.best_checkpoint is None:
        why = "it was removed (see sweep.max_disk_gb)" if run.epochs else "no epoch was finished"
        raise BadInput(f"Run {run.run} has no best checkpoint: {why}.")
    return Checkpoint.open(run.best_checkpoint)
