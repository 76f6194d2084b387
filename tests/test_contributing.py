"""The examples of docs/contributing.md, each dropped into a copy of the package as one file."""

import re
import shutil

from tests.support import ROOT

EXAMPLE = re.compile(r"`(orchestrator/[\w/]+\.py)`[^`]*`[^`]+`[^`]*```python\n(.*?)```", re.DOTALL)


def test_each_addition_is_one_file(shell, tmp_path):
    copy = tmp_path / "copy"
    for folder in ("orchestrator", "conf", "experiments"):
        shutil.copytree(ROOT / folder, copy / folder)
    examples = EXAMPLE.findall((ROOT / "docs" / "contributing.md").read_text())
    assert len(examples) == 5
    for path, code in examples:
        (copy / path).write_text(code)
    env = {"PYTHONPATH": str(copy)}
    sweep = shell.ok(
        *("-m", "launcher=local", "resources.cpus=1", "train.epochs=4", "data.name=rings"),
        "model.layers=[{type:fc,nop:16},{type:soft_shrink},{type:fc,nop:auto}]",
        *("optim.lr=0,0.1", "optim.momentum=0.5,0.9"),
        *("sweep.search=climb", "sweep.trials=3", "sweep.scheduler=stalled"),
        env=env,
    )
    assert len(sweep["trials"]) == 3
    still = [trial for trial in sweep["trials"] if trial["params"]["optim.lr"] == 0]
    assert {(t["epochs"], t["reason"]) for t in still} == {(2, "pruned, since it stalled")}
    assert shell.ok("where", sweep["sweep"], env=env) == {"dir": sweep["dir"]}
