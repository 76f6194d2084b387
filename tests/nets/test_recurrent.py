import copy

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

from orchestrator.errors import BadInput
from orchestrator.nets.memory import carrying
from orchestrator.nets.network import ModelConfig
from tests.support import ROOT


def build(layers, shape):
    torch.manual_seed(0)
    return ModelConfig.parse({"layers": layers}, "model").build(shape, 7)


def line(source, to, *layers):
    layers = [{"type": layer} if isinstance(layer, str) else layer for layer in layers]
    return {"from": source, "to": to, "layers": layers}


def fc(nop, bias=True):
    return {"type": "fc", "nop": nop, "bias": bias}


def sigmoid_net(size, init="zero", **options):
    step = [
        line("x", "a", fc(size, False)),
        line("h", "b", fc(size, False)),
        line(["a", "b"], "h", "addtable", "sigmoid"),
    ]
    states = {"h": {"size": size, "init": init}}
    return {"type": "recurrent", "states": states, "step": step, **options}


def step_lstm(size, **options):
    """The shipped one, at another size."""
    text = (ROOT / "conf/model/step_lstm.yaml").read_text()
    text = text.replace("1024", str(4 * size)).replace("256", str(size))
    return yaml.safe_load(text)["layers"][1] | options


def linears(module):
    return [part for part in module.modules() if isinstance(part, nn.Linear)]


def test_the_sigmoid_network_matches_a_numpy_loop():
    network = build([sigmoid_net(30, "given", inputs=["x", "h"])], [(11, 30), (30,)])
    w, u = (linear.weight.detach().numpy().T for linear in linears(network.module))
    random = np.random.default_rng(0)
    x, h = random.normal(size=(50, 11, 30)), random.normal(size=(50, 30))
    found = network.module([torch.tensor(x).float(), torch.tensor(h).float()]).detach().numpy()
    assert network.output_shape == found.shape[1:] == (11, 30)
    for t in range(11):
        h = 1 / (1 + np.exp(-(x[:, t] @ w + h @ u)))
        np.testing.assert_allclose(found[:, t], h, atol=1e-5, rtol=0)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_gradcheck_of_inputs_weights_and_initial_states(direction):
    states = {"h": {"size": 2, "init": "given"}, "c": {"size": 2, "init": "learned"}}
    layer = step_lstm(2, states=states, inputs=["x", "h", "lengths"], direction=direction)
    model = build([layer], [(4, 3), (2,), ()]).module.double()
    names, weights = zip(*model.named_parameters(), strict=True)
    assert any("initial" in name for name in names)

    def run(x, h, *values):
        parameters = dict(zip(names, values, strict=True))
        return functional_call(model, parameters, ([x, h, torch.tensor([4, 2])],))

    shapes = [(2, 4, 3), (2, 2), *(weight.shape for weight in weights)]
    arguments = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(run, arguments)
    assert all(grad.any() for grad in torch.autograd.grad(run(*arguments).sum(), arguments))


def copy_weights(reference, model):
    """From one PyTorch stack into step networks or fused cells."""
    remaining = [weight for cell in reference.all_weights for weight in cell]
    with torch.no_grad():
        if steps := linears(model):
            for from_x, from_h, weights in zip(
                steps[::2], steps[1::2], reference.all_weights, strict=True
            ):
                from_x.weight[:], from_h.weight[:] = weights[:2]
                from_x.bias[:] = weights[2] + weights[3]
        else:
            for parameter, weight in zip(model.parameters(), remaining, strict=True):
                parameter[:] = weight


