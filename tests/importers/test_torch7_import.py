import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

from orchestrator.importers import torch7
from orchestrator.importers.imported import Source
from orchestrator.importers.torch7_file import read_torch7
from orchestrator.nets.shapes import shape_from_json
from tests.importers.torch7_writer import Object, View, conv, dumps, linear, nn, random, sizes
from tests.nets.specs import build


def predicted(cli, *inputs, model="model"):
    for number, batch in enumerate(inputs):
        np.save(f"x{number}.npy", batch)
    flags = [word for number in range(len(inputs)) for word in ("--input", f"x{number}.npy")]
    cli.ok("predict", model, *flags, "--output", "y.npy")
    return np.load("y.npy")


def shape_flags(*inputs):
    return [f"--input-shape={','.join(map(str, batch.shape[1:]))}" for batch in inputs]


@pytest.fixture
def saved(tmp_path):
    def save(value, name="net.t7", **mode):
        (tmp_path / name).write_bytes(dumps(value, **mode))
        return name

    return save


def check(network, inputs, expected, **mode):
    shapes, batches = [x.shape[1:] for x in inputs], list(map(torch.from_numpy, inputs))
    shape, batch = (shapes, batches) if len(inputs) > 1 else (shapes[0], batches[0])
    source = Source(Path("net.t7"), dumps(network, **mode), shape)
    (model,) = torch7.IMPORTER.read(source).models.values()
    module = build(model.layers.spec, shape).module.eval()
    module.load_state_dict(model.layers.weights)
    expected = torch.as_tensor(expected).float()
    torch.testing.assert_close(module(batch), expected, atol=1e-5, rtol=1e-5)


def tensors(module, *keys):
    return [torch.from_numpy(module.fields[key]) for key in keys or ("weight", "bias")]


def applied(module, x):
    return x @ module.fields["weight"].T + module.fields["bias"]


INFERRED = "batch_norm concat linear_2d logsoftmax parallel pool_max simple softmax softmax_spatial"


@pytest.mark.parametrize("name", [*INFERRED.split(), "conv", "reshape_batch", "reshape"])
def test_reference_nets_give_the_output_that_torch7_gave(cli, outside_data, name):
    folder = outside_data / "torch7/reference"
    x, y = (
        read_torch7((folder / f"{name}_{part}.txt").read_bytes(), name).array()
        for part in ("input", "output")
    )
    words = ["import", folder / f"{name}_net.txt", "--output", "model"]
    if name not in INFERRED.split():
        assert "--input-shape" in cli.refused(*words)
        words += shape_flags(x)
    if name == "reshape":
        assert "across the batch" in cli.refused(*words)
    else:
        assert cli.ok(*words)["input_shape"] == list(x.shape[1:])
        # Torch7 computed in doubles, and conv's outputs reach 70, where floats are 8e-6 apart.
        assert_allclose(predicted(cli, x), y, atol=1e-5, rtol=1e-6 * (name == "conv"))


@pytest.mark.parametrize(
    ("name", "given", "shapes", "output"),
    [
        ("face_ascii.net", "1,32,32", [(1, 32, 32)], (2,)),
        ("face_binary.net", "1x32x32", [(1, 32, 32)], (2,)),
        ("nn8000.cv", "3,6,5", [(3, 6, 5)], (3, 6, 5)),
        ("temporal_conv.net", "", [(256, 3)], (2,)),
        ("parallel_join.net", "", [(128, 3), (13,)], (1,)),
        ("parallel_join.net", "128,3 13", [(128, 3), (13,)], (1,)),
    ],
)
def test_published_models_import_and_run(cli, outside_data, name, given, shapes, output):
    flags = [f"--input-shape={shape}" for shape in given.split()]
    result = cli.ok("import", outside_data / "torch7/models" / name, "--output", "model", *flags)
    assert shape_from_json(result["input_shape"]) in (shapes, shapes[0])
    inputs = [random(3, *shape) for shape in shapes]
    y = predicted(cli, *inputs)
    assert y.shape == (3, *output) and np.isfinite(y).all()
    assert_allclose(predicted(cli, *(x[1:2] for x in inputs)), y[1:2], atol=1e-4, rtol=1e-4)


def test_custom_classes_are_named_with_their_place(cli, outside_data):
    message = cli.refused("import", outside_data / "torch7/models/starry_style.t7", "--output", "m")
    assert "nn.GenNoise at model.modules[1].modules[1]" in message
    assert message.count("nn.SpatialCircularPadding") == 1


X = random(2, 4, 6, 5)
IMAGES = torch.from_numpy(X)


