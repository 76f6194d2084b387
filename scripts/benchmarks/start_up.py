"""How long the quick commands take, against importing PyTorch and against a plain script."""

import argparse
import subprocess
import sys
import tempfile

from peers.harness import ORCHESTRATOR, alternate, median_seconds, peer, print_table

from orchestrator.tracking.connection import connect
from orchestrator.tracking.target import Target

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=5)
options = parser.parse_args()

with tempfile.TemporaryDirectory() as trained:
    local = [*ORCHESTRATOR, "+exp=digits", "launcher=local"]
    subprocess.run([*local, f"output_dir={trained}"], check=True, capture_output=True)
    results = alternate(
        {
            "`import torch`": [sys.executable, "-c", "import torch"],
            "`--help`": [*ORCHESTRATOR, "--help"],
            "`check +exp=digits`": [*ORCHESTRATOR, "check", "+exp=digits"],
            "`eval last`": [*ORCHESTRATOR, "eval", "last", f"output_dir={trained}"],
            "The training of `digits` as a plain script": peer("one_training"),
            "`+exp=digits launcher=local`": local,
            "`+exp=digits`": [*ORCHESTRATOR, "+exp=digits"],
        },
        options.rounds,
        lambda place: connect(Target(place / "outputs")),
    )
seconds = {name: median_seconds(runs) for name, runs in results.items()}
print_table(
    ["Command", "Seconds", "Against `import torch`"],
    [[name, f"{s:.2f}", f"{s / seconds['`import torch`']:.2f}x"] for name, s in seconds.items()],
)
