import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from orchestrator.config.composer import to_yaml
from orchestrator.config.interpolation import resolve
from orchestrator.trees import escaped
from tests.support import QUICK, ROOT, write_experiment


def config(cli, *words):
    return cli.ok(*words, "--cfg", "job", "--resolve")


def test_a_users_experiment_inherits_a_built_in_one(cli, tmp_path):
    text = "# @package _global_\ndefaults: [cifar, override /optim: adamw]\ntrain: {epochs: 2}"
    tree = config(cli, *write_experiment(tmp_path, "mine", text))
    assert (tree["data"]["name"], tree["optim"]["name"]) == ("cifar10", "adamw")
    assert (tree["train"]["epochs"], tree["train"]["batch_size"]) == (2, 128)


def test_a_users_experiment_wins_and_can_inherit_the_one_it_hides(cli, tmp_path):
    assert config(cli, *write_experiment(tmp_path, "cifar", "seed: 7"))["data"]["name"] == "digits"
    tree = config(cli, *write_experiment(tmp_path, "cifar", "defaults: [cifar]\nseed: 7"))
    assert (tree["seed"], tree["data"]["name"]) == (7, "cifar10")


def test_interpolations_see_overrides_and_resolve_only_on_request(cli, tmp_path):
    words = write_experiment(tmp_path, "mine", "vars: {n: 3}\nseed: ${vars.n}")
    assert yaml.safe_load(cli(*words, "--cfg", "job").out)["seed"] == "${vars.n}"
    assert config(cli, *words, "vars.n=5")["seed"] == 5


def test_a_missing_value_is_named(cli, tmp_path):
    assert "vars.width" in cli.refused(
        "check", *write_experiment(tmp_path, "mine", "vars:\n  width: ???")
    )


@pytest.mark.parametrize("text", ["données/a b", "a(1)", "007", "1e3", "x=1"])
def test_a_path_stays_the_text_that_was_typed(cli, text):
    assert config(cli, f"output_dir={text}")["output_dir"] == text


def test_under_reload_only_what_is_given_changes(cli):
    run = cli.ok(*QUICK, "optim.lr=0.3", "optim.momentum=0.5", "data.split_seed=4")["run"]
    tree = config(cli, f"reload={run}", "schedule=cosine", "data=digits", "optim.lr=0.2")
    assert (tree["optim"]["lr"], tree["optim"]["momentum"]) == (0.2, 0.5)
    assert (tree["schedule"]["name"], tree["data"]["split_seed"]) == ("cosine", 4)
    assert "nesterov" not in config(cli, f"reload={run}", "optim=adamw")["optim"]


@given(st.text("${}\\a:.1e", max_size=8))
def test_saved_text_is_never_interpolated(text):
    assert resolve(escaped({"key": [text], "other": "${x}"}))["key"] == [text]


@given(st.text("01e.-_nofy:", max_size=5) | st.floats(allow_nan=False) | st.booleans())
def test_printed_yaml_reads_back_the_same(value):
    assert OmegaConf.create(to_yaml({"key": value})).key == value


@pytest.mark.parametrize("text", ["batch_size: 32", "defaults: [{db: mysql}]"])
def test_another_programs_config_yaml_is_named(cli, tmp_path, text):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "config.yaml").write_text(text)
    message = cli.refused("check", "--config-dir", "conf", "+exp=digits")
    assert "conf/config.yaml takes the place of the built-in" in message


def test_an_edited_copy_of_the_root_still_replaces_it(cli, tmp_path):
    root = (ROOT / "conf" / "config.yaml").read_text().replace("seed: 1111", "seed: 5")
    (tmp_path / "config.yaml").write_text(root)
    assert config(cli, "--config-dir", ".", "+exp=digits")["seed"] == 5


def test_a_misspelt_key_of_a_function_is_refused_and_a_new_one_is_not(cli, tmp_path):
    text = "trainer: {_target_: mine.train, width: 16, beta1: 0.9, rate_g: 1, net: {depth: 2}}"
    words = write_experiment(tmp_path, "mine", text)
    assert "Did you mean 'trainer.width'?" in cli.refused("check", *words, "trainer.widht=8")
    assert "Did you mean 'trainer.width'?" in cli.refused("-m", *words, "trainer.widht=8,64")
    assert "trainer.net.depth" in cli.refused("check", *words, "trainer.net.dpeth=8")
    added = ["+trainer.widht=1", "trainer.beta2=1", "trainer.rate_d=1", "trainer.heads=1"]
    assert config(cli, *words, *added)["trainer"].keys() >= {"widht", "beta2", "rate_d", "heads"}


def test_choice_takes_null(cli, tmp_path):
    in_a_file = write_experiment(
        tmp_path, "clip", "sweep: {space: {train.clip_norm: 'choice(null, 1)'}}"
    )
    for words in (["train.clip_norm=choice(null,1)"], in_a_file):
        assert cli.ok("check", "-m", *words)["space"] == {"train.clip_norm": "choice(null, 1)"}


@pytest.mark.parametrize("values", ["range(0,1000000000000)", "range(0,1,1e-12)"])
def test_a_huge_range_is_refused_even_if_shuffled(cli, values):
    for sweep in (values, f"shuffle({values})"):
        assert "between 1 and 100,000 values" in cli.refused("check", "-m", f"seed={sweep}")
