"""`check` and `train`, and what a sweep shares with them. Evaluation is a run with `eval_only`."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from orchestrator.api.request import Request
from orchestrator.api.results import RunResult
from orchestrator.config.composer import to_yaml
from orchestrator.config.interpolation import resolve
from orchestrator.config.tracking_uri import chosen_uri
from orchestrator.config.trial import TrialConfig, with_absolute_paths
from orchestrator.errors import BadInput
from orchestrator.launch.dispatch import Dispatcher, Plan, SingleJob
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.queue.entries import booked
from orchestrator.launch.resources import Allocation, choose_allocation
from orchestrator.launch.template import foresee
from orchestrator.run.code import activate_for_new
from orchestrator.run.events import Assignment, EpochSaved, Event, Job, Notice, RunEnded
from orchestrator.run.provenance import gather_provenance
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.folders import new_id
from orchestrator.store.lookup import Store, Stored
from orchestrator.store.paths import parse_path
from orchestrator.store.runs import RunFolder, RunRecord
from orchestrator.sweeps.study import Study
from orchestrator.tracking.target import Target
from orchestrator.tracking.tracker import Tracker
from orchestrator.trainables import parse_config, trainable_of
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.trees import Tree
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.importing import active_code
from orchestrator.usercode.trust import vouch_for


@dataclass(frozen=True)
class Started:
    """The folder exists, and work on it begins."""

    folder: Stored
    config: TrialConfig
    allocation: Allocation
    # A sweep's trials, which change as it runs.
    study: Study | None = None


Listener: TypeAlias = Callable[[Event | Started], None]


class Postponer(ABC):
    """A listener that takes the work over, once its folder holds all that a resume needs."""

    @abstractmethod
    def __call__(self, event: Event | Started) -> None: ...

    @abstractmethod
    def postpone(self, started: Started, launcher: Launcher) -> None:
        """Raises, unless the work is to go on here."""


def validated(tree: Tree) -> TrialConfig:
    """With absolute paths, and the tracking URI that the environment gives."""
    config = parse_config(with_absolute_paths(resolve(tree), os.getcwd()))
    tracking = config.tracking.model_copy(update={"uri": chosen_uri(config.tracking.uri)})
    foresee(tree)
    return config.model_copy(update={"tracking": tracking})


def check_here(config: TrialConfig) -> None:
    """What can be known about the store and the resources without starting anything."""
    Store.at(config.output_dir).require_writable()
    tracking = config.tracking
    if (tracking.uri or "").startswith("databricks") and not tracking.experiment.startswith("/"):
        raise BadInput(
            "tracking.experiment: Databricks takes only a path of its workspace, such as "
            "/Users/you@example.com/NAME."
        )
    if not (launcher := Launcher(config)).joins_cluster:
        choose_allocation(config, launcher.machines())


def check(request: Request) -> CheckedConfig:
    """Refuses bad input. Starts neither Ray nor MLflow, and writes no run."""
    config = validated(request.single_tree())
    request.require_no_sweep_keys()
    check_here(config)
    start = Checkpoint.open(parse_path(config.reload)) if config.reload else None
    activate_for_new([tree := config.to_tree()], [start] if start else [], request.code)
    checked = trainable_of(tree).check(config, start)
    if not config.eval_only:
        checked.config.objective.require_sound()
    return checked


def train(request: Request, listener: Listener) -> RunResult:
    checked = check(request)
    # A script that is trained again runs the code that it ran before.
    code = (request.code or checked.code) if checked.code else active_code()
    config, fingerprint, start = checked.config, checked.fingerprint, checked.start
    for text in filter(None, [config.objective.warning(), checked.warning, checked.partial_reload]):
        listener(Notice(text))
    parameters = checked.parameters
    del checked  # The worker builds its own network.
    runs = Store.at(config.output_dir).runs_path
    with Launcher(config) as launcher:
        allocation = choose_allocation(config, launcher.machines())
        prefix = "eval-" if config.eval_only else ""
        fields, files = new_record(request, config, allocation, prefix, code)
        record = RunRecord(**fields, data_fingerprint=fingerprint, parameters=parameters)
        files["config.yaml"] = to_yaml(record.config)
        if code:
            vouch_for(runs / record.id, code)
        folder = RunFolder.create(runs, record, files, start, code=code.to_tree() if code else None)
        with folder.owned():
            run_to_end(Started(folder, config, allocation), launcher, listener, new=True)
    return RunResult.read(folder)


def new_record(
    request: Request, config: TrialConfig, allocation: Allocation, prefix: str, code: Code | None
) -> tuple[Tree, dict[str, str]]:
    """The fields that a run's record shares with a sweep's, and the files to keep with it."""
    (provenance, files), id_ = gather_provenance(list(request.command)), new_id()
    if (versions := trainable_of(config).versions(config, code)) is not None:
        provenance = provenance.model_copy(update={"versions": versions})
    fields: Tree = {"id": id_, "name": f"{prefix}{config.name}-{id_}", "created": time.time()}
    fields |= {"config": config.to_tree(), "provenance": provenance, "threads": allocation.threads}
    return fields | {"tuning": request.tuning}, files


def run_to_end(started: Started, launcher: Launcher, listener: Listener, new: bool) -> None:
    """The caller owns the folder."""
    folder, config = started.folder, started.config
    assert isinstance(folder, RunFolder)
    if isinstance(listener, Postponer):
        listener.postpone(started, launcher)
    with tracked(folder, config, listener, new) as tracker, launcher:
        if folder.outcome() is None:
            plan = SingleJob(Job((Assignment(folder, config.to_tree()),)))
            drive(plan, started, launcher, tracker, listener)
        tracker.finish()


@contextmanager
def tracked(
    folder: Stored, config: TrialConfig, listener: Listener, new: bool
) -> Iterator[Tracker]:
    target = Target(parse_path(config.output_dir), config.tracking.uri)
    with Tracker(target, lambda text: listener(Notice(text))) as tracker:
        tracker.touch(folder, new)
        yield tracker


def drive(
    plan: Plan, started: Started, launcher: Launcher, tracker: Tracker, listener: Listener
) -> None:
    def report(event: Event) -> None:
        if isinstance(event, EpochSaved | RunEnded):
            tracker.touch(event.run)
        listener(event)

    listener(started)
    if lack := launcher.enter_context(
        booked(started.folder.id, launcher.needs(started.allocation))
    ):
        listener(
            Notice(f"This overbooks the machine: it needs {lack}. --queue would wait for room.")
        )
    launcher.run(Dispatcher(plan, report, started.config.cluster.max_restarts), started.allocation)
