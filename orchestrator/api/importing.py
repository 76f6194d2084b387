"""`import`: another tool's model file as an ordinary checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from orchestrator.api.destinations import free_destination
from orchestrator.api.request import Request
from orchestrator.api.training import validated
from orchestrator.config.composer import OPERATIONAL_KEYS
from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import DataInfo
from orchestrator.data.none import NoData
from orchestrator.data.preprocessing import Standardise
from orchestrator.errors import BadInput
from orchestrator.importers import progressive_gan
from orchestrator.importers.class_lists import read_class_list
from orchestrator.importers.formats import importer_for, model_file
from orchestrator.importers.imported import Model, Source
from orchestrator.nets.network import ModelConfig, Network
from orchestrator.nets.shapes import Shape, describe, shape_to_json
from orchestrator.run.code import activate_for_new
from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.store.files import staged_folder
from orchestrator.surgery.specs import model_of, spec_of
from orchestrator.trainables.builtin.reloading import require_fit
from orchestrator.trees import Tree
from orchestrator.usercode.trust import vouch_for


@dataclass(frozen=True)
class ImportResult:
    format: str
    # By name. The first lies in the output folder itself, and each other in a folder inside it.
    networks: dict[str, tuple[Path, Network]]
    warnings: list[str]
    # Whether inputs go into the network as they are.
    raw_inputs: bool


def import_model(
    path: Path,
    output: Path,
    request: Request | None = None,
    *,
    input_shape: "Shape | None" = None,
    classes: Path | None = None,
    standardise: bool = False,
    lod: float | None = None,
) -> ImportResult:
    """The request's overrides can name the model's data and, for bare weights, its spec."""
    request, path = request or Request(), model_file(path.expanduser())
    output, importer = free_destination(output, folder=True), importer_for(path)
    if lod is not None and importer is not progressive_gan.IMPORTER:
        raise BadInput(f"--lod: only a Progressive GAN has one, and {path} is {importer.name}.")
    names = read_class_list(classes) if classes else None

    config = _config(request, {})
    code = activate_for_new([config.to_tree()])
    data = _named_data(config, standardise) if standardise or input_shape is None else None
    if data and input_shape not in (None, data.shape):
        raise BadInput(f"--input-shape: leave it out. The data's is {describe(data.shape)}.")
    source = Source(
        path,
        path.read_bytes(),
        input_shape=data.shape if data else input_shape,
        layers=spec_of(config.model.to_tree()) if _overrides(request, "exp", "model") else None,
        auto_size=len(names) if names else config.task.auto_size(data) if data else None,
        lod=lod,
    )
    imported = importer.read(source)
    tree = _config(request, imported.settings).to_tree()
    tree = {key: value for key, value in tree.items() if key not in OPERATIONAL_KEYS}

    networks: dict[str, tuple[Path, Network]] = {}
    with staged_folder(output) as aside:
        for name, model in imported.models.items():
            network, inside = _built(model, path), name * bool(networks)
            if not networks and source.input_shape not in (None, model.input_shape):
                raise BadInput(f"{path} takes inputs shaped {describe(model.input_shape)}.")
            manifest = Manifest(
                config={**tree, "model": model_of(model.layers.spec)},
                data=_description(network, data, names).to_tree(),
                auto_size=model.auto_size,
                code=code.to_tree() if code else None,
            )
            saved = Checkpoint.save(aside / inside, manifest, model.layers.weights)
            require_fit(network.module, saved)
            networks[name] = (output / inside, network)
    if code:
        vouch_for(output, code)
    raw = data is None or data.preprocessing == Standardise()
    return ImportResult(importer.name, networks, imported.warnings, raw)


def _config(request: Request, settings: Tree) -> RunConfig:
    """An experiment is taken whole, since it may leave its data and more to the defaults."""
    tree = request.single_tree()
    if not _overrides(request, "exp"):
        base = {"name": "imported", "data": {"name": "none"}, **settings}
        tree = request.composer.compose(request.fixed, base)
    return cast(RunConfig, validated(tree))


def _overrides(request: Request, *sections: str) -> bool:
    return any(override.key.split(".")[0] in sections for override in request.overrides)


def _named_data(config: RunConfig, standardise: bool) -> DataInfo | None:
    if isinstance(config.data, NoData):
        if standardise or config.data.path:
            key = "--standardise" if standardise else "data.path"
            raise BadInput(f"{key}: name the data too, with data=NAME or +exp=NAME.")
        return None
    info = config.data.load().info
    # Any other preprocessing, such as a vocabulary, is what makes the inputs numbers at all.
    if standardise or not isinstance(info.preprocessing, Standardise):
        return info
    return info.model_copy(update={"preprocessing": Standardise()})


def _built(model: Model, path: Path) -> Network:
    try:
        spec = ModelConfig.parse(model_of(model.layers.spec), "model")
        return spec.build(model.input_shape, model.auto_size)
    except BadInput as error:
        raise BadInput(f"{path} holds layers that do not fit together. {error}") from None


def _description(network: Network, data: DataInfo | None, names: list[str] | None) -> DataInfo:
    if names and network.output_shape != (len(names),):
        raise BadInput(
            f"--classes: the list has {len(names)} names, but the network's output is "
            f"{describe(network.output_shape)}."
        )
    info = data or DataInfo(input_shape=shape_to_json(network.input_shape))
    scores_them = info.classes and network.output_shape == (len(info.classes),)
    return info.model_copy(update={"classes": names or (info.classes if scores_them else None)})
