from pathlib import Path

import numpy as np
import pytest

from orchestrator.sweeps.analysis.report.importance import parameter_importance

KEYS = ("lr", "decay", "width")


def points(rng, count):
    return [
        {
            "lr": float(10 ** rng.uniform(-4, 0)),
            "decay": float(10 ** rng.uniform(-6, -2)),
            "width": int(rng.choice([32, 64, 128])),
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize("count", [8, 16, 60])
@pytest.mark.parametrize("noise", ["standard_normal", "standard_cauchy"])
def test_at_most_one_in_ten_sweeps_of_pure_noise_names_a_key(count, noise):
    rng = np.random.default_rng(count)
    named = [
        bool(parameter_importance(points(rng, count), getattr(rng, noise)(count), KEYS))
        for _ in range(100)
    ]
    assert sum(named) <= 10


@pytest.mark.parametrize("count", [16, 60])
def test_the_one_key_that_matters_is_found(count):
    rng, found = np.random.default_rng(count), []
    for _ in range(50):
        tried = points(rng, count)
        scores = [-((np.log10(p["lr"]) + 2) ** 2) + 0.3 * rng.standard_normal() for p in tried]
        found.append(list(parameter_importance(tried, scores, KEYS)))
    assert sum(keys[:1] == ["lr"] for keys in found) >= 45
    assert sum(len(keys) > 1 for keys in found) <= 5


def test_equal_scores_name_nothing():
    assert parameter_importance(points(np.random.default_rng(0), 16), [0.5] * 16, KEYS) == {}


def test_a_grid_names_the_key_that_makes_trials_diverge_and_not_the_idle_one():
    grid = [{"lr": lr, "decay": d} for lr in (0.01, 0.1, 1, 100) for d in (0, 1e-6, 1e-5)]
    scores = [{0.01: -0.5, 0.1: -0.1, 1: -1e9, 100: -np.inf}[point["lr"]] for point in grid]
    assert parameter_importance(grid, scores, ["lr", "decay"]) == {"lr": pytest.approx(1)}


SMALL = [{"lr": lr, "momentum": m} for lr in (1e-4, 3e-3, 0.1) for m in (0.8, 0.9)]


@pytest.mark.parametrize("noise", ["standard_normal", "standard_cauchy"])
def test_seeds_do_not_make_noise_look_like_an_effect(noise):
    rng, seeds, named = np.random.default_rng(0), np.repeat(range(3), 6), 0
    for _ in range(200):
        scores = getattr(rng, noise)(18) + 3 * rng.standard_normal(3)[seeds]
        scores[rng.random(18) < 0.1] = -np.inf
        named += bool(parameter_importance(SMALL * 3, scores, ["lr", "momentum"], list(seeds)))
    assert named <= 20


@pytest.mark.parametrize(
    ("seeds", "loss", "said"),
    [
        (3, "1 / {lr} + {seed} % 3", '<th scope="row">lr</th><td><meter'),
        (1, "1 / {lr} + {seed} % 3", "too small to tell"),
        (3, "1 / {lr}", "too small to tell"),
    ],
)
def test_a_small_grid_uses_its_seeds_or_says_that_it_is_too_small(cli, seeds, loss, said):
    space = ("lr=0.0001,0.003,0.1", "momentum=0.8,0.9", f"sweep.seeds={seeds}")
    script = ("awk", f"BEGIN {{{{ print {loss} + 0 * {{momentum}} }}}}")
    done = cli("-m", "--json", "launcher=local", *space, "--metric", "loss=(.+)", "--", *script)
    page = Path(done.json["dir"], "artifacts", "report.html").read_text()
    assert said in page.partition('id="importance"')[2]
