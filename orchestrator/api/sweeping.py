"""`sweep`: many runs."""

import time
from contextlib import suppress
from dataclasses import replace

from orchestrator.api.request import Request
from orchestrator.api.results import REPORT_FILE, SweepResult
from orchestrator.api.training import (
    Listener,
    Postponer,
    Started,
    check_here,
    drive,
    new_record,
    tracked,
)
from orchestrator.config.composer import to_yaml
from orchestrator.config.space import Space
from orchestrator.errors import Locked
from orchestrator.launch.launcher import Launcher
from orchestrator.run.events import EpochSaved, Event, Job, Notice
from orchestrator.store.lookup import Store
from orchestrator.store.outages import impatient
from orchestrator.store.paths import parse_path
from orchestrator.store.sweeps import SweepFolder, SweepOutcome, SweepRecord
from orchestrator.sweeps.design import Design, design_sweep
from orchestrator.sweeps.fusion import decide_fusion
from orchestrator.sweeps.packing import sweep_allocation
from orchestrator.sweeps.plan import SweepPlan
from orchestrator.sweeps.points import PointChecker
from orchestrator.sweeps.study import Study
from orchestrator.tracking.target import Target
from orchestrator.tracking.tracker import Tracker
from orchestrator.usercode.trust import vouch_for


def check_sweep(request: Request) -> Design:
    """Refuses bad input. Starts neither Ray nor MLflow, and writes no run."""
    design = design_sweep(request)
    check_here(design.config)
    return design


def sweep(request: Request, listener: Listener) -> SweepResult:
    design = check_sweep(request)
    config, space = design.config, design.space
    for text in filter(None, [design.faults, *design.notices, design.candidates[0].partial_reload]):
        listener(Notice(text))
    with Launcher(config) as launcher:
        points = space.count(config.sweep.trials)
        jobs = points * config.sweep.repeats
        allocation = sweep_allocation(config, design.candidates.copy, jobs, launcher, listener)
        fields, files = new_record(request, config, allocation, "sweep-", design.code)
        record = SweepRecord(
            **fields,
            space=[dimension.to_tree() for dimension in space.dimensions],
            template=space.template.to_tree(),
            fusion=decide_fusion(design.candidates, points, allocation),
        )
        files["space.yaml"] = space_yaml(space)
        starts = {
            c.config.reload: c.start for c in design.candidates if c.config.reload and c.start
        }
        parent, code = Store.at(config.output_dir).sweeps_path, design.code
        if code:
            vouch_for(parent / record.id, code)
        code_tree = code.to_tree() if code else None
        folder = SweepFolder.create(parent, record, files, starts, code_tree, design.warm_start)
        del design
        with folder.owned():
            return sweep_to_end(
                Started(folder, config, allocation), space, launcher, listener, new=True
            )


def space_yaml(space: Space) -> str:
    return to_yaml({dimension.key: dimension.describe() for dimension in space.dimensions})


class _TrackedPlan(SweepPlan):
    """Tells MLflow which trials have their turn, which no folder records."""

    def __init__(self, study: Study, tracker: Tracker) -> None:
        super().__init__(study)
        self._tracker = tracker

    def next_job(self, running: int) -> Job | None:
        job = super().next_job(running)
        for run in job.runs if job else ():
            self._tracker.touch(run.folder, idle=False)
        return job

    def observe(self, event: Event) -> None:
        super().observe(event)
        if isinstance(event, EpochSaved) and event.resumable:
            curve = self._study.curves[event.run]
            if curve.until and curve.until <= curve.epochs != curve.length:
                self._tracker.touch(event.run, idle=True)


def sweep_to_end(
    started: Started, space: Space, launcher: Launcher, listener: Listener, new: bool
) -> SweepResult:
    """The caller owns the folder."""
    folder, config = started.folder, started.config
    assert isinstance(folder, SweepFolder)
    if isinstance(listener, Postponer):
        listener.postpone(started, launcher)
    target = Target(parse_path(config.output_dir), config.tracking.uri)
    with tracked(folder, config, listener, new) as tracker, launcher:
        checker = PointChecker(space, folder.start_path)
        study = Study(
            folder, config, checker, lambda run, new: tracker.touch(run, new, new or None)
        )
        for trial in folder.trials():
            if not trial.is_tracked_in_full(target.view):
                tracker.touch(trial, idle=True)
        plan = _TrackedPlan(study, tracker)
        try:
            drive(plan, replace(started, study=study), launcher, tracker, listener)
        except BaseException:
            # An outage must neither hold up the exit nor hide its cause.
            with suppress(OSError, Locked), impatient():
                plan.save_clock()
            raise
        plan.save_clock()
        for text in plan.remarks():
            listener(Notice(text))
        conclude_sweep(folder, stopped=plan.ended_by is not None)
        tracker.touch(folder)
        tracker.finish()
    return SweepResult.read(folder)


def conclude_sweep(folder: SweepFolder, stopped: bool) -> None:
    result = SweepResult.read(folder)
    best = result.best
    any_trained = best or any(ranked.unmet for ranked in result.standings)
    result.write_report(folder.artifacts / REPORT_FILE)
    SweepOutcome(
        status="stopped" if stopped else "finished" if any_trained else "failed",
        time=time.time(),
        best=best and best.run,
        best_params=result.best_params,
        best_metrics=result.metrics,
        verdict=result.verdict,
        trials=len(result.trials),
    ).write(folder.path)
