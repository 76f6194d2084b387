import pytest
import torch

from tests.nets.specs import batch_of

SHAPE, NORM, HEAD = (4, 3, 3), {"type": "spatialbn"}, {"type": "conv", "nop": 2, "kw": 1}
LAYERS = [{"type": "conv", "nop": 6, "kw": 3}, NORM, {"type": "relu"}, HEAD]


@pytest.fixture
def pair(stored):
    def store(edit, layers=LAYERS):
        return stored(layers, SHAPE, "a"), stored(layers, SHAPE, "b", edit)

    return store


def differing(cli, *words):
    return {r["names"][1]: r["largest"] for r in cli.ok("diff", *words)["weights"] if r["largest"]}


def test_a_model_is_the_same_as_itself(cli, stored):
    stored(LAYERS, SHAPE)
    assert "The weights are the same" in cli("diff", "source", "source").out
    result = cli.ok("diff", "source", "source")
    assert (result["config"], result["same_weights"]) == ({}, True)


def test_changed_tensors_are_named_and_batch_norms_can_be_skipped(cli, pair):
    pair(lambda module: (module[1].running_mean.add_(2), module[3].bias[0].sub_(0.5)))
    assert differing(cli, "a", "b") == pytest.approx({"1.running_mean": 2, "3.bias": 0.5})
    assert list(differing(cli, "a", "b", "--skip-bn")) == ["3.bias"]
    assert "2 of 8 tensors differ" in cli("diff", "a", "b").out


@pytest.mark.parametrize("kind", ["conv", "deconv"])
def test_only_signs_that_a_batch_norm_undoes_are_ignored(cli, pair, kind):
    def flip(module):
        weight = module[0].weight
        channel = weight[4] if kind == "conv" else weight[2:, 1]
        for part in (channel, module[0].bias[4], module[1].running_mean[4], module[1].weight[4]):
            part.neg_()

    layers = [{"type": kind, "nop": 6, "kw": 3, "groups": 2}, *LAYERS[1:]]
    (a, b), x = pair(flip, layers), batch_of(SHAPE)
    torch.testing.assert_close(a(x), b(x))
    assert len(differing(cli, "a", "b")) == 4
    assert differing(cli, "a", "b", "--ignore-signs") == {}
    pair(lambda module: module[3].weight[0].neg_(), layers)
    assert list(differing(cli, "a", "b", "--ignore-signs")) == ["3.weight"]


def test_configs_differ_by_key_and_a_missing_layer_is_one_difference(cli, stored):
    stored(LAYERS, SHAPE, "a")
    stored([*LAYERS[:3], {**HEAD, "nop": 3}], SHAPE, "wider")
    wider = cli.ok("diff", "a", "wider")
    assert wider["config"] == {"model.layers.3.nop": {"a": 2, "b": 3}}
    assert wider["weights"][-1]["shapes"] == [[2], [3]]
    cli.ok("export", "a", "--output", "folded", "--fold-bn")
    assert cli.ok("diff", "a", "folded")["config"] == {"model.layers.1": {"a": NORM}}
    assert list(differing(cli, "a", "folded", "--skip-bn")) == ["0.weight", "0.bias"]
