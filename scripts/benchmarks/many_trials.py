"""How long `runs` and `show` take among many stored trials. They are copies of one real sweep."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from peers.harness import ORCHESTRATOR, alternate, median_seconds, print_table

from orchestrator.store.folders import new_id

PER_SWEEP = 100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=10_000)
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()


def copy_records(sweep):
    """Under new ids, and without the checkpoints, which neither verb reads."""
    folder = Path(sweep["dir"])
    ids = {old: new_id() for old in (folder.name, *(trial["run"] for trial in sweep["trials"]))}
    for place in (folder, *(Path(trial["dir"]) for trial in sweep["trials"])):
        target = folder.parent.joinpath(
            *(ids.get(p, p) for p in place.relative_to(folder.parent).parts)
        )
        target.mkdir(parents=True)
        for file in place.glob("*.json*"):
            text = file.read_text()
            for old in ids if place == folder else (folder.name, place.name):
                text = text.replace(old, ids[old])
            (target / file.name).write_text(text)


with tempfile.TemporaryDirectory() as store:
    where = f"output_dir={store}"
    words = ["-m", "+exp=digits", "launcher=local", "train.epochs=5", "data.limit=64", where]
    words += ["optim.lr=interval(0.01,0.1)", f"sweep.trials={PER_SWEEP}", "--json"]
    sweep = json.loads(
        subprocess.run([*ORCHESTRATOR, *words], check=True, capture_output=True).stdout
    )
    for _ in range(options.trials // PER_SWEEP - 1):
        copy_records(sweep)
    name, trial = Path(sweep["dir"]).name, sweep["trials"][0]["run"]
    commands = {
        "`runs`": ["runs"],
        "`runs SWEEP`": ["runs", name],
        "`runs --where 'val_err1<30'`": ["runs", "--where", "val_err1<30"],
        "`show SWEEP`": ["show", name],
        "`show TRIAL`": ["show", trial],
    }
    results = alternate(
        {k: [*ORCHESTRATOR, *v, where] for k, v in commands.items()}, options.rounds
    )
print_table(
    [f"Among {options.trials:,} trials", "Seconds"],
    [[name, f"{median_seconds(runs):.2f}"] for name, runs in results.items()],
)
