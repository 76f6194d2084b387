"""What NVML has told of a run's cards."""

from orchestrator.store.records import Part, Record


class GpuSample(Part):
    """Of the whole cards, whoever used them."""

    time: float
    # The share of the time in which a kernel ran.
    busy: float
    used: int


class GpuUse(Record):
    FILE = "gpu.json"
    IF_LOST = "The run's use of its GPU is no longer known."

    # The most bytes that its own processes held, or its part of the cards' if NVML could not tell
    # which those were.
    peak: int = 0
    points: list[GpuSample] = []
