"""What a worker does with a job."""

import socket
from collections.abc import Iterator
from functools import cache

from orchestrator.engines.hardware import claimed
from orchestrator.trial.events import Event, Job, Notice, Share
from orchestrator.trial.fused import train_fused
from orchestrator.trial.run import train_run


def work(job: Job, share: Share) -> Iterator[Event]:
    gpus = share.gpus if share.workers == 1 else 0
    with claimed(share.threads, gpus) as device:
        if gpus and device.type == "cpu":
            yield from _no_cuda()
        if job.fused and share.workers == 1 and (yield from train_fused(job, device)):
            return
        for run in job.runs:
            yield from train_run(run, device, share, job.until_epoch)


@cache
def _no_cuda() -> Iterator[Notice]:
    """Cached, so that it is used up after a worker's first trial."""
    yield Notice(
        f"A worker on {socket.gethostname()} was given a GPU, but its PyTorch finds no CUDA "
        "device, so it trains on the CPU."
    )
