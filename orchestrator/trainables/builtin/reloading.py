"""What `reload=` and `eval` take from a checkpoint: its weights, and its view of the data."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import DataInfo, Dataset, Origin
from orchestrator.data.overlap import (
    TrainedOn,
    has_learnt_validation,
    require_apart,
    require_unseen,
)
from orchestrator.data.remarks import ALL_WRONG, tell
from orchestrator.errors import BadInput
from orchestrator.nets.extra_state import PACKED
from orchestrator.nets.fitted import completed
from orchestrator.nets.growing import growing
from orchestrator.nets.network import ModelConfig
from orchestrator.nets.shapes import describe
from orchestrator.optim.selection import any_matches, listed, names_by_tensor, require_matches
from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.trees import Tree, lookup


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
    now = TrainedOn.of(data.to_tree(), dataset.fingerprint, all_data=False)
    return _to_score(dataset, saved, any(run.is_same_data(now) for run in trained_on(saved)))


def trained_on(saved: Manifest) -> list[TrainedOn]:
    """An imported model's data is unknown, and format 1 tells only of its last run."""
    if saved.trained_on or not saved.data_fingerprint:
        return [TrainedOn.parse(run, "trained_on") for run in saved.trained_on]
    all_data = lookup(saved.config, "train.all_data") is True
    return [TrainedOn.of(saved.config.get("data") or {}, saved.data_fingerprint, all_data)]


def will_be_trained_on(config: RunConfig, dataset: Dataset, start: Checkpoint | None) -> list[Tree]:
    earlier = trained_on(start.manifest) if start else []
    now = TrainedOn.of(
        config.data.to_tree(), dataset.fingerprint, not config.validates, dataset.train
    )
    return [run.to_tree() for run in (earlier if now in earlier else [*earlier, now])]


def scores_validation(config: RunConfig, dataset: Dataset, start: Checkpoint | None) -> bool:
    """`eval` leaves out a validation split that the model has been trained on."""
    if config.eval_only and start:
        earlier = trained_on(start.manifest)
        return not has_learnt_validation(earlier, config.data, dataset.fingerprint)
    return config.validates


def require_honest_scores(config: RunConfig, dataset: Dataset, start: Checkpoint | None) -> None:
    if start and config.eval_only and dataset.fingerprint != start.manifest.data_fingerprint:
        _require_all_scored(dataset)
    if config.data.allow_overlap:
        return
    validates = scores_validation(config, dataset, start)
    if start:
        saved, earlier = start.manifest, trained_on(start.manifest)
        require_unseen(earlier, config.data, dataset, validates)
        # With the same options, another fingerprint means other files, and so another split.
        changed = dataset.fingerprint != saved.data_fingerprint
        unknown = changed and earlier and not earlier[-1].sample
        # A text's end stays new to the weights as it grows.
        drawn_anew = validates and "val" in dataset.held_out and not dataset.val.is_running_text
        at_risk = drawn_anew or (config.eval_only and dataset.test is None)
        if unknown and at_risk and config.data.to_tree() == saved.config.get("data"):
            raise BadInput(
                "data.path: the data has changed since the model was trained on it, so which "
                "examples are new is unknown. Give those alone as data.path. "
                "data.allow_overlap=true scores the validation split anyway."
            )
    if not config.eval_only:
        require_apart(config.data, dataset, validates)


def _require_all_scored(dataset: Dataset) -> None:
    """A stored run keeps its rules for its own data. Other data gets a new score."""
    if doubt := next((doubt for doubt in dataset.doubts if doubt.endswith(ALL_WRONG)), None):
        raise BadInput(f"data.test_path: {doubt} Correct their classes, or take them out.")


def _to_score(dataset: Dataset, saved: Manifest, same_data: bool) -> Dataset:
    """Data that the model never trained on is all test data, unless it has a test part."""
    if dataset.fingerprint == saved.data_fingerprint:
        return dataset
    # A worker reuses a dataset by its fingerprint, and one for training would differ from this.
    dataset = replace(dataset, fingerprint=f"{dataset.fingerprint}-eval")
    if dataset.test is not None:
        return dataset
    if same_data:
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