@given(
    kind=st.sampled_from(["step", "lstm", "gru", "rnn"]),
    depth=st.integers(1, 3),
    both=st.booleans(),
    keep=st.sampled_from(["all", "last"]),
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4),
)
def test_padded_stacks_match_pytorch(kind, depth, both, keep, lengths):
    options = {"depth": depth, "direction": "both" if both else "forward", "keep": keep}
    layer = {"type": kind, "nop": 4, **options}
    if kind == "step":
        layer = step_lstm(4, inputs=["x", "lengths"], **options)
    network = build([layer], [(5, 3), ()])
    torch_kind = {"gru": nn.GRU, "rnn": nn.RNN}.get(kind, nn.LSTM)
    reference = torch_kind(3, 4, depth, batch_first=True, bidirectional=both)
    copy_weights(reference, network.module)
    x, lengths = torch.randn(len(lengths), 5, 3), torch.tensor(lengths)
    packed, final = reference(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
    expected = pad_packed_sequence(packed, True, total_length=5)[0]
    if keep == "last":
        final = final[0] if torch_kind is nn.LSTM else final
        expected = torch.cat(list(final[-1 - both :]), 1)
    x[torch.arange(5) >= lengths[:, None]] = torch.nan
    found = network.module([x, lengths])
    assert_close(found, expected)
    assert found.shape[1:] == network.output_shape


def test_a_step_lstm_has_the_outputs_states_and_gradients_of_nn_lstm():
    states = {name: {"size": 4, "init": "given"} for name in "hc"}
    layer = step_lstm(4, depth=1, states=states, inputs=["h", "x", "c"], outputs=["h", "c"])
    model, reference = build([layer], [(4,), (6, 3), (4,)]).module, nn.LSTM(3, 4, batch_first=True)
    copy_weights(reference, model)
    x, h, c = torch.randn(2, 6, 3), torch.randn(2, 4), torch.randn(2, 4)
    (hs, cs), (expected, (_, last_c)) = model([h, x, c]), reference(x, (h[None], c[None]))
    assert_close((hs, cs[:, -1]), (expected, last_c[0]))
    (hs.square().sum() + expected.square().sum()).backward()
    assert_close(
        [linear.weight.grad for linear in linears(model)],
        [reference.weight_ih_l0.grad, reference.weight_hh_l0.grad],
    )


def test_each_cell_of_a_stack_gets_its_own_given_state():
    states = {name: {"size": 4, "init": "given"} for name in "hc"}
    layer = step_lstm(4, depth=2, direction="both", states=states, inputs=["x", "h", "c"])
    model = build([layer], [(6, 3), (4, 4), (4, 4)]).module
    reference = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)
    copy_weights(reference, model)
    x, h, c = torch.randn(2, 6, 3), torch.randn(4, 2, 4), torch.randn(4, 2, 4)
    assert_close(model([x, h.transpose(0, 1), c.transpose(0, 1)]), reference(x, (h, c))[0])


@pytest.mark.parametrize("layer", [sigmoid_net(4), {"type": "gru", "nop": 4, "depth": 2}])
def test_reverse_is_forward_on_the_flipped_sequence(layer):
    forward, reverse = (
        build([layer | {"direction": way}], (5, 3)).module for way in ("forward", "reverse")
    )
    x = torch.randn(2, 5, 3)
    assert_close(reverse(x), forward(x.flip(1)).flip(1))


def test_work_without_state_is_done_once_even_inside_a_container():
    both = {"type": "parallel", "layers": [[fc(5), {"type": "relu"}, fc(4)], fc(4)]}
    step = [line(["x", "h"], "h", both, "addtable", "tanh")]
    model = build([{"type": "recurrent", "states": {"h": 4}, "step": step}], (6, 3)).module
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.randn(2, 6, 3))
    products = [event.input_shapes[1] for event in profile.events() if event.name == "aten::addmm"]
    assert products == [[12, 3], [12, 5], *[[2, 4]] * 6]


@st.composite
def random_steps(draw):
    """Lines that may read any earlier value, so that values are shared, unused or overwritten."""
    names, step = ["x", "h"], []
    for to in [*draw(st.lists(st.sampled_from("abh"), max_size=5)), "h"]:
        sources = draw(st.lists(st.sampled_from(names), min_size=1, max_size=3))
        options = st.sampled_from([fc(3), fc(3, False), {"type": "identity"}, {"type": "tanh"}])
        each = {"type": "parallel", "layers": [draw(options) for _ in sources]}
        step.append(line(sources, to, each, draw(st.sampled_from(["addtable"] * 3 + ["multable"]))))
        names.append(to)
    return step


