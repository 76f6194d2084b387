"""The data of a run that starts from a checkpoint: `reload=` and `eval`."""

from dataclasses import replace

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import DataInfo, Dataset, Origin
from orchestrator.data.remarks import tell
from orchestrator.errors import BadInput
from orchestrator.nets.network import ModelConfig
from orchestrator.nets.shapes import describe
from orchestrator.store.checkpoints import Manifest
from orchestrator.trees import lookup


def load_for_checkpoint(config: RunConfig, saved: Manifest, info: DataInfo) -> Dataset:
    data, options = config.data, saved.config.get("data") or {}
    # Once saved, data.task no longer follows task.name.
    before = lookup(saved.config, "task.name")
    if config.task.name == "auto" != before and getattr(data, "task", None) == before:
        raise BadInput(f"data.task: it is still {before}. With task=auto, add data.task=auto.")
    if not config.eval_only:
        return data.load_for(Origin(info, options, evaluating=False))
    dataset = data.load_for(Origin(_with_positions(info, saved), options, evaluating=True))
    _require_same_kind(dataset.info, info)
    # Without a path, any option may be what locates the data.
    same_place = data.path == options.get("path") if data.path else data.to_tree() == options
    return _to_score(dataset, saved, same_place)


def _to_score(dataset: Dataset, saved: Manifest, same_place: bool) -> Dataset:
    """Data that the model never trained on is all test data, unless it has a test part."""
    if dataset.fingerprint == saved.data_fingerprint:
        return dataset
    # A worker reuses a dataset by its fingerprint, and one for training would differ from this.
    dataset = replace(dataset, fingerprint=f"{dataset.fingerprint}-eval")
    if dataset.test is not None:
        return dataset
    if saved.data_fingerprint and same_place:
        remark = "The data is where the model's training data was, so only its val split is scored."
        tell(dataset.fingerprint, remark)
        return dataset
    whole = dataset.train.joined(dataset.val)
    return replace(dataset, val=whole, test=whole)


def _with_positions(info: DataInfo, saved: Manifest) -> DataInfo:
    """An imported model without class names knows its outputs by number."""
    if info.classes or info.preprocessing.label or saved.data_fingerprint:
        return info
    outputs = saved.auto_size
    if not saved.code:
        spec = ModelConfig.parse(saved.config.get("model"), "reload: model")
        shape = spec.build(info.shape, saved.auto_size).output_shape
        outputs = shape[0] if isinstance(shape, tuple) and len(shape) == 1 else None
    if not outputs or outputs == 1:
        return info
    return info.model_copy(update={"classes": [str(number) for number in range(outputs)]})


def _require_same_kind(found: DataInfo, fitted: DataInfo) -> None:
    if found.shape != fitted.shape:
        raise BadInput(
            f"data: its examples are {describe(found.shape)}, but the model was made for "
            f"{describe(fitted.shape)}. Evaluate it on data of that shape."
        )
    if found.classes and fitted.classes and found.classes != fitted.classes:
        unknown = [name for name in found.classes if name not in fitted.classes]
        raise BadInput(
            f"data: the model does not know the class(es) {', '.join(unknown[:10])}. "
            f"Its own begin with {', '.join(fitted.classes[:10])}."
        )
