import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import orchestrator
from tests.support import weights


@pytest.mark.parametrize(("size", "side"), [("null", 24), (48, 48)])
def test_images_are_prepared_as_the_models_own_processor_does(cli, images, files, size, side):
    images = (*images, f"data.size={size}")
    assert cli.ok("check", *images)["input_shape"] == [3, side, side]
    run = cli.ok(*images, "train.epochs=8", "optim.lr=0.003")
    assert run["metrics"]["val_err1"] == 0
    paths = [files / "images/red/0.png", files / "images/green/11.png"]
    scores = orchestrator.predict("last", paths)

    cli.ok("export", "last", "--format", "hub", "--output", "plain")
    processor = transformers.AutoImageProcessor.from_pretrained("plain", backend="pil")
    model = transformers.AutoModelForImageClassification.from_pretrained("plain")
    found = model(**processor([Image.open(path) for path in paths], return_tensors="pt")).logits
    np.testing.assert_allclose(found.detach(), scores, atol=1e-4)
    assert [model.config.id2label[int(n)] for n in found.argmax(1)] == ["red", "green"]
    assert cli.ok("eval", "last")["metrics"]["val_loss"] == run["metrics"]["val_loss"]


def test_the_head_is_new_even_where_the_old_one_fits(cli, images):
    run = cli.ok(*images, "train.epochs=1", "optim.lr=0")
    assert run["metrics"]["val_loss"] == pytest.approx(np.log(2))


def test_a_frozen_backbone_keeps_its_statistics_and_stays_out_of_the_checkpoint(
    cli, images, models
):
    saved = weights(cli.ok(*images, "train.epochs=1", "train.trainable=classifier"))
    assert not any("convolution" in name for name in saved)
    before = load_file(models / "resnet/model.safetensors")
    after = orchestrator.load_model("last").state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"classifier.1.weight", "classifier.1.bias"}


def test_training_from_scratch_takes_only_the_architecture(cli, images, models):
    saved = weights(cli.ok(*images, "train.epochs=1", "optim.lr=0", "model.pretrained=false"))
    name = "resnet.embedder.embedder.convolution.weight"
    assert not torch.equal(saved[name], load_file(models / "resnet/model.safetensors")[name])
