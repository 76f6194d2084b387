import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from orchestrator.api.sampling import load_text_sampler
from orchestrator.data.dataset import Batch, DataInfo
from orchestrator.data.text.vocabulary import Vocabulary
from orchestrator.errors import BadInput
from orchestrator.nets.network import ModelConfig
from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.tasks.language_model import LanguageModel
from orchestrator.tasks.text_sampling import TextSampler
from tests.support import assert_same_run, history, mlflow_client

LINE = "the quick fox jumps over the dog\n"
LOCAL = ("launcher=local", "resources.cpus=1")
MODELS = {
    "lstm": "{type:lstm,nop:24,depth:2,dropout:0.1}",
    "step": "{type:recurrent,states:{h:{size:24,init:learned}},step:["
    "{from:[x,h],to:h,layers:[{type:join,dim:2},{type:fc,nop:24},{type:tanh}]},"
    "{from:h,to:y,layers:[{type:dropout,ratio:0.1}]}]}",
    "transformer": "{type:transformer,heads:2,dropout:0.1}",
}
VOCABULARY = Vocabulary.of("abcde", "char", "")


def tiny(model="lstm", text=LINE * 30):
    Path("corpus.txt").write_text(text)
    return (
        *("+exp=char_rnn", "data.path=corpus.txt", "data.window=8", "schedule=constant"),
        *("train.batch_size=4", "train.epochs=2", "optim.lr=0.03", "task.sample_length=20"),
        f"model.layers=[{{type:embedding,nop:16}},{MODELS[model]},{{type:fc,nop:auto}}]",
        *LOCAL,
    )


def network(*middle):
    torch.manual_seed(0)
    layers = [{"type": "embedding", "nop": 8}, *middle, {"type": "fc", "nop": "auto"}]
    return ModelConfig.parse({"layers": layers}).build((6,), 6).module


@pytest.mark.parametrize("model", MODELS)
def test_it_learns_resumes_exactly_evaluates_and_samples(cli, model):
    whole = cli.ok(*tiny(model), "train.epochs=4")
    resumed = cli.ok("resume", cli.ok(*tiny(model))["run"], "train.epochs=4")
    assert_same_run(whole, resumed)
    metrics = whole["metrics"]
    assert metrics["val_loss"] == -metrics["neg_loss"] < 0.5
    assert metrics["val_perplexity"] == pytest.approx(math.exp(metrics["val_loss"]))
    assert cli.ok("eval", whole["run"])["metrics"]["val_loss"] == metrics["val_loss"]
    done = cli("sample", "last", "--prompt", "the quick fox j", "--length", 8, "--temperature", 0)
    assert done.out == "the quick fox jumps ove\n"


def test_the_loss_is_that_of_one_unbroken_pass_and_unknown_tokens_are_counted(cli):
    Path("other.txt").write_text(text := "the lazy dog jumps\n" * 3)
    trained = cli.ok(*tiny())
    Path("corpus.txt").write_text(LINE[::-1] * 20)
    found = cli.ok("eval", "last", "data.test_path=other.txt", "task.eval_rows=1")["metrics"]
    sampler = load_text_sampler(Checkpoint.open(Path(trained["checkpoints"]["best"])))
    ids = torch.tensor(sampler.vocabulary.ids(text))
    expected = F.cross_entropy(sampler.model(ids[None, :-1])[0], ids[1:]).item()
    assert found["test_loss"] == pytest.approx(expected, rel=1e-5)
    assert (found["val_unknown"], found["test_unknown"]) == (0, 3 * len("lazy"))
    cli.ok("predict", "last", "--input", "other.txt", "--output", "scores.npy")
    np.testing.assert_allclose(
        np.load("scores.npy")[0], sampler.model(ids[None, :8])[0].detach(), atol=1e-5
    )


def test_training_alone_returns_to_the_initial_state():
    task = LanguageModel(name="language_model", reset_every=2)
    model, batch = network({"type": "gru", "nop": 8}), Batch(*torch.randint(6, (2, 1, 6)))
    for training in (True, False):
        meter = task.start(model, training)
        first, second, third = (meter.step(batch).item() for _ in range(3))
        assert first != second and (first == third) == training


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_learns_in_half_precision(cli, model, precision):
    assert cli.ok(*tiny(model), f"train.precision={precision}")["metrics"]["val_loss"] < 1


def test_a_sweep_trains_what_single_runs_do(cli):
    words = [word for word in tiny() if not word.startswith(("optim.lr", "train.batch_size"))]
    sweep = cli.ok("-m", *words, "optim.lr=0.03,0", "train.batch_size=4,6")
    trials = {tuple(sorted(t["params"].values())): t for t in sweep["trials"]}
    assert len(trials) == 4 and sweep["best"] in (trials[0.03, 4]["run"], trials[0.03, 6]["run"])
    assert history(trials[0.03, 4]) == history(cli.ok(*tiny()))


def test_a_run_logs_its_sample(tracked_cli, tmp_path):
    result = tracked_cli.ok(*tiny(), "task.prompt=the")
    client = mlflow_client(tmp_path / "outputs")
    logged = Path(client.download_artifacts(result["mlflow_run"], "sample.txt", str(tmp_path)))
    flags = ("--prompt", "the", "--length", 20, "--temperature", 0.8)
    assert logged.read_text() == tracked_cli.ok("sample", "last", *flags)["text"]


