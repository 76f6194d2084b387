import os
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.nets.specs import as_if_trained

SPEC = "model.layers=[{type:fc,nop:4},{type:bn},{type:relu},{type:fc,nop:4},{type:fc,nop:auto}]"
LOCAL = ("launcher=local", "resources.cpus=1")


def own_model():
    layers = {"fc1": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "act": nn.ReLU()}
    layers |= {"fc10": nn.Linear(4, 4), "head": nn.Linear(4, 3)}
    return as_if_trained(nn.Sequential(OrderedDict(layers)))


WRITERS = {
    "zip": torch.save,
    "before zip": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": save_file,
    "wrapped, in a dict": lambda state, path: torch.save(
        {"epoch": 3, "state_dict": {f"_orig_mod.module.{k}": v for k, v in state.items()}}, path
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_weights_with_other_names_land_on_the_spec(cli, writer):
    model, x = own_model(), torch.randn(5, 4)
    WRITERS[writer](model.state_dict(), "weights.any")
    result = cli.ok("import", "weights.any", SPEC, "--input-shape", 4, "--output", "model")
    assert "fc10 as 3" in result["warnings"][0]
    np.save("x.npy", x.numpy())
    cli.ok("predict", "model", "--input", "x.npy", "--output", "y.npy")
    torch.testing.assert_close(torch.from_numpy(np.load("y.npy")), model(x))


def test_the_order_of_like_layers_is_not_taken_from_the_alphabet(cli):
    state = own_model().state_dict()
    save_file({k.replace("fc1.", "stem."): tensor for k, tensor in state.items()}, "w.safetensors")
    words = ("import", "w.safetensors", SPEC, "--input-shape", 4, "--output", "model")
    assert "fc10 and stem have the same shapes" in cli.refused(*words)


@pytest.mark.parametrize(
    ("first", "order", "is_clear"),
    [
        ("stem", "stem norm fc10 head", True),
        ("fc1", "head fc1 fc10 norm", True),
        ("fc1", "fc10 norm fc1 head", False),
        ("stem", "head fc10 stem norm", False),
    ],
)
def test_a_file_that_is_not_in_the_order_of_use_needs_numbers(cli, first, order, is_clear):
    state = {k.replace("fc1.", f"{first}."): v for k, v in own_model().state_dict().items()}
    keys = sorted(state, key=lambda key: order.split().index(key.partition(".")[0]))
    torch.save({key: state[key] for key in keys}, "w.pt")
    words = ("import", "w.pt", SPEC, "--input-shape", 4, "--output", "model")
    if is_clear:
        assert "fc10 as 3" in cli.ok(*words)["warnings"][0]
    else:
        assert f"fc10 and {first} have the same shapes" in cli.refused(*words)


def test_an_experiment_gives_the_spec_the_data_and_if_asked_its_standardisation(cli):
    run = cli.ok("+exp=digits", "train.epochs=1", *LOCAL)
    words = ("import", Path(run["checkpoints"]["best"], "model.safetensors"), "+exp=digits")
    assert cli.ok(*words, "--output", "same", "--standardise")["warnings"] == []
    assert "as they are" in cli(*words, "--output", "raw").out
    losses = [cli.ok("eval", name, *LOCAL)["metrics"]["test_loss"] for name in ("same", "raw")]
    assert losses[0] == pytest.approx(run["metrics"]["test_loss"]) != losses[1]


def test_refusals(cli):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    def refusal(value, *words):
        torch.save(value, "w.pt")
        return cli.refused("import", "w.pt", "--output", "model", *words)

    state = own_model().state_dict()
    assert "+exp=NAME" in refusal(state)
    assert "--input-shape" in refusal(state, "model=mlp")
    assert "only in the file: fc1 (bias 4, weight 4x4)" in refusal(state, "+exp=digits")
    assert "--standardise" in refusal(state, SPEC, "--standardise")
    assert "model.state_dict()" in refusal(own_model(), SPEC)
    assert "mkdir" in refusal({"weight": Hostile()}, SPEC)
    assert "no state dict" in refusal([1, 2], SPEC)
    for write in (torch.save, save_file):
        write(state, "w.pt")
        Path("w.pt").write_bytes(Path("w.pt").read_bytes()[:-40])
        assert "cut or corrupt" in cli.refused("import", "w.pt", "--output", "model", SPEC)
    assert os.listdir() == ["w.pt"]
