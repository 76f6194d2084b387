import textwrap
from pathlib import Path

import pytest

from tests.support import QUICK


@pytest.fixture
def project(cli):
    """Writes modules into ./project, and returns the words that train with them."""

    def write(**modules):
        for name, text in modules.items():
            path = Path("project", *name.split("__")).with_suffix(".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(text))
        return "--config-dir", "project", *QUICK

    return write
