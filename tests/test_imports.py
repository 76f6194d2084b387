"""What the package imports: only what it declares, and never in a circle."""

import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT


@pytest.fixture(scope="module")
def graph():
    """Imports inside functions and for type checking count too."""
    return grimp.build_graph("orchestrator", include_external_packages=True, cache_dir=None)


def is_own(module):
    return module.partition(".")[0] == "orchestrator"


def test_no_modules_import_each_other_in_a_circle(graph):
    imports = {m: graph.find_modules_directly_imported_by(m) for m in filter(is_own, graph.modules)}
    # It raises an error that lists the circle.
    assert set(TopologicalSorter(imports).static_order()) >= imports.keys()


def test_every_imported_package_is_declared(graph):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [group for name, group in project["optional-dependencies"].items() if name != "dev"]
    declared = {
        canonicalize_name(Requirement(line).name)
        for group in (project["dependencies"], *extras)
        for line in group
    }
    providers = packages_distributions()
    outside = {m for m in graph.modules if not is_own(m) and m not in sys.stdlib_module_names}
    undeclared = [
        module
        for module in sorted(outside)
        if not declared & {canonicalize_name(name) for name in providers.get(module, [module])}
    ]
    assert undeclared == []