@settings(max_examples=120)
@given(random_steps(), st.sampled_from([(3,), (2, 3)]))
def test_any_step_has_the_values_and_gradients_of_its_lines_run_in_order(step, dims):
    outputs = sorted({assignment["to"] for assignment in step})
    layer = {"type": "recurrent", "states": {"h": list(dims)}, "step": step, "outputs": outputs}
    model = build([layer], (3, *dims)).module.double()
    x = torch.randn(2, 3, *dims, dtype=torch.float64, requires_grad=True)
    values, expected = {"h": torch.zeros_like(x[:, 0])}, []
    for values["x"] in x.unbind(1):
        for assignment, module in zip(step, model[0].cells[0].step, strict=True):
            values[assignment["to"]] = module([values[name] for name in assignment["from"]])
        expected.append(torch.stack([values[name] for name in outputs]))
    found = model(x)
    pair = torch.stack(found if len(outputs) > 1 else [found]), torch.stack(expected, 2)
    assert_close(*pair)
    leaves = [x, *model.parameters()]
    losses = [y.sin().sum() + x.sum() for y in pair]
    assert_close(*(torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in losses))


def test_a_gru_written_as_a_step_network_matches_nn_gru():
    thirds = {"type": "recursive-split", "dim": 2, "spec": [4, 4, 4]}
    step = [
        line("x", ["xr", "xz", "xn"], fc(12), thirds),
        line("h", ["hr", "hz", "hn"], fc(12), thirds),
        line(["xr", "hr"], "r", "addtable", "sigmoid"),
        line(["xz", "hz"], "z", "addtable", "sigmoid"),
        line(["r", "hn"], "n", "multable"),
        line(["xn", "n"], "n", "addtable", "tanh"),
        line(["h", "n"], "d", "subtable"),
        line(["z", "d"], "d", "multable"),
        line(["n", "d"], "h", "addtable"),
    ]
    model = build([{"type": "recurrent", "states": {"h": 4}, "step": step}], (6, 3)).module
    reference, x = nn.GRU(3, 4, batch_first=True), torch.randn(2, 6, 3)
    (a, b) = linears(model)
    a.weight, b.weight, a.bias, b.bias = reference.all_weights[0]
    assert_close(model(x), reference(x)[0])


def test_batch_norm_in_a_step_sees_one_step_at_a_time():
    step = [line("x", "a", "bn"), line(["a", "h"], "h", "addtable")]
    model = build([{"type": "recurrent", "states": {"h": 3}, "step": step}], (4, 3)).module
    x = torch.randn(8, 4, 3) + torch.arange(4.0)[:, None]
    assert_close(model(x), torch.stack([nn.BatchNorm1d(3)(s) for s in x.unbind(1)], 1).cumsum(1))


def test_states_may_be_images_and_steps_may_take_several_sequences():
    conv = {"type": "conv", "nop": 2, "kw": 3}
    step = [line(["x", "mask", "h"], "h", {"type": "join", "dim": 2}, conv, "tanh")]
    layer = {"type": "recurrent", "inputs": ["x", "mask"], "states": {"h": [2, 4, 4]}, "step": step}
    network = build([layer], [(3, 1, 4, 4), (3, 1, 4, 4)])
    found = network.module([torch.randn(5, 3, 1, 4, 4), torch.randn(5, 3, 1, 4, 4)])
    assert found.shape[1:] == network.output_shape == (3, 2, 4, 4)


@pytest.mark.parametrize("kind", ["step", "lstm", "gru", "rnn"])
def test_carried_state_joins_windows_and_stops_gradients(kind):
    layer = step_lstm(4) if kind == "step" else {"type": kind, "nop": 4}
    model = build([layer | {"depth": 2}], (3, 2)).module
    first, second = torch.randn(2, 3, 2, requires_grad=True), torch.randn(2, 3, 2)
    with carrying({}):
        model(first)
        carried = model(second)
    assert_close(carried, model(torch.cat([first, second], 1))[:, 3:])
    assert not torch.allclose(carried, model(second))
    carried.sum().backward()
    assert first.grad is None


def test_a_copy_of_a_step_network_uses_its_own_weights():
    model, x = build([sigmoid_net(4)], (3, 2)).module, torch.randn(2, 3, 2)
    before, twin = model(x), copy.deepcopy(model)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    assert_close(twin(x), before)


def test_a_step_network_exports_with_a_free_batch_size():
    layer = sigmoid_net(4, "learned")
    layer["step"].append(line(["x", "h"], "y", {"type": "join", "dim": 2}, fc(2)))
    model, x = build([layer], (2, 3)).module.eval(), torch.randn(5, 2, 3)
    free = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (x[:2],), dynamic_shapes=free)
    assert_close(program.module()(x), model(x))


