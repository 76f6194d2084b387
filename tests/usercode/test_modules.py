import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator.usercode.serialising import pack, unpack
from tests.support import QUICK, assert_same_run, history, weights

NET = """
open("imported", "a").close()
class Net(nn.Module):
    def __init__(self, classes=10, width=4, fail=False):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, width, 3), nn.LazyLinear(classes)
        self.fail = fail
    def forward(self, x):
        if self.fail:
            raise KeyError("my own mistake")
        return self.head(self.conv(x).relu().view(len(x), -1))
"""
OWN = "model._target_=mine.Net"


def test_a_whole_model_keeps_its_names_and_layout_and_predicts(cli, project):
    run = cli.ok(*project(mine=NET), "model.classes=auto", OWN, "model.width=3")
    assert weights(run)["head.weight"].shape == (10, 3 * 36)
    shutil.rmtree("project")
    assert (
        cli.ok("eval", "last", "resources.cpus=1")["metrics"]["val_loss"]
        == run["metrics"]["val_loss"]
    )
    assert orchestrator.predict("last", np.zeros((5, 1, 8, 8))).shape == (5, 10)
    assert "mine" not in sys.modules


def test_packages_nested_targets_and_files_beside_the_code(cli, project):
    words = project(
        pkg__sizes="import pathlib\nN = int((pathlib.Path(__file__).parent / 'n.txt').read_text())",
        pkg__nets="""
        from .sizes import N
        def make(act, norm):
            return nn.Sequential(nn.Flatten(), nn.Linear(64, N), norm(N), act, nn.Linear(N, 10))
        """,
    )
    Path("project/pkg/n.txt").write_text("7")
    parts = (
        "act:{_target_:torch.nn.ELU,_args_:[2.0]},norm:{_target_:torch.nn.LayerNorm,_partial_:true}"
    )
    report = cli.ok("check", *words, f"model={{_target_:pkg.nets.make,{parts}}}")
    assert report["parameters"] == 65 * 7 + 2 * 7 + 8 * 10


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["model._target_=nowhere.Net"], "no module 'nowhere'"),
        (["model._target_=mine.Nett"], "Did you mean Net?"),
        (["model._target_=Net"], "my_module.MyClass"),
        ([OWN, "model.widht=3"], "Did you mean model.width?"),
        (["model.layers.2={_target_:torch.nn.Linear}"], "in_features"),
        (["model.layers.2={_target_:builtins.dict}"], "not a torch.nn.Module"),
        (["model.layers.2={_target_:torch.nn.Flatten,start_dim:0}"], "must stay the batch"),
        (["optim.momentum=0.5", "optim._target_=torch.optim.Adam"], "optim.momentum: unknown key"),
        (["task.loss={_target_:torch.nn.CrossEntropyLoss,reduction:none}"], "Return their mean"),
        (["task.metrics.err1._target_=mine.Net"], "another name"),
        (["task=supervised"], "task.loss"),
        (["trainer._target_=math.sqrt"], "cannot be called"),
        (["model._target_=__main__.Net", "launcher=ray"], "launcher=local"),
    ],
)
def test_a_wrong_target_is_refused_before_anything_starts(cli, project, words, expected):
    assert expected in cli.refused(*project(mine=NET), *words)
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (NET, "raise KeyError"),
        (NET.replace("if self.fail", "if self.training"), "raise KeyError"),
        ("import not_installed", "import not_installed"),
        ("def broken(:", "def broken(:"),
        ("raise SystemExit(0)", "raise SystemExit"),
    ],
)
def test_an_exception_shows_the_users_own_frames(cli, project, source, line):
    done = cli(*project(mine=source), OWN, "model.fail=true")
    assert done.status == 1
    assert str(Path("project/mine.py").resolve()) in done.err
    assert line in done.err
    assert "/orchestrator/" not in done.err


def test_in_a_sweep_only_the_trial_that_raises_fails(cli, project, without_charts):
    sweep = cli.ok("-m", *project(mine=NET), OWN, "model.fail=true,false")
    assert [trial["status"] for trial in sweep["trials"]] == ["failed", "finished"]


def test_targets_can_be_swept_and_the_sweep_resumed(cli, project, without_charts):
    kinds = "optim._target_=torch.optim.SGD,torch.optim.NAdam"
    words = ("-m", *project(mine=NET), OWN, "optim.weight_decay=0.1", kinds)
    whole = cli.ok(*words)
    cli.ok(*words, "train.epochs=2")
    for pair in zip(
        whole["trials"], cli.ok("resume", "last", "train.epochs=3")["trials"], strict=True
    ):
        assert_same_run(*pair)


