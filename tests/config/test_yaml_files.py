from pathlib import Path

import pytest

from orchestrator.nets.limits import MAX_DEPTH

TEXT = "# @package _global_\n# @author: someone else\nname: café\noptim:\n  lr: 1e-3\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def saved(content, name="exp/mine.yaml"):
    path = Path("configs", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return "--config-dir", "configs", f"+{path.parent.name}={path.stem}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_any_encoding_and_line_end_reads_the_same(cli, encoding, end):
    tree = cli.ok(*saved(TEXT.replace("\n", end).encode(encoding)), "--cfg", "job")
    assert (tree["name"], tree["optim"]["lr"]) == ("café", 0.001)


@pytest.mark.parametrize("name", ["exp/mine.yaml", "exp/mine.yml", "optim/mine.yaml"])
def test_the_package_line_may_be_forgotten(cli, name):
    words = saved("optim: {name: adamw, lr: 1e-3}", name)
    assert cli.ok(*words, "--cfg", "job")["optim"]["lr"] == 0.001


def test_a_target_takes_none_of_the_defaults_keys_but_inherits_arguments(cli):
    saved("defaults: [cifar]\nmodel: {_target_: a.B, x: 1}", "exp/base.yaml")
    words = saved("defaults: [base]\nmodel: {y: 2}")
    assert cli.ok(*words, "--cfg", "job")["model"] == {"_target_": "a.B", "x": 1, "y": 2}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seed: 1\nname: a\nseed: 2", "line 3: this is not valid YAML: found duplicate key seed"),
        ("optim:\n\tlr: 1", "not tabs"),
        ("optim:\n\xa0\xa0lr: 1", "line 2: there is a no-break space"),
        ("seed: 1\nname: \u201cx\u201d", "line 2: \u201cx\u201d has curly quotes"),
        ("seed: 1\nname: \x01", "line 2: this is not text"),
        ("seed:\xa01", "line 1: there is a no-break space"),
        ("```yaml\nseed: 1\n```", "Markdown"),
        ("- seed", "line 1: a config is a mapping"),
        ("seed=1", "line 1: a config is a mapping"),
        ("name: !!python/object/apply:os.getcwd []", "line 1"),
        ("vars: &a {b: *a}", "line 1: *a lies inside"),
        (BOMB, "limit of 20,000 values"),
        ("vars: " + "[" * 60 + "]" * 60, "limit of 56 levels"),
        ("vars: " + "[" * 5000 + "]" * 5000, "line 1"),
        ("#" * 2_000_000, "1 MiB"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_what_is_wrong_is_named_with_its_file(cli, text, expected):
    message = cli.refused("check", *saved(text))
    assert "mine.yaml" in message
    assert expected in message


def nested(depth):
    inner = "{type: seq, layers: [" * (depth - 1) + "{type: flatten}" + "]}" * (depth - 1)
    return f"model: {{layers: [{inner}, {{type: fc, nop: auto}}]}}"


def test_the_deepest_spec_works_and_a_deeper_one_is_refused(cli):
    assert cli.ok("check", *saved(nested(MAX_DEPTH)), "name=${seed}")["parameters"] == 650
    assert "more than 24 deep" in cli.refused("check", *saved(nested(MAX_DEPTH + 1)))
    assert "56 levels" in cli.refused("check", "model.layers=" + "[" * 3000 + "]" * 3000)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("{type:repeat,times:1000000000,layers:[{type:relu}]}", "10,000 layers"),
        ("{type:fc,nop:1000000000000}", "too large to allocate"),
        ("{type:fc,nop:100000000000000000000000}", "too large to allocate"),
        ("{type:repeat,times:9000,layers:[{type:fc,nop:20000}]}", "machine's memory"),
        ("{type:reshape,wo:8},{type:usample,wo:8000000}", "values for one example"),
    ],
)
def test_a_network_that_is_too_large_is_refused(cli, layers, expected):
    assert expected in cli.refused("check", f"model.layers=[{{type:flatten}},{layers}]")