def test_the_lengths_layer_makes_padding_irrelevant():
    layers = [{"type": "lengths"}, {"type": "gru", "nop": 4, "keep": "last", "direction": "both"}]
    model, x = build(layers, (6, 2)).module, torch.randn(2, 6, 2)
    x[0, 1], x[0, 4:], x[1] = 0, 0, 0
    found = model(x)
    assert_close(found[:1], model(x[:1, :4]))
    assert not torch.allclose(found[:1], model(x[:1, :1]))
    assert not found[1].any()


@pytest.mark.parametrize(
    "layer",
    [{"type": "transformer", "heads": 2, "depth": 2}, {"type": "conv1", "nop": 8, "kw": 3}],
)
@pytest.mark.parametrize("causal", [True, False])
def test_causal_layers_see_the_past_alone(layer, causal):
    network = build([layer | {"causal": causal}], (6, 8))
    x = torch.randn(1, 6, 8, requires_grad=True)
    found = network.module(x)
    assert found.shape[1:] == network.output_shape
    found[0, 2, 0].backward()
    seen = x.grad[0].any(1)
    assert seen[2] and bool(seen[3:].any()) != causal


def test_attention_knows_the_order_of_the_past():
    model, x = build([{"type": "transformer"}], (3, 8)).module, torch.randn(1, 3, 8)
    assert not torch.allclose(model(x)[:, 2], model(x[:, [1, 0, 2]])[:, 2], atol=1e-4)


def test_an_embedding_refuses_floats_that_are_no_ids():
    model = build([{"type": "embedding", "nop": 3}], (2,)).module
    assert_close(model(torch.tensor([[6.0, 0.0]])), model[0].weight[None, [6, 0]])
    for wrong in (0.5, 7.0, -1.0):
        with pytest.raises(BadInput, match=r"model\.layers\.0: needs whole numbers from 0 to 6"):
            model(torch.tensor([[wrong, 0.0]]))


GOOD = sigmoid_net(4)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (GOOD, (5,), "0: needs sequences shaped N,T,C"),
        (GOOD, [(5, 3), (4,)], "0.inputs: names 1 input(s), but [5x3, 4]"),
        (GOOD | {"inputs": ["x", "y"]}, [(5, 3), (6, 3)], "with the same T"),
        (GOOD | {"inputs": ["x", "x"]}, (5, 3), "nothing twice"),
        (GOOD | {"inputs": ["x", "h"]}, [(5, 3), (4,)], "both init: given and"),
        (GOOD | {"inputs": ["x", "lengths"]}, [(5, 3), (2,)], "lengths shaped N or Nx1"),
        (sigmoid_net(4, "given", inputs=["x", "h"]), [(5, 3), (3,)], "0.states.h: needs an init"),
        (GOOD | {"states": {"h": 5}}, (5, 3), "0.step.2.to: the state 'h' is 5, but the line"),
        (GOOD | {"states": {"h": 4, "c": 2}}, (5, 3), "0.states.c: never changes"),
        (GOOD | {"states": {"h": 0}}, (5, 3), "0.states.h"),
        (GOOD | {"outputs": "hh"}, (5, 3), "0.outputs: 'hh' has no value here. Did you mean 'h'"),
        (GOOD | {"outputs": ["h", "a"], "depth": 2}, (5, 3), "0.depth: each level feeds"),
        (GOOD | {"dropout": 0.5}, (5, 3), "0.dropout: acts between"),
        (GOOD | {"step": [line("y", "h")]}, (5, 3), "0.step.0.from: 'y' has no value"),
        (GOOD | {"step": [line([], "h")]}, (5, 3), "0.step.0.from: should be a name"),
        (GOOD | {"step": [line("x", ["h", "c"])]}, (5, 3), "0.step.0.to: names a list of 2"),
        (GOOD | {"step": [line(["x", "h"], "h", "addtable")]}, (5, 3), "0.step.0.layers.0: needs"),
        ({"type": "lstm", "nop": 4, "nip": 2}, (5, 3), "0.nip: is 2"),
        ({"type": "transformer", "heads": 3}, (5, 8), "0.heads: 3 head(s) need a multiple of 6"),
        ({"type": "embedding", "nop": 4}, (5, 8), "0: needs an input shaped N,T,"),
    ],
)
def test_faults_name_their_place(layer, shape, message):
    with pytest.raises(BadInput) as refusal:
        build([layer], shape)
    assert message in str(refusal.value)
