"""`check` and `train`. Evaluation is a run with `eval_only`."""

import os
import time
from dataclasses import dataclass

from orchestrator.api.driver import Listener, Started, drive, silent, tracked
from orchestrator.api.request import Request
from orchestrator.api.results import RunResult
from orchestrator.config.composer import resolve, to_yaml
from orchestrator.config.run import RunConfig
from orchestrator.config.trial import with_absolute_paths
from orchestrator.data.dataset import Dataset
from orchestrator.launch.dispatch import SingleJob
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.resources import choose_grant, this_machine
from orchestrator.nets.network import Network
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.folders import new_id
from orchestrator.store.lookup import Store
from orchestrator.store.paths import parse_path
from orchestrator.store.runs import RunFolder, RunRecord
from orchestrator.tracking.provenance import gather_provenance
from orchestrator.tracking.target import Target, chosen_uri
from orchestrator.trees import Tree
from orchestrator.trial.build import check_run, load_dataset
from orchestrator.trial.code import activate_for_new
from orchestrator.trial.events import Assignment, Job, Notice
from orchestrator.trial.reloading import describe_reload
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.trust import vouch_for


@dataclass(frozen=True)
class Checked:
    config: RunConfig
    dataset: Dataset
    network: Network
    start: Checkpoint | None
    code: Code | None


def validated(tree: Tree) -> RunConfig:
    """With absolute paths, and the tracking URI that the environment gives."""
    config = RunConfig.parse(with_absolute_paths(resolve(tree), os.getcwd()))
    tracking = config.tracking.model_copy(update={"uri": chosen_uri(config.tracking.uri)})
    return config.model_copy(update={"tracking": tracking})


def check_here(config: RunConfig) -> None:
    """What can be known about the store and the resources without starting anything."""
    Store.at(config.output_dir).require_writable()
    if not Launcher(config).joins_cluster:
        choose_grant(config, [this_machine()])


def check(request: Request) -> Checked:
    """Refuses bad input. Starts neither Ray nor MLflow, and writes no run."""
    config = validated(request.single_tree())
    check_here(config)
    start = Checkpoint.open(parse_path(config.reload)) if config.reload else None
    code = activate_for_new([config.to_tree()], [start] if start else [])
    dataset = load_dataset(config, start)
    return Checked(config, dataset, check_run(config, dataset, start), start, code)


def train(request: Request, listener: Listener = silent) -> RunResult:
    checked = check(request)
    config, fingerprint, start = checked.config, checked.dataset.fingerprint, checked.start
    code = checked.code
    if listing := describe_reload(checked.network.module, start, config):
        listener(Notice(listing))
    del checked  # The worker builds its own network.
    store, tree = Store.at(config.output_dir), config.to_tree()
    with Launcher(config) as launcher:
        grant = choose_grant(config, launcher.machines())
        provenance, files = gather_provenance(list(request.command))
        run_id = new_id()
        record = RunRecord(
            id=run_id,
            name=f"{'eval-' * config.eval_only}{config.name}-{run_id}",
            created=time.time(),
            config=tree,
            provenance=provenance,
            threads=grant.threads,
            data_fingerprint=fingerprint,
        )
        files["config.yaml"] = to_yaml(tree)
        if code:
            vouch_for(store.runs_path / run_id, code)
        folder = RunFolder.create(
            store.runs_path, record, files, start, code=code.to_tree() if code else None
        )
        with folder.owned():
            run_to_end(Started(folder, config, grant), launcher, listener, new=True)
    return RunResult.read(folder)


def run_to_end(started: Started, launcher: Launcher, listener: Listener, new: bool) -> None:
    """The caller owns the folder."""
    folder, config = started.folder, started.config
    assert isinstance(folder, RunFolder)
    target = Target(parse_path(config.output_dir), config.tracking.uri)
    with tracked(folder, target, listener, new) as tracker, launcher:
        if folder.outcome() is None:
            plan = SingleJob(Job((Assignment(folder, config.to_tree()),)))
            drive(plan, started, launcher, tracker, listener)
        tracker.finish()