def test_the_sample_verb(cli):
    cli.ok(*tiny(text=LINE * 60), "data.unit=word")

    def sample(*flags):
        return cli.ok("sample", "last", "--length", 30, "--temperature", 5, *flags)

    assert sample("--seed", 1) == sample("--seed", 1) != sample("--seed", 2)
    assert sample("--temperature", 1e-300) == sample("--temperature", 0)
    found = sample("--prompt", "the cat", "--output", "texts/out.txt")
    assert found["unknown"] == ["cat"] and found["text"] == Path("texts/out.txt").read_text()
    assert found["text"].startswith("the cat") and "<unk>" not in found["text"]
    assert len(found["text"].split()) + found["text"].count("\n") == 32
    wrong = {"length": 0, "temperature": "nan", "seed": 2**64, "output": "corpus.txt/a", "count": 2}
    for flag, value in wrong.items():
        assert f"--{flag}: " in cli.refused("sample", "last", f"--{flag}", value)


def test_sample_draws_a_grid_from_a_generator(cli):
    layers = [{"type": "fc", "nop": 48}, {"type": "reshape", "wo": 4}]
    weights = ModelConfig.parse({"layers": layers}).build((5,)).module.state_dict()
    manifest = Manifest(config={"model": {"layers": layers}}, data={"input_shape": [5]})
    Checkpoint.save(Path("generator"), manifest, weights)
    assert cli.ok("sample", "generator", "--output", "grid.png", "--count", 6)["images"] == 6
    assert np.asarray(Image.open("grid.png")).shape == (2 * 4, 3 * 4, 3)
    assert "--output: " in cli.refused("sample", "generator")
    assert "--prompt: " in cli.refused("sample", "generator", "--prompt", "a")


def test_what_is_no_language_model_is_refused(cli):
    assert "needs text" in cli.refused("check", "task=language_model")
    assert "an embedding" in cli.refused("check", *tiny(), "model.layers=[{type:fc,nop:auto}]")
    cli.ok("+exp=digits", "train.epochs=1", "data.limit=20", *LOCAL)
    assert "neither a language model nor" in cli.refused("sample", "last")


@pytest.mark.parametrize("model", ["lstm", "step_lstm", "transformer"])
def test_shipped_models_fit_the_experiment(cli, model):
    Path("corpus.txt").write_text(LINE * 80)
    found = cli.ok("check", "+exp=char_rnn", "data.path=corpus.txt", f"model={model}")
    assert found["output_shape"] == [64, len(set(LINE)) + 1]


@pytest.mark.parametrize(
    ("middle", "context"),
    [
        ([{"type": "gru", "nop": 8}], 99),
        ([{"type": "transformer"}], 6),
        ([{"type": "gru", "nop": 8}, {"type": "conv1", "nop": 8, "kw": 2, "causal": True}], 6),
        ([{"type": "reshape", "shape": [6, 8]}], 6),
    ],
)
def test_sampling_sees_the_whole_past_or_else_a_window(middle, context):
    model, prompt = network(*middle).eval(), "abcdeedcba"
    ids = VOCABULARY.ids(prompt)
    generator = torch.Generator().manual_seed(3)
    for _ in range(30):
        scores = model(torch.tensor([ids[-context:]]))[0, -1].double()
        scores[0] = -torch.inf
        ids.append(int(torch.multinomial((scores / 0.2).softmax(0), 1, generator=generator)))
    found = TextSampler(model, VOCABULARY, 6, torch.device("cpu")).sample(prompt, 30, 0.2, 3)
    assert VOCABULARY.ids(found) == ids


@pytest.mark.parametrize(
    ("layer", "looking_ahead"),
    [
        ({"type": "lstm", "nop": 8}, {"direction": "both"}),
        ({"type": "transformer", "dropout": 0.5}, {"causal": False}),
        ({"type": "softmax"}, {"dim": 2}),
    ],
)
def test_a_network_that_sees_its_targets_is_refused(layer, looking_ahead):
    task = LanguageModel(name="language_model")
    info = DataInfo(input_shape=[6], preprocessing=VOCABULARY)
    task.check_model(network(layer), info)
    with pytest.raises(BadInput, match="depends on later tokens"):
        task.check_model(network(layer | looking_ahead), info)


@pytest.mark.parametrize(
    "layers",
    [
        "{type:conv1,nop:8,kw:3},{type:relu},{type:maxp1,kw:2},{type:reshape,dir:3-2}",
        "{type:conv1,nop:8,kw:3},{type:relu},{type:global_maxp1}",
        "{type:fc,nop:8},{type:transformer,causal:false,heads:1},{type:global_avgp1}",
        "{type:lstm,nop:8,keep:last,direction:both}",
        MODELS["step"].replace("recurrent", "recurrent,keep:last"),
    ],
    ids=range(5),
)
def test_networks_classify_sequences(cli, layers):
    random = np.random.default_rng(0)
    y = random.integers(0, 2, 200)
    ramps = np.linspace(-1, 1, 8)[:, None] * (2 * y - 1)[:, None, None]
    np.savez("ramps.npz", x=ramps + random.normal(0, 0.1, (200, 8, 2)), y=y)
    result = cli.ok(
        *("data=arrays", "data.path=ramps.npz", "optim=adamw", "optim.lr=0.02", *LOCAL),
        *("train.epochs=4", "train.batch_size=16", f"model.layers=[{layers},{{type:fc,nop:auto}}]"),
    )
    assert result["metrics"]["val_err1"] == 0


def test_short_text_and_seeing_the_targets_are_refused_before_the_run(cli):
    assert "train.batch_size=3 or data.window=7" in cli.refused(*tiny(text=LINE))
    assert "depends on later" in cli.refused(*tiny(), "model.layers.1.direction=reverse")
    assert "Leave its nip out" in cli.refused(*tiny(), "model.layers.0.nip=3")
    assert not Path("outputs").exists()
    assert "1 of 2" in cli.refused("-m", *tiny(), "train.batch_size=4,400")