@pytest.mark.parametrize("mode", [{"text": True}, {"cuda": True}], ids=str)
def test_convolutions(mode):
    kernel = random(6, 4, 2, 3)
    old = conv("SpatialConvolutionMM", kernel.reshape(6, -1), (4, 6), kH=2, kW=3, padding=1)
    grouped = conv(
        "cudnn.SpatialConvolution", random(2, 3, 1, 2), (6, 2), groups=2, dH=2, bias=None
    )
    full = conv("SpatialFullConvolution", random(2, 3, 3, 2), (2, 3), dW=2, dH=2, padH=1, adjW=1)
    y = F.conv2d(IMAGES, torch.from_numpy(kernel), *tensors(old, "bias"), padding=1)
    y = F.conv2d(y, *tensors(grouped, "weight"), stride=(2, 1), groups=2)
    y = F.conv_transpose2d(y, *tensors(full), 2, (1, 0), (0, 1))
    check(nn("Sequential", old, grouped, full), [X], y, **mode)


RELU, SAME, TANH = nn("ReLU"), nn("Identity"), nn("Tanh")
IN_PLACE = nn("Sequential", nn("ReLU", inplace=True), TANH)
SLOPES = random(4)
POSITIVE = np.maximum(X, 0)
ON_IMAGES = {
    "threshold": (nn("Threshold", threshold=0.5, val=2), np.where(X > 0.5, X, 2)),
    "prelu": (nn("PReLU", weight=SLOPES), np.where(X > 0, X, X * SLOPES[:, None, None])),
    "leaky": (nn("LeakyReLU", negval=0.1), np.maximum(X, X / 10)),
    "elu": (nn("ELU", alpha=0.3), np.where(X > 0, X, 0.3 * np.expm1(X))),
    "dropout 1": (nn("Dropout", p=0.3, train=True), X * 0.7),
    "dropout 2": (nn("Dropout", p=0.3, train=True, v2=True), X),
    "average": (nn("SpatialAveragePooling", kW=2, kH=3), F.avg_pool2d(IMAGES, (3, 2), 1)),
    "sum": (
        nn("SpatialAveragePooling", kW=5, kH=6, divide=False),
        X.sum((2, 3), keepdims=True),
    ),
    "max": (nn("cudnn.SpatialMaxPooling", kW=2, kH=3), F.max_pool2d(IMAGES, (3, 2))),
    "up": (nn("SpatialUpSamplingNearest", scale_factor=2), X.repeat(2, 2).repeat(2, 3)),
    "pad": (
        nn("SpatialZeroPadding", pad_l=1, pad_r=0, pad_t=-2, pad_b=3),
        np.pad(X[:, :, 2:], [(0, 0), (0, 0), (0, 3), (1, 0)]),
    ),
    "softmax": (nn("LogSoftMax"), IMAGES.log_softmax(1)),
    "cudnn softmax": (nn("cudnn.LogSoftMax"), IMAGES.flatten(1).log_softmax(1).view(X.shape)),
    "view": (nn("View", size=sizes(120)), X.reshape(2, 120)),
    "view -1": (nn("View", size=sizes(-1, 120)), X.reshape(2, 120)),
    "view of 3": (nn("View", size=sizes(-1, 5), numInputDims=3), X.reshape(2, 24, 5)),
    "residual": (nn("Sequential", nn("ConcatTable", RELU, SAME), nn("CAddTable")), X + POSITIVE),
    "in place first": (
        nn("Concat", IN_PLACE, SAME, dimension=2),
        np.concatenate([np.tanh(POSITIVE), POSITIVE], 1),
    ),
    "in place last": (
        nn("Concat", TANH, SAME, IN_PLACE, dimension=3),
        np.concatenate([np.tanh(X), POSITIVE, np.tanh(POSITIVE)], 2),
    ),
    "join": (
        nn("Sequential", nn("ConcatTable", RELU, SAME), nn("JoinTable", dimension=2, nInputDims=3)),
        np.concatenate([POSITIVE, X], 2),
    ),
    "written without a batch": (
        nn("Concat", RELU, SAME, dimension=1),
        np.concatenate([POSITIVE, X], 1),
    ),
    "data parallel": (nn("DataParallel", RELU, nn("my.Copy")), POSITIVE),
    "data parallel table": (
        Object("nn.DataParallelTable", {"modules": [RELU]}, 3, [1, 2]),
        POSITIVE,
    ),
    "in a table": ({"epoch": 3, "model": RELU, "loss": nn("MSECriterion")}, POSITIVE),
}


@pytest.mark.parametrize("case", ON_IMAGES)
def test_modules(case):
    network, expected = ON_IMAGES[case]
    check(network, [X], expected)


@pytest.mark.parametrize("field", ["running_std", "running_var"])
def test_batch_norm_of_both_versions(field):
    x, mean, weight, bias = random(5, 3), random(3), random(3), random(3)
    variance = np.array([2, 0.01, 0], np.float32)
    inverse = 1 / np.sqrt(variance + 1e-3)
    spread = {field: inverse if field == "running_std" else variance}
    norm = nn("BatchNormalization", running_mean=mean, weight=weight, bias=bias, eps=1e-3, **spread)
    check(norm, [x], (x - mean) * inverse * weight + bias)


