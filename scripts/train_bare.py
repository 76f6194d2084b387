"""Trains from a resolved config with no Ray, MLflow or Hydra, for profiling on a bare machine.

    orchestrator +exp=cifar_resnet data.path=DIR --cfg job --resolve > config.yaml
    python scripts/train_bare.py config.yaml

It needs torch, numpy, pydantic, psutil, safetensors and PyYAML, and writes an ordinary run folder.
"""

import json
import os
import sys
import time
from pathlib import Path

import yaml

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from orchestrator.config.trial import with_absolute_paths
from orchestrator.errors import BadInput
from orchestrator.launch.resources import choose_allocation, this_machine
from orchestrator.launch.worker import work
from orchestrator.run.events import Assignment, EpochSaved, Job
from orchestrator.run.stored import StoredRun
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.folders import Provenance, new_id
from orchestrator.store.lookup import Store
from orchestrator.store.runs import RunFolder, RunRecord
from orchestrator.trainables import parse_config, trainable_of


def main(path: Path) -> int:
    config = parse_config(with_absolute_paths(yaml.safe_load(path.read_bytes()), os.getcwd()))
    start = Checkpoint.open(Path(config.reload)) if config.reload else None
    fingerprint = trainable_of(config).check(config, start).fingerprint
    allocation = choose_allocation(config, [this_machine()])
    record = RunRecord(
        id=new_id(),
        name=config.name,
        created=time.time(),
        config=config.to_tree(),
        provenance=Provenance(command=" ".join(sys.argv)),
        threads=allocation.threads,
        data_fingerprint=fingerprint,
    )
    folder = RunFolder.create(Store(Path(config.output_dir)).runs_path, record, {}, start)
    with folder.owned():
        job = Job((Assignment(folder, config.to_tree()),))
        for event in work(job, allocation.resources):
            if isinstance(event, EpochSaved):
                print(json.dumps(event.line), flush=True)
    run = StoredRun.read(folder)
    ending = (
        run.outcome.model_dump(include={"status", "reason", "traceback"}) if run.outcome else {}
    )
    print(json.dumps({"dir": str(folder.path), **ending, "metrics": run.metrics}))
    return int(run.outcome is None or run.broken)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        sys.exit(main(Path(sys.argv[1])))
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
