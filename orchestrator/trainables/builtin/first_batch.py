"""Runs the user's model, loss and metrics on a few examples, before anything starts."""

import math
from itertools import islice

import torch
from torch import nn

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Batch, Dataset
from orchestrator.data.remarks import tell
from orchestrator.errors import BadInput, UserCodeError
from orchestrator.tasks.own import MeasuredTask, OwnMeter
from orchestrator.tasks.task import Task
from orchestrator.usercode.tracebacks import user_errors

_CPU = torch.device("cpu")
_EXAMPLES_TO_COMPARE = 32


def try_first_batch(config: RunConfig, model: nn.Module, dataset: Dataset) -> None:
    if unused := vars(model).get("unused_inputs"):
        remark = f"model: its forward() has no parameter for {unused}, so it never gets them."
        tell(dataset.fingerprint, remark)
    with user_errors("task: a first batch"), torch.no_grad():
        task = config.task.for_data(dataset)
        meter = task.start(model.eval(), training=False)
        meter.step(batch := next(dataset.val.eval_batches(2, _CPU)))
    if isinstance(meter, OwnMeter) and isinstance(task, MeasuredTask):
        if config.checkpoint.every_minutes and not config.eval_only:
            meter.state_dict()  # Refuses a loss or a metric that cannot be saved.
        # In training, only metrics keep outputs.
        in_training = meter.functions.keys() - {"loss"} and not config.eval_only
        splits = [dataset.val, dataset.test, dataset.train if in_training else None]
        most = max(len(split) for split in splits if split is not None)
        if (needed := meter.kept_megabytes / batch.size * most) > task.max_kept_mb:
            raise BadInput(
                f"task.max_kept_mb: {' and '.join(meter.functions)} must get a whole split's "
                f"outputs and targets at once, which take about {math.ceil(needed):,} MB. Raise "
                "it, or give a metric as a class with update() and compute()."
            )
        _try_functions(meter, task, model, dataset, config.train.eval_batch_size)
        if meter.takes_the_models_loss and _depends_on_batches(task, model, dataset):
            raise BadInput(
                "task.loss: the loss that the model returns is no plain mean, so its value and its "
                "gradient would depend on the batch size. Give it as task.loss, which gets whole "
                "splits."
            )


@torch.no_grad()
def _depends_on_batches(task: Task, model: nn.Module, dataset: Dataset) -> bool:
    """As a loss with class weights does. What it divides by cannot be known from outside."""
    split = dataset.val if len(dataset.val) >= _EXAMPLES_TO_COMPARE else dataset.train
    # Whole multiples, since a last batch of one example joins the batch before it.
    examples = min(len(split) - 2, _EXAMPLES_TO_COMPARE) // 2 * 2
    classes = len(dataset.info.classes or ())

    def loss(batch_size: int) -> float:
        meter = task.start(model, training=False)
        assert isinstance(meter, OwnMeter)
        batches = islice(split.eval_batches(batch_size, _CPU), examples // batch_size)
        for number, (inputs, targets) in enumerate(batches):
            if classes and torch.is_tensor(targets) and targets.dim() == 1:
                # A rare class would not be among so few, so each pair is given a class in turn.
                places = number * batch_size + torch.arange(len(targets))
                targets = (-(places // 2) % classes).to(targets.dtype)
            meter.step(Batch(inputs, targets))
        return meter.loss

    if examples < 4:
        return False
    with user_errors("task: a first batch"):
        whole, again, apart = loss(examples), loss(examples), loss(2)
    # A loss that draws random numbers differs anyway.
    return whole == again and not math.isclose(whole, apart, rel_tol=1e-3)


@torch.no_grad()
def _try_functions(
    meter: OwnMeter, task: Task, model: nn.Module, dataset: Dataset, batch_size: int
) -> None:
    try:
        with user_errors("task: a first batch"):
            meter.of_functions()
    except UserCodeError:
        # A function may rightly refuse two examples, such as an area under a curve with one class.
        with user_errors("task: the validation split"):
            whole = task.start(model, training=False)
            for batch in dataset.val.eval_batches(batch_size, _CPU):
                whole.step(batch)
            whole.result()
