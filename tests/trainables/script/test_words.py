"""From overrides and placeholders to the words that run, and what is refused."""

import json
import sys
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.trainables.script.placeholders import expanded
from tests.support import write_experiment
from tests.trainables.script.support import LOSS, log_of, succeeds

SWITCHES = ["echo --s", "echo", "echo", "echo --s 1 2", "echo --s=x"]


def commands(cli, *words):
    done = cli("check", "--json", *words)
    assert done.status == 0, done.err
    assert not Path("outputs/runs").exists()
    assert not Path("outputs/sweeps").exists()
    return [" ".join(command) for command in done.json["commands"]]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("-m a=1,2 b=x -- echo {a}/{b}", ["echo 1/x", "echo 2/x"]),
        ("a=1e-3 b-c=False d=007 -- echo {flags}", ["echo --a=1e-3 --b-c=False --d=007"]),
        ("-m v=1.1,1.10 -- echo {v}", ["echo 1.1", "echo 1.10"]),
        ("a=1 +b=2 ~c d=[1,x] -- echo {a} {overrides}", ["echo 1 +b=2 ~c d=[1,x]"]),
        (
            "-m model=a,b model.lr=1 -- echo {overrides}",
            [f"echo model.lr=1 model={m}" for m in "ab"],
        ),
        ("-m reload=a,b data.path=p -- echo {reload} {data.path}", ["echo a p", "echo b p"]),
        ("-m m._target_=a.B,a.C -- echo {m._target_}", ["echo a.B", "echo a.C"]),
        ("params.name=x seed=3 name=y -- echo {flags} {seed}", ["echo --name=x 3"]),
        ("-m s=true,false,null,[1,2],x -- echo {--s}", SWITCHES),
        ("-m x=choice(-1e-5,1e-5) -- echo {x}", ["echo -0.00001", "echo 1e-05"]),
        ("out={seed}/m seed=3 -- echo {flags}", ["echo --out=3/m"]),
        ("a={b} b=1 -- echo {a} {b} {print} {} ${HOME}", ["echo {b} 1 {print} {} ${HOME}"]),
        ("a=1 -- echo {a} -- --json -m --help", ["echo 1 -- --json -m --help"]),
    ],
)
def test_the_words_that_would_run(cli, typed, expected):
    assert commands(cli, *typed.split()) == expected


def test_check_lists_the_points_that_a_random_search_then_runs(cli):
    words = ("-m", "x=interval(0.,1.)", "sweep.trials=3", *LOSS, "--", "echo", "loss", "{x}")
    trials = [f"echo loss {x}" for x in commands(cli, *words)]
    ran = succeeds(cli, *words)["trials"]
    assert trials == [f"echo loss echo loss {trial['params']['x']}" for trial in ran]


def test_a_command_in_yaml(cli, tmp_path):
    text = """
        # @package _global_
        command: [echo, --lr, {lr}, "{flags}"]
        params: {depth: 2, kind: a}
        sweep:
          space:
            lr: [1, 2]
            extra: {values: [7], when: {lr: 2}}
    """
    chosen = write_experiment(tmp_path, "mine", text)
    assert commands(cli, "-m", *chosen, "depth=3") == [
        "echo --lr 1 --depth=3 --kind=a",
        "echo --lr 2 --depth=3 --kind=a --extra=7",
    ]


def test_values_stay_words(cli, script):
    values = ["$(touch made); `touch made` > made", "two words", "${oc.env:HOME}", "é*"]
    typed = ",".join(f"'{value}'" for value in values)
    program = script("print('loss 1'); print(repr(sys.argv[1:]))", "{x}")
    result = succeeds(cli, "-m", f"x={typed}", *LOSS, *program)
    assert [log_of(t).splitlines()[1] for t in result["trials"]] == [repr([v]) for v in values]
    assert not Path("made").exists()


@given(st.recursive(st.text(st.characters(codec="utf-8", min_codepoint=32)), st.lists))
def test_hydra_reads_back_any_value(value):
    (word,) = expanded(["{overrides}"], {"key": value}, {}, {})
    assert OverridesParser.create().parse_override(word).value() == value


def test_the_parameters_as_a_file_and_in_python(cli, script):
    text = """
        import json, orchestrator
        assert orchestrator.params() == json.load(open(sys.argv[1]))
        print(json.dumps(orchestrator.params()))
        orchestrator.report(val_loss=1)
        assert not {"torch", "numpy", "pydantic", "hydra"} & set(sys.modules)
    """
    result = succeeds(cli, "a.b=1", "c=[x]", *script(text, "{params}"))
    assert json.loads(log_of(result)) == {"a.b": 1, "c": ["x"]}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("-- no-such-program", "'no-such-program' cannot be run. It is not on the PATH"),
        (f"-- {sys.executable} absent.py", "there is no absent.py"),
        ("--", "no command"),
        ("python train.py", "goes after `--`"),
        ("-m lr=1,2 -- echo", "lr: this parameter would not reach the command"),
        ("swep.trials=3 -- echo", "did you mean sweep?"),
        ("dropout=1 -- echo {dropuot} {flags}", "Did you mean {dropout}?"),
        ("a=1 -- echo x{flags}", "must stand alone"),
        ("a=1,2 -- echo {a}", "Add -m"),
        ("--metric loss=( -- echo", "no regular expression"),
        ("--metric loss=x -- echo", "has no group"),
        ("--metric loss -- echo", "NAME=PATTERN"),
        ("--metric a=(x) --metric a=(y) -- echo", "given twice"),
        ("--metric loss=(x) objective.metric=los -- echo", "Did you mean 'loss'?"),
        ("+exp=digits --metric loss=(x)", "are for a command"),
        ("-m a=1,2 sweep.scheduler=pbt -- echo {a}", "Use sweep.scheduler=asha"),
        ("resources.workers=2 -- echo", "starts its own workers"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(cli, typed, message):
    assert message in cli.refused(*typed.split())
    assert not [*Path().glob("outputs/*/*")]
