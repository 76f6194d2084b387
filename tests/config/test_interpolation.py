import os

import pytest

from orchestrator.config.interpolation import resolve
from orchestrator.errors import BadInput
from tests.support import write_experiment

ROUTES = {
    "absolute": "${{vars.a{n}}}",
    "relative": "${{{dots}a{n}}}",
    "brackets": "${{vars[a{n}]}}",
    "selected": "${{oc.select:vars.a{n},0}}",
    "computed": "${{vars.${{names.n{n}}}}}",
    "through an alias": "${{alias.a{n}}}",
}


def multiplying(route, as_list, levels):
    variables = {"a0": "x" * 10}
    for n in range(levels):
        reference = ROUTES[route].format(n=n, dots=".." if as_list else ".")
        variables[f"a{n + 1}"] = [reference] * 10 if as_list else reference * 10
    names = {f"n{n}": f"a{n}" for n in range(levels)}
    return {"vars": dict(reversed(variables.items())), "names": names, "alias": "${vars}"}


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_interpolations_that_multiply_are_refused_and_modest_ones_are_not(route, as_list):
    modest = resolve(multiplying(route, as_list, levels=2), ["vars"])["vars"]["a2"]
    assert modest == ([["x" * 10] * 10] * 10 if as_list else "x" * 1000)
    with pytest.raises(BadInput, match=r"vars\.a\d.*past the limit of 20,000 values"):
        resolve(multiplying(route, as_list, levels=9), ["vars"])


def test_a_long_text_cannot_be_repeated_without_bound():
    with pytest.raises(BadInput, match=r"copies: .*past the limit"):
        resolve({"text": "x" * 500_000, "copies": "${text}" * 100})


@pytest.mark.parametrize("tree", [{"a": "${b}", "b": "${a}"}, {"a": "${a.x}", "b": "${a.y}"}])
def test_a_circle_is_refused(tree):
    with pytest.raises(BadInput, match=r"circle|Recursive"):
        resolve(tree)


def test_hydras_own_values(cli, tmp_path):
    words = write_experiment(
        tmp_path,
        "here",
        """
        output_dir: ${hydra:runtime.cwd}/elsewhere
        name: ${hydra:job.name}-${hydra:runtime.choices.exp}-${hydra:runtime.choices.optim}
        """,
    )
    tree = cli.ok(*words, "optim=adamw", "--cfg", "job", "--resolve")
    assert (tree["output_dir"], tree["name"]) == (
        f"{os.getcwd()}/elsewhere",
        "orchestrator-here-adamw",
    )
    message = cli.refused("check", *words, "name='${hydra:runtime.output_dir}'")
    assert "name: of Hydra's own values, only ${hydra:runtime.cwd}" in message
