"""What `reload=` and `eval` take from a checkpoint: its weights, and its view of the data."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import DataInfo, Dataset, Origin
from orchestrator.data.remarks import tell
from orchestrator.errors import BadInput
from orchestrator.nets.extra_state import PACKED
from orchestrator.nets.fitted import completed
from orchestrator.nets.growing import growing
from orchestrator.nets.network import ModelConfig
from orchestrator.nets.shapes import describe
from orchestrator.optim.selection import any_matches, listed, names_by_tensor, require_matches
from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.trees import lookup


@dataclass(frozen=True)
class Reloaded:
    # The model's whole state dict: the checkpoint's values where they were loaded.
    weights: dict[str, Tensor]
    loaded: list[str]
    # Why, for each weight that keeps its initial value.
    fresh: dict[str, str]
    unused: list[str]

    def __str__(self) -> str:
        lines = [f"Loaded: {listed(self.loaded)}"]
        if self.fresh:
            lines += ["Not loaded: " + listed([f"{n} ({why})" for n, why in self.fresh.items()])]
        if self.unused:
            lines += [f"Saved, but not in this model: {listed(self.unused)}"]
        return "\n".join(lines)


def require_fit(model: nn.Module, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The checkpoint's weights, if they are exactly the model's."""
    weights = completed(model, checkpoint.weights())
    if differences := _differences(model, weights):
        raise _misfit(checkpoint, differences)
    return weights


def reloaded(model: nn.Module, checkpoint: Checkpoint, config: RunConfig) -> Reloaded:
    """For training, every layer that fits by name and shape. For evaluation, all or nothing."""
    saved = completed(model, checkpoint.weights())
    own, reinit = model.state_dict(), config.train.reinit
    require_matches(own, reinit, "train.reinit")
    differences = _differences(model, saved)
    # Half of a layer, such as the bias of a weight whose inputs changed, would mean nothing.
    misfits = {_layer(name) for name in differences if name in saved and name in own} - {""}
    tied = names_by_tensor(model.named_parameters(remove_duplicate=False)).values()
    aliases = {name: names for names in tied for name in names}
    fresh = {}
    for name in own:
        if any_matches(aliases.get(name, [name]), reinit):
            fresh[name] = "train.reinit"
        elif name in differences or _layer(name) in misfits:
            fresh[name] = differences.get(name, "its layer changed")
    loaded = [name for name in own if name not in fresh]
    if differences and (config.eval_only or not loaded):
        raise _misfit(checkpoint, differences)
    weights = {name: own[name] if name in fresh else saved[name] for name in own}
    # A tied weight that is loaded under one name must not be reset under another.
    weights |= {a: saved[n] for n in loaded for a in aliases.get(n, ()) if a in fresh}
    return Reloaded(weights, loaded, fresh, [name for name in saved if name not in own])


def describe_reload(model: nn.Module, start: Checkpoint | None, config: RunConfig) -> str | None:
    """What was loaded and what was not, unless it was everything."""
    if start is None or config.eval_only:
        return None
    result = reloaded(model, start, config)
    return str(result) if result.fresh or result.unused else None


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _differences(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, str]:
    saved = {name: describe(tuple(tensor.shape)) for name, tensor in weights.items()}
    needed = {name: describe(tuple(tensor.shape)) for name, tensor in model.state_dict().items()}
    return {
        name: f"{saved.get(name, 'absent')} saved, {needed.get(name, 'absent')} here"
        for name in saved | needed
        if saved.get(name) != needed.get(name)
        and not (name in saved and name in needed and _may_grow(model, name))
    }


def _may_grow(model: nn.Module, name: str) -> bool:
    return name.endswith(PACKED) or name.startswith(tuple(growing(model)))


def _misfit(checkpoint: Checkpoint, differences: dict[str, str]) -> BadInput:
    lines = [f"  {name}: {difference}" for name, difference in differences.items()]
    return BadInput(
        f"reload: the weights in {checkpoint.path} do not fit model.layers on this data:\n"
        + "\n".join(lines[:10])
    )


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
