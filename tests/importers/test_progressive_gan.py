import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from orchestrator.api.sampling import is_generator
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trainables.builtin.build import load_network
from tests.importers.gan_reference import CHANNELS, LATENT, TensorFlow, Theano, pickled

rng = np.random.default_rng(0)
IMAGES = rng.normal(size=(8, CHANNELS, 16, 16))


def write_gan(era, lod=0.0, g=None, d=None, edit=lambda states: None):
    """Writes gan.pkl. Returns latents, and the reference's output for each network's folder."""
    g, d = g or {}, d or {}
    latents = rng.normal(size=(2, LATENT + g.get("label_size", 0)))
    networks = [era(lod, 1, **g), era(lod, 2, **d), era(lod, 3, **g)]
    outputs = {
        "gan/generator": networks[0].generate(latents),
        "gan/discriminator": networks[1].discriminate(IMAGES),
        "gan": networks[2].generate(latents),
    }
    names = ["G_paper", "D_paper", "G_progressive_8" if era is Theano else "G_paper"]
    states = [network.state(name) for network, name in zip(networks, names, strict=True)]
    edit(states)
    Path("gan.pkl").write_bytes(pickled(era, states))
    return latents, outputs


def assert_matches(latents, outputs):
    for folder, expected in outputs.items():
        network = load_network(Checkpoint.open(Path(folder)))
        x = torch.tensor(IMAGES if "disc" in folder else latents).float()
        listed = isinstance(network.input_shape, list)
        found = network.module([x[:, :LATENT], x[:, LATENT:]] if listed else x).detach()
        assert found.shape == expected.shape
        assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())
    assert not Path("executed").exists()


PLAIN = {"use_wscale": False, "use_leakyrelu": False, "use_pixelnorm": False}


@pytest.mark.parametrize(
    ("era", "lod", "g", "d"),
    [
        *[(era, lod, {}, {}) for era in (TensorFlow, Theano) for lod in (0, 0.25, 1, 1.5, 2)],
        (TensorFlow, 0.5, {"fused_scale": False}, {"fused_scale": False, "mbstd_group_size": 2}),
        (TensorFlow, 0, {"label_size": 2, "pixelnorm_epsilon": 0.1}, {"label_size": 2}),
        (TensorFlow, 0, {**PLAIN, "normalize_latents": False}, {"mbstd_group_size": 1}),
        (Theano, 0, {**PLAIN, "tanh_at_end": None}, {"mbstat_avg": None, "use_gdrop": True}),
    ],
)
def test_all_three_networks_match_the_reference(cli, era, lod, g, d):
    reference = write_gan(era, lod, g, d)
    assert cli.ok("import", "gan.pkl", "--output", "gan")["format"] == "progressive-gan"
    assert_matches(*reference)


def test_another_level_of_detail_can_be_chosen(cli):
    def grown(states):
        for state in states:
            state["variables"][0] = ("lod", np.float32(0))

    reference = write_gan(TensorFlow, 1.25, edit=grown)
    assert "0 to 2" in cli.refused("import", "gan.pkl", "--output", "gan", "--lod", 3)
    cli.ok("import", "gan.pkl", "--output", "gan", "--lod", 1.25)
    assert_matches(*reference)


def test_an_unknown_network_is_skipped_and_the_others_load(cli):
    latents, outputs = write_gan(
        Theano, edit=lambda states: states[1]["build_func_spec"].update(func="D_mnist")
    )
    done = cli("import", "gan.pkl", "--output", "gan")
    assert done.status == 0 and "discriminator network was skipped" in done.err
    assert "D_mnist" in done.err and not Path("gan/discriminator").exists()
    del outputs["gan/discriminator"]
    assert_matches(latents, outputs)


@pytest.mark.parametrize(
    "option",
    [
        {"use_batchnorm": True},
        {"use_layernorm": True},
        {"tanh_at_end": 1.0},
        {"label_size": 10},
        {"mbdisc_kernels": 50},
        {"mbstat_avg": "spatial"},
    ],
    ids=str,
)
def test_unsupported_options_are_refused_by_name(cli, option):
    write_gan(Theano, edit=lambda states: states[1]["build_func_spec"].update(option))
    assert f"{next(iter(option))}=" in cli.refused("import", "gan.pkl", "--output", "gan")
    assert not Path("gan").exists()


def test_damaged_and_hostile_pickles_are_refused(cli):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    words = ("import", "gan.pkl", "--output", "gan")
    write_gan(Theano, edit=lambda states: states[0]["param_values"].pop(4))
    assert "generator network" in cli.refused(*words)
    Path("gan.pkl").write_bytes(Path("gan.pkl").read_bytes()[:-99])
    assert "cut or corrupt" in cli.refused(*words)
    Path("gan.pkl").write_bytes(pickle.dumps((Hostile(), 1, 2)))
    assert "mkdir" in cli.refused(*words)
    assert os.listdir() == ["gan.pkl"]


@pytest.mark.parametrize("labels", [0, 2])
def test_a_generator_fills_a_grid(cli, labels):
    write_gan(TensorFlow, g={"label_size": labels})
    cli.ok("import", "gan.pkl", "--output", "gan")
    generator = Checkpoint.open(Path("gan"))
    assert is_generator(generator) and not is_generator(Checkpoint.open(Path("gan/discriminator")))

    def grid(count, seed):
        cli.ok("sample", "gan", "--output", "grid.png", "--count", count, "--seed", seed)
        return np.asarray(Image.open("grid.png")).astype(int)

    five, one = grid(5, 0), grid(1, 0)
    assert five.shape == (32, 48, 3) and not five[16:, 32:].any()
    assert np.abs(five[:16, :16] - one).max() <= 1 < np.abs(grid(1, 1) - one).max()
    assert (five[:16, 16:32] != one).any()
