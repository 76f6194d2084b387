"""Kills runs and sweeps at random moments, and compares what they end as with undisturbed twins."""

import argparse
import itertools
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath, parse_path
from orchestrator.tracking.connection import connect
from orchestrator.tracking.target import Target
from scripts.kills.audit import differences, mlflow_faults, runs_of
from scripts.kills.killer import Killer
from scripts.kills.processes import Strays, adopt_orphans
from scripts.kills.subject import Stuck, Subject

# Everything that is random or has state, and checkpoints that take a while to write.
_TRAINING = (
    "+exp=digits",
    "resources.cpus=1",
    "cluster.max_restarts=100",
    "model.layers=[{type:reshape,dir:'4-2'},{type:fc,nop:1024},{type:bn},{type:relu},"
    "{type:dropout,ratio:0.2},{type:fc,nop:auto}]",
    "data.augment={crop:1}",
    "schedule=one_cycle",
)
_SWEEP = ("-m", *_TRAINING, "train.epochs=15", "optim.lr=0.01,0.02,0.03,0.05,0.08,0.1")
_KINDS = {
    "run": (*_TRAINING, "train.epochs=60"),
    "sweep": (*_SWEEP, "sweep.fuse=off"),
    "fused": (*_SWEEP, "model.layers.1.nop=64"),
}


class Campaign:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.killer, self._scratch = Killer(options.seed, options.kills), scratch
        self._root: AnyPath = parse_path(options.output_dir or str(scratch.parent)) / scratch.name
        self._uri, self._twins = options.tracking_uri, dict[str, Stored]()

    def faults(self) -> Iterator[str]:
        for number, kind in enumerate(itertools.cycle(_KINDS), 1):
            if not self.killer.kills_left:
                return
            yield from self._round(kind, f"{kind}-{number}")

    def _round(self, kind: str, name: str) -> Iterator[str]:
        twin, experiment = self._twin(kind), f"{self._scratch.name}-{name}"
        words = [*_KINDS[kind], f"tracking.experiment={experiment}"]
        subject = Subject(words, self._root / name, self._scratch)
        print(f"\n{subject.store.path}")
        if self._uri:  # In the environment, where a resume finds its credentials.
            os.environ["MLFLOW_TRACKING_URI"] = self._uri
        yield from self.killer.play(subject, sum(len(run.history()) for run in runs_of(twin)))
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        if len(folders := subject.store.top_level()) != 1:
            yield f"{subject.store.path} has {len(folders)} runs or sweeps"
            return
        yield from differences(folders[0], twin)
        client = connect(Target.of(subject.store.path, self._uri))
        found = client.get_experiment_by_name(experiment)
        shown = client.search_runs([found.experiment_id]) if found else []
        yield from mlflow_faults(client, shown, folders)

    def _twin(self, kind: str) -> Stored:
        if kind not in self._twins:
            twin = Subject(_KINDS[kind], self._scratch / f"twin-{kind}", self._scratch)
            began = time.monotonic()
            twin.launch()
            twin.wait_for(twin.epochs)
            self.killer.start_seconds = time.monotonic() - began
            if twin.wait_for_end():
                raise Stuck(f"the undisturbed {kind} failed: see {twin.log}")
            self._twins[kind] = twin.folder
        return self._twins[kind]


def _report(killer: Killer, seconds: float) -> None:
    print(f"\n{killer.done.total()} kills in {seconds:.0f} s.")
    for position in range(2):
        counts = Counter(kill[position] for kill in killer.done.elements())
        print("  " + ", ".join(f"{name} {count}" for name, count in counts.most_common()))
    print(f"  The slowest driver to stop took {killer.slowest_stop:.1f} s.")


def main() -> int:
    parser = argparse.ArgumentParser("scripts/random-kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--output-dir", help="a folder or s3:// address; what it gets is kept")
    parser.add_argument("--tracking-uri", help="in place of the default SQLite store")
    options = parser.parse_args()
    if options.kills < 1:
        parser.error("--kills: should be at least 1")
    sys.stdout.reconfigure(line_buffering=True)
    adopt_orphans()
    scratch = Path(tempfile.mkdtemp(prefix="kills-"))
    os.environ["ORCHESTRATOR_CACHE"] = str(scratch / "cache")
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
        os.environ.pop(name, None)
    campaign, faults, began = Campaign(options, scratch), 0, time.monotonic()
    try:
        for fault in campaign.faults():
            faults += 1
            print(f"FAULT: {fault}")
    except Stuck as error:
        faults += 1
        print(f"FAULT: {error}")
    finally:
        list(Strays(grace_seconds=0).wait_for_all())
    _report(campaign.killer, time.monotonic() - began)
    if faults:
        print(f"{faults} fault(s). The logs are in {scratch}")
        return 1
    print("The same weights, each epoch once in the folders and in MLflow, and no process left.")
    shutil.rmtree(scratch)
    return 0


if __name__ == "__main__":
    sys.exit(main())
