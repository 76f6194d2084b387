"""Datasets: where they come from, how they are split, and how they become batches."""

# Where datasets and their preprocessing register themselves.
PACKAGES = (__name__, *(f"{__name__}.{kind}" for kind in ("images", "tables", "text", "clicks")))