def test_temporal_layers_and_several_inputs():
    series, extra, head = random(2, 9, 3), random(2, 4), linear(3 * 5 + 4, 2)
    over_time = nn("TemporalConvolution", weight=random(5, 4 * 3), bias=random(5), kW=4, dW=1)
    left = nn("Sequential", over_time, nn("TemporalMaxPooling", kW=2), nn("View", size=sizes(-1)))
    both = nn("ParallelTable", left, nn("View", size=sizes(-1)))
    frames = np.stack([series[:, t : t + 4].reshape(2, 12) for t in range(6)], 1)
    pooled = applied(over_time, frames).reshape(2, 3, 2, 5).max(2).reshape(2, -1)
    network = nn("Sequential", both, nn("JoinTable", dimension=1), head)
    check(network, [series, extra], applied(head, np.hstack([pooled, extra])))


def test_an_old_run_folder_needs_its_data_named_and_then_trains(cli, saved, tmp_path):
    (tmp_path / "old").mkdir()
    flat = nn("Reshape", size=sizes(64))
    saved(nn("Sequential", flat, linear(64, 10), gradInput=random(5, 1, 8, 8)), "old/model.bin")
    saved(
        {"lr": 0.002, "max_epoch": 2, "train_batch": 32, "gpu": 1, "save": "./"}, "old/config.bin"
    )
    cli.ok("import", "old", "--output", "model")
    for words in (["eval", "model"], ["reload=model"]):
        assert "without data" in cli.refused(*words, "launcher=local")
    run = cli.ok("reload=model", "data=digits", "launcher=local", "resources.cpus=1")
    config = json.loads((tmp_path / run["checkpoints"]["last"] / "manifest.json").read_text())
    assert run["epochs"] == 2
    assert (config["config"]["optim"]["lr"], config["config"]["train"]["batch_size"]) == (0.002, 32)


def test_class_names_label_predictions(cli, saved, tmp_path):
    network = saved(linear(2, 2, weight=np.eye(2, dtype=np.float32), bias=None))
    assert "3 names" in cli.refused(
        "import", network, "--output", "model", "--classes", saved(["a", "b", "c"], "names.t7")
    )
    cli.ok("import", network, "--output", "model", "--classes", saved(["cat", "dog"], "names.t7"))
    np.save("x.npy", [[0.0, 3.0]])
    cli.ok("predict", "model", "--input", "x.npy", "--output", "y.csv")
    assert (tmp_path / "y.csv").read_text().splitlines()[1].startswith("0,dog,")


def test_shared_weights_are_pointed_out(cli, saved):
    shared = linear(2, 2)
    result = cli.ok("import", saved(nn("Sequential", shared, shared)), "--output", "model")
    assert "shared weights" in result["warnings"][0]


def cyclic():
    network = nn("Sequential", RELU)
    network.fields["modules"].append(network)
    return network


def nested(depth, width):
    return nn("Sequential", *[nested(depth - 1, width)] * width) if depth else RELU


@pytest.mark.parametrize(
    ("network", "words"),
    [
        (nn("Sequential", RELU, nn("RecursiveSplitTable")), "SplitTable at model.modules[2]"),
        (cyclic(), "contains itself"),
        (nested(30, 2), "over 20,000 modules"),
        (nested(90, 1), "nest over"),
        (linear(4, 2, weight=View(sizes(1), (10**6, 10**6), (0, 0))), "more weights"),
        (linear(4, 2, weight=View(sizes(1, 2), (2, 4), (4, 1))), "larger than its storage"),
        (nn("Sequential", RELU, linear(5, 2)), "Linear at model.modules[2]: its weight is 2x5"),
        (nn("View", size=sizes(2)), "across the batch"),
        ([1, 2], "one Torch7 network"),
    ],
)
def test_refusals_write_nothing(cli, saved, tmp_path, network, words):
    assert words in cli.refused("import", saved(network), "--output", "m", "--input-shape", "4")
    assert [path.name for path in tmp_path.iterdir()] == ["net.t7"]


def test_bad_operands(cli, saved, tmp_path, monkeypatch):
    network = saved(linear(2, 2), "lr=0.1.t7")
    (tmp_path / "notes.txt").write_text("hello")
    assert "none of the formats" in cli.refused("import", "notes.txt", "--output", "m")
    assert "does not exist" in cli.refused("import", "absent", "--output", "m")
    assert "3,32,32" in cli.refused("import", network, "--output", "m", "--input-shape", "0,2")
    assert "--lod" in cli.refused("import", network, "--output", "m", "--lod", "1")
    assert "exists already" in cli.refused("import", network, "--output", tmp_path)
    monkeypatch.setattr("orchestrator.importers.formats._COPIES_IN_MEMORY", 10**15)
    assert "free memory" in cli.refused("import", network, "--output", "m")
