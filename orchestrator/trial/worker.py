"""What a worker does with a job."""

from collections.abc import Iterator

from orchestrator.training.hardware import claim
from orchestrator.trial.events import Event, Job, Share
from orchestrator.trial.fused import train_fused
from orchestrator.trial.run import train_run


def work(job: Job, share: Share) -> Iterator[Event]:
    device = claim(share.threads, share.gpus > 0 and share.workers == 1)
    if job.fused and (yield from train_fused(job, device)):
        return
    for run in job.runs:
        yield from train_run(run, device, job.until_epoch)
