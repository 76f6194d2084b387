import copy

import pytest
import torch
from hypothesis import given
from torch import nn

from orchestrator.surgery.agreement import OutputsDiffer
from orchestrator.surgery.batch_norm import BATCH_NORMS, fold_batch_norms, freeze_batch_norms
from orchestrator.surgery.specs import respecified
from tests.nets.specs import as_if_trained, batch_of, build, specs


def norms_in(model):
    return sum(isinstance(module, BATCH_NORMS) for module in model.modules())


@given(specs())
def test_folding_and_freezing_keep_the_outputs_of_random_specs(spec):
    layers, shape = spec
    model = as_if_trained(build(layers, shape).module)
    example, fresh = batch_of(shape), batch_of(shape, 2)
    expected = model(fresh)
    for operation in (fold_batch_norms, freeze_batch_norms):
        done = operation(model, example)
        part = respecified(layers, done.module)
        rebuilt = build(part.spec, shape).module.eval()
        rebuilt.load_state_dict(part.weights)
        torch.testing.assert_close(rebuilt(fresh), expected, atol=1e-4, rtol=1e-4)
        assert norms_in(rebuilt) == len(done.kept) == norms_in(model) - len(done.changed)
    assert not done.kept


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_every_kind_of_layer_absorbs_a_row_of_norms(rank, bias, affine):
    norm = getattr(nn, f"BatchNorm{max(rank, 1)}d")
    layers = [nn.Linear(4, 6, bias)]
    if rank:
        kinds = [getattr(nn, f"Conv{word}{rank}d") for word in ("", "Transpose")]
        layers = [kind(4, 6, 2, groups=groups, bias=bias) for kind in kinds for groups in (1, 2)]
    for layer in layers:
        row = nn.Sequential(nn.Dropout(), norm(6, 0.1, affine=affine), norm(6))
        model = as_if_trained(nn.Sequential(nn.Sequential(layer), row))
        x, state = torch.randn(3, 4, *[3] * rank), copy.deepcopy(model.state_dict())
        done = fold_batch_norms(model.train(), x)
        assert (done.changed, norms_in(done.module)) == (["1.1", "1.2"], 0)
        assert model.training and done.module.training
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        torch.testing.assert_close(done.module.eval()(2 * x), model.eval()(2 * x))


class Wired(nn.Module):
    def __init__(self, forward, conv=None, norm=None):
        super().__init__()
        self.norm, self.conv = norm or nn.BatchNorm1d(2), conv or nn.Conv1d(2, 2, 1)
        self.twin, self.pool, self.wiring = nn.Conv1d(2, 2, 1), nn.MaxPool1d(2), forward

    def forward(self, x):
        return self.wiring(self, x)


def plain(m, x):
    return m.norm(m.conv(x))


def tied():
    model = Wired(lambda m, x: plain(m, x) + m.twin(x))
    model.twin.weight = model.conv.weight
    return model


class Doubled(nn.Conv1d):
    def forward(self, x):
        return super().forward(x) ** 2


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Wired(lambda m, x: m.norm(m.conv(x).relu())), "follows relu"),
        (Wired(lambda m, x: m.norm(m.conv(x).relu_())), "follows relu_"),
        (Wired(lambda m, x: m.norm(x)), "follows an input"),
        (Wired(lambda m, x: m.norm(y := m.conv(x)) + y), "also used elsewhere"),
        (Wired(lambda m, x: {"a": m.norm(y := m.conv(x)), "b": y}), "also used elsewhere"),
        (Wired(lambda m, x: m.norm(y := m.conv(x)) + m.twin(y)), "also used elsewhere"),
        (Wired(lambda m, x: plain(m, x) + m.conv(x)), "layer before it is shared"),
        (Wired(lambda m, x: plain(m, x) * m.conv.weight.sum()), "layer before it is shared"),
        (tied(), "layer before it is shared"),
        (Wired(lambda m, x: plain(m, x) + m.norm(m.twin(x))), "it is shared"),
        (Wired(lambda m, x: plain(m, x) * m.norm.weight.sum()), "weights are also used"),
        (Wired(lambda m, x: m.conv(x)), "does not reach it"),
        (Wired(plain, nn.Linear(2, 2)), "another axis"),
        (Wired(plain, Doubled(2, 2, 1)), "follows pow"),
        (Wired(plain, nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 1))), "follows conv1d"),
        (Wired(plain, norm=nn.BatchNorm1d(2, track_running_stats=False)), "running statistics"),
    ],
)
def test_what_cannot_be_folded_stays_with_its_reason(model, reason):
    done = fold_batch_norms(as_if_trained(model), torch.randn(3, 2, 2))
    assert reason in done.kept["norm"]
    assert (done.changed, done.difference) == ([], 0)


def test_control_flow_and_reading_a_shape_do_not_stop_folding():
    def forward(m, x):
        y = m.conv(x)
        return m.norm(y).view(y.shape[0], y.size(1), -1) if x.abs().sum() > 0 else x

    assert fold_batch_norms(as_if_trained(Wired(forward)), torch.randn(3, 2, 2)).changed == ["norm"]


def test_max_pooling_lets_only_positive_scales_through():
    model, x = as_if_trained(Wired(lambda m, x: m.norm(m.pool(m.conv(x))))), torch.randn(3, 2, 4)
    model.norm.weight.data = torch.tensor([2.0, 0.5])
    assert fold_batch_norms(model, x).changed == ["norm"]
    model.norm.weight.data[1] = -0.5
    assert "negative scale" in fold_batch_norms(model, x).kept["norm"]


def test_a_frozen_norm_is_constant_in_training_and_can_still_be_folded():
    model, x = as_if_trained(Wired(plain)), torch.randn(3, 2, 4)
    frozen = freeze_batch_norms(model, x).module.train()
    torch.testing.assert_close(frozen(x), model(x))
    assert not list(frozen.norm.parameters())
    assert fold_batch_norms(frozen, x).changed == ["norm"]


def test_a_change_past_the_tolerance_or_a_nan_raises():
    model, x = as_if_trained(Wired(plain)), torch.randn(30, 2, 4)
    with pytest.raises(OutputsDiffer, match="changed the outputs"):
        fold_batch_norms(model, x, tolerance=0)
    with pytest.raises(OutputsDiffer, match="NaN"):
        fold_batch_norms(model, x * torch.nan)
