from pathlib import Path

import numpy as np
import pytest
import torch

from tests.nets.specs import as_if_trained

SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)
        self.head = nn.Linear(72, classes)

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().view(x.shape[0], -1))
"""
OWN = "{_target_: surgery_net.Net, classes: auto}"


@pytest.mark.parametrize("model", [OWN, f"{{layers: [{OWN}]}}"])
def test_weights_for_a_module_of_ones_own_are_imported_and_exported(cli, model):
    Path("mine/model").mkdir(parents=True)
    Path("mine/surgery_net.py").write_text(SOURCE)
    Path("mine/model/net.yaml").write_text(model)
    exec(SOURCE, names := {})
    net, x = as_if_trained(names["Net"](10)), torch.randn(3, 1, 8, 8)
    torch.save(net.state_dict(), "w.pt")
    cli.ok("import", "w.pt", "model=net", "data=digits", "--config-dir", "mine", "--output", "in")

    Path("new.lst").write_text("7\n2\n")
    _, fold = cli.ok("export", "in", "--output", "out", "--classes", "new.lst", "--fold-bn")[
        "steps"
    ]
    assert not fold["changed"] and len(fold["kept"]) == 1
    np.save("x.npy", x.numpy())
    cli.ok("predict", "out", "--input", "x.npy", "--output", "y.npy")
    torch.testing.assert_close(torch.from_numpy(np.load("y.npy")), net(x)[:, [7, 2]])

    assert cli.ok("export", "in", "--output", "m.pt2", "--fold-bn")["steps"][0]["changed"]
    torch.testing.assert_close(torch.export.load("m.pt2").module()(x), net(x))
    cli.ok("export", "in", "--output", "copy", "--freeze-bn")
    assert cli.ok("diff", "in", "copy", "--ignore-signs")["same_weights"]
    Path("copy").rename("moved")
    assert "--trust-code" in cli.refused("export", "moved", "--output", "again")
