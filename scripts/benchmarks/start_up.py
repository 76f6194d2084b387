"""How long the quick commands take, against importing PyTorch."""

import sys

from peers.harness import ORCHESTRATOR, alternate, median_seconds, print_table

results = alternate(
    {
        "`import torch`": [sys.executable, "-c", "import torch"],
        "`check +exp=digits`": [*ORCHESTRATOR, "check", "+exp=digits"],
        "`--help`": [*ORCHESTRATOR, "--help"],
    },
    rounds=5,
)
seconds = {name: median_seconds(runs) for name, runs in results.items()}
print_table(
    ["Command", "Seconds", "Against `import torch`"],
    [[name, f"{s:.2f}", f"{s / seconds['`import torch`']:.2f}x"] for name, s in seconds.items()],
)
