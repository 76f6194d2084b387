"""No architecture loses a pretrained weight when it gets a new head."""

import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

from orchestrator.errors import BadInput
from orchestrator.pretrained.base import (
    Head,
    head_layers,
    load_base,
    reset_head,
    shared_base,
    untrained_base,
)
from tests.support import weights

CLASSIFIERS = {
    "text": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "images": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
_TINY = {
    32: "hidden_size d_model n_embd dim emb_dim embedding_size d_embed pooler_hidden_size "
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff dff "
    "encoder_ffn_dim decoder_ffn_dim d_inner hidden_dim word_embed_proj_dim entity_vocab_size "
    "vocab_size vocab_size_per_layer_input num_hash_buckets d_latents attention_hidden_size",
    16: "head_dim d_head",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts n_mamba_heads",
    1: "pad_token_id bos_token_id eos_token_id",
}
# Their defaults do not fit together, or not with those sizes.
_OPTIONS = {
    "reformer": {"axial_pos_embds": False},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
}
_REFUSED = {"perceiver", "shieldgemma2"}
_NEED_OTHER_LIBRARIES = {"layoutlmv2", "dinat", "timm_wrapper"}


def shrunk(config):
    """The number of layers stays, since many other settings depend on it."""
    held = vars(config)
    for size, keys in _TINY.items():
        given = (key for key in keys.split() if isinstance(held.get(key, ""), int | None))
        held |= dict.fromkeys(given, size)
    for value in held.values():
        if isinstance(value, transformers.PreTrainedConfig):
            shrunk(value)
    return config


@pytest.mark.long
@pytest.mark.parametrize(
    ("job", "kind"), [(job, kind) for job, kinds in CLASSIFIERS.items() for kind in kinds]
)
def test_a_classifier_keeps_its_weights_or_is_refused(tmp_path, job, kind):
    head, folder = Head(job, 3), tmp_path / "model"
    config = transformers.AutoConfig.for_model(kind, **_OPTIONS.get(kind, {}))
    shrunk(config).save_pretrained(folder)
    if kind in _REFUSED | _NEED_OTHER_LIBRARIES:
        words = "head cannot be told" if kind in _REFUSED else "requires the"
        with pytest.raises(BadInput, match=f"{kind}.*{words}"), torch.device("meta"):
            untrained_base(folder, kind, head, torch.float32)
        return
    with torch.device("meta"):
        original = untrained_base(folder, kind, head, torch.float32).model
    assert original.num_parameters() < 7e7
    original.to_empty(device="cpu").tie_weights()
    for number, weight in enumerate(original.state_dict().values(), 2):
        weight.fill_(number)
    original.save_pretrained(folder)
    model = load_base(folder, kind, head, torch.float32).twin()
    reset_head(model, 3)
    changed = {
        name.rpartition(".")[0]
        for name, weight in model.named_parameters()
        if not torch.equal(weight, original.get_parameter(name))
    }
    shutil.rmtree(folder)
    assert changed == head_layers(model).keys()
    own = "classif|score|pooler|^(dist_)?head|summary|logits_proj|^dense$|^fc"
    assert all(re.search(own, name) and name.count(".") < 3 for name in changed), changed


def test_only_the_classifier_of_a_clip_is_new(cli, images, tmp_path):
    config = transformers.CLIPConfig(vision_config={"image_size": 16, "patch_size": 8})
    transformers.CLIPModel(shrunk(config)).save_pretrained("clip")
    processor = transformers.CLIPImageProcessorPil(size=16, crop_size=16)
    processor.save_pretrained("clip")
    saved = weights(cli.ok(*images, "model.hub=clip", "train.epochs=1", "optim.lr=0"))
    before = load_file("clip/model.safetensors")
    new = {name for name in saved if name not in before or not saved[name].equal(before[name])}
    assert new == {"classifier.weight", "classifier.bias"}


def test_a_weight_that_is_changed_in_loading_is_refused(cli, text, monkeypatch):
    load = transformers.BertForSequenceClassification.from_pretrained

    def spoiling(*arguments, **options):
        model, report = load(*arguments, **options)
        model.bert.embeddings.word_embeddings.weight.data = torch.zeros(15, 32)
        return model, report

    monkeypatch.setattr(transformers.BertForSequenceClassification, "from_pretrained", spoiling)
    shared_base.cache_clear()
    assert "word_embeddings.weight is NaN or differs" in cli.refused("check", *text)
