"""What a resume with another length does to the learning rate."""

from collections.abc import Iterator

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Split
from orchestrator.errors import BadInput
from orchestrator.run.stored import StoredRun
from orchestrator.store.runs import steps_done
from orchestrator.training.engine import TrainConfig
from orchestrator.training.timeline import Timeline
from orchestrator.usercode.tracebacks import user_errors


def what_extension_does(run: StoredRun, config: RunConfig, split: Split) -> Iterator[str]:
    before = Timeline(TrainConfig.parse(run.record.config["train"], "train"), split)
    after, (saved, inside) = Timeline(config.train, split), run.folder.progress()
    reports = len(run.history)
    inside *= saved == reports
    done = steps_done(run.history) or reports * after.steps_per_pass
    step = done + inside
    if config.steps and step > after.steps:
        raise BadInput(f"train.steps: run {run.folder.id} has done {step} steps already.")
    if before.steps == after.steps or done >= after.steps or not step:
        return

    def rate(step: int, over: Timeline) -> float:
        return config.schedule.rates(config.optim.lr, over.steps_per_pass, over.passes)(step)

    old, new = (t.steps if config.steps else t.passes for t in (before, after))
    unit, last = "steps" if config.steps else "epochs", min(before.steps, after.steps) - 1
    with user_errors(f"schedule: laying it over {new} {unit}"):
        rate(after.steps - 1, after)
    if rate(last, before) == rate(last, after):
        yield f"From {old} to {new} {unit}. The rate's schedule does not depend on the length."
    else:
        place = f"as epoch {reports + 1} {'goes on' if inside else 'begins'}"
        yield (
            f"From {old} to {new} {unit}. The {config.schedule.name} schedule is laid over "
            f"all {new}, so the learning rate goes from {rate(step - 1, before):.3g} to "
            f"{rate(step, after):.3g} {f'after step {step}' if config.steps else place}."
        )
