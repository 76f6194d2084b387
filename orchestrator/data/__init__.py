"""Datasets: where they come from, how they are split, and how they become batches."""

# Where datasets and their preprocessing register themselves.
_HOMES = ("data", "data.images", "data.text", "tables.data", "clicks.data", "pretrained.data")
PACKAGES = tuple(f"orchestrator.{home}" for home in _HOMES)
