"""Settles which pretrained model a new run means, so that it means the same one for ever."""

import os

from orchestrator.errors import BadInput
from orchestrator.pretrained.loading import load_config
from orchestrator.pretrained.source import CONFIG, Source, digest, require_extra
from orchestrator.trees import Tree


def pinned(tree: Tree) -> Tree:
    """The config with its pretrained model named by commit and hash. It may download the model.

    The data is told the same, since the model decides how its inputs are prepared.
    """
    model, data = tree["model"], tree.get("data")
    if "layers" in model or not (isinstance(data, dict) and "model" in data):
        raise BadInput(
            "model.hub: a pretrained model needs data that is prepared for it. Start from "
            "+exp=finetune_text, +exp=finetune_images or +exp=finetune_lm, and keep its data group."
        )
    if model["hub"] in (None, ""):
        raise BadInput(
            "model.hub: give a Hugging Face model's name or folder, such as "
            "sentence-transformers/all-MiniLM-L6-v2, microsoft/resnet-50 or distilbert/distilgpt2."
        )
    given = {key: model[key] for key in Source.model_fields if key in model}
    if data.get("download") is False:
        given["download"] = False
    source = Source.parse(given, "model")
    # Nothing is looked for once there is a hash: a checkpoint may hold all that is needed.
    settled = (source if source.sha256 else _pin(source)).to_tree()
    return tree | {"model": model | settled, "data": data | {"model": settled}}


def _pin(source: Source) -> Source:
    require_extra()
    local = os.path.isabs(source.hub)
    if local and source.revision:
        raise BadInput(f"model.revision: the folder {source.hub} has none. Leave the key out.")
    folder = source.folder()
    # The hub's cache names a snapshot's folder after its commit.
    pin = {"revision": None if local else folder.name, "sha256": digest(folder)}
    if b"auto_map" in (folder / CONFIG).read_bytes():
        load_config(folder, source.hub, new_run=True)
    return source.model_copy(update=pin)
