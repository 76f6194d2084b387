"""Datasets: where they come from, how they are split, and how they become batches."""

# Where datasets and their preprocessing register themselves.
_KINDS = ("images", "tables", "text", "clicks", "pretrained")
PACKAGES = (__name__, *(f"{__name__}.{kind}" for kind in _KINDS))