def test_an_optimiser_with_plain_numbers_as_state_resumes_exactly(cli, project):
    words = project(
        mine="""
        import random
        class Counting(torch.optim.Optimizer):
            def __init__(self, params, lr):
                super().__init__(params, {"lr": lr, "k": 0})
            def step(self):
                for group in self.param_groups:
                    group["k"] += 1
                    for p in group["params"]:
                        n = self.state[p]["n"] = self.state[p].get("n", 0) + 1
                        p.data -= group["lr"] * random.random() * p.grad / (n + group["k"])
        def halving(position, epochs):
            return 0.5 ** int(position)
        class Seen:
            n = 0
            def update(self, output, target): self.n += len(target)
            def compute(self): return self.n
        """
    )
    words += ("optim={_target_:mine.Counting,lr:1}", "schedule._target_=mine.halving")
    words += ("task.metrics.seen._target_=mine.Seen",)
    whole = cli.ok(*words)
    cli.ok(*words, "train.epochs=1")
    assert_same_run(whole, cli.ok("resume", "last", "train.epochs=3"))
    assert [(line["lr"], line["train_seen"]) for line in history(whole)] == [
        (1, 200),
        (0.5, 200),
        (0.25, 200),
    ]


def test_own_parts_that_equal_the_built_in_ones_train_the_same(cli):
    own = ("task.loss._target_=torch.nn.CrossEntropyLoss", "model.layers.2._target_=torch.nn.ReLU")
    own += ("optim={_target_:torch.optim.SGD,lr:0.05,momentum:0.9}",)
    assert_same_run(cli.ok(*QUICK), cli.ok(*QUICK, *own))


def test_a_float_target_takes_the_shape_of_the_output(cli):
    words = ("+exp=autoencoder", *QUICK[1:], "train.epochs=1")
    own = cli.ok(*words, "task.loss._target_=torch.nn.MSELoss")
    assert own["metrics"]["val_loss"] == pytest.approx(cli.ok(*words)["metrics"]["val_loss"])


def test_a_resume_runs_the_copy_unless_told_otherwise(cli, project):
    words = (*project(mine=NET), OWN)
    whole = cli.ok(*words)
    cli.ok(*words, "train.epochs=2")
    project(mine=NET.replace("if self.fail", "if self.training"))
    done = cli("resume", "last", "train.epochs=3", "--json")
    assert "mine.py changed" in done.err
    assert_same_run(whole, done.json)
    assert "my own mistake" in cli("resume", "last", "train.epochs=4", "--update-code").err
    project(mine=NET)
    assert cli.ok("resume", "last", "--update-code")["epochs"] == 4


def test_code_from_elsewhere_is_imported_only_when_trusted(cli, project):
    run = cli.ok(*project(mine=NET), OWN)
    shutil.copytree(run["checkpoints"]["best"], "checkpoint")
    copy = shutil.copytree(run["dir"], "outputs/runs/copy")
    np.save("x.npy", np.zeros((2, 1, 8, 8)))
    shutil.rmtree("project")
    routes = [
        ("eval", "checkpoint", "launcher=local", "resources.cpus=1"),
        ("export", "checkpoint", "--output", "exported"),
        ("diff", "checkpoint", "checkpoint"),
        ("check", "reload=checkpoint"),
        ("check", "-m", "reload=checkpoint", "optim.lr=0.1,0.2"),
        ("reload=checkpoint", "launcher=local", "resources.cpus=1"),
        ("predict", "checkpoint", "--input", "x.npy", "--output", "y.npy"),
        ("resume", copy, "train.epochs=4"),
    ]
    Path("imported").unlink()
    cli.refused("sample", "checkpoint")
    for words in routes:
        assert "--trust-code" in cli.refused(*words)
    for function in (orchestrator.load_model, orchestrator.log_model, orchestrator.evaluate):
        with pytest.raises(orchestrator.BadInput, match="trust_code"):
            function("checkpoint")
    assert cli.ok("reload=checkpoint", "--cfg", "job")["model"] == {"_target_": "mine.Net"}
    assert not Path("imported").exists()
    for words in routes:
        cli.ok(*words, "--trust-code")
    assert orchestrator.load_model("checkpoint", trust_code=True).head.out_features == 10


@pytest.mark.parametrize("has_code", [False, True])
def test_a_target_that_was_written_into_a_manifest_is_not_trusted(cli, project, has_code):
    run = cli.ok(*project(mine=NET), *[OWN] * has_code)
    path = Path(run["checkpoints"]["best"], "manifest.json")
    manifest = json.loads(path.read_text())
    manifest["config"]["model"] = {"_target_": "os.mkdir", "_args_": ["made"]}
    path.write_text(json.dumps(manifest))
    assert "--trust-code" in cli.refused("eval", "last")
    assert not Path("made").exists()


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(
    st.recursive(
        LEAVES,
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(LEAVES, inner),
        max_leaves=8,
    )
)
def test_state_comes_back_as_it_was(plain):
    state = {"a.b": torch.ones(2), "a": {"b": np.arange(3)}, "plain": plain}
    back = unpack(*pack(state))
    assert repr(back) == repr(state)
