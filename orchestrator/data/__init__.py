"""Datasets: where they come from, how they are split, and how they become batches."""

# Where datasets and their preprocessing register themselves.
PACKAGES = ("orchestrator.data", "orchestrator.data.images", "orchestrator.data.text")
