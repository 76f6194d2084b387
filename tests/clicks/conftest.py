import numpy as np
import pytest

# Two tables, a float slot, bags, padding, admission, eviction, batch norm and dropout.
EVERYTHING = """# @package _global_
defaults: [ctr, {override /schedule: cosine}, _self_]
data: {columns: [click, user, words, price], floats: [price], val_fraction: 0.2}
train: {batch_size: 32, clip_norm: 0.5}
model:
  layers:
    - type: branch
      layers:
        - {type: slot_linear, slots: [1], evict: 1, decay: 0.5}
        - - {type: slot_embedding, nop: 4, pool: mean, admit: 2}
          - {type: fc, nop: 8, bias: false}
          - {type: bn}
          - {type: dropout, ratio: 0.1}
          - {type: fc, nop: auto}
    - {type: addtable}
    - {type: sigmoid}
"""


@pytest.fixture
def everything(tmp_path):
    """The words of a small run that uses every feature, on clicks that `user` decides."""
    rng, lines = np.random.default_rng(0), []
    for _ in range(400):
        user = int(rng.integers(20))
        words = rng.integers(0, 300, rng.integers(1, 5)).tolist()
        click = int(rng.random() < 0.1 + 0.8 * (user % 2))
        slots = [[click], [2**64 - 1 - user], words, rng.normal(50, 9, 2).round(2).tolist()]
        lines.append(" ".join(str(word) for slot in slots for word in (len(slot), *slot)))
    (tmp_path / "log.txt").write_text("\n".join(lines))
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp" / "everything.yaml").write_text(EVERYTHING)
    paths = [f"data.{key}={tmp_path / 'log.txt'}" for key in ("path", "test_path")]
    return [
        "--config-dir",
        tmp_path,
        "+exp=everything",
        *paths,
        "data.allow_overlap=true",
        "launcher=local",
        "resources.cpus=1",
    ]


@pytest.fixture
def criteo(outside_data):
    folder = outside_data / "clicks"
    paths = f"data.path={folder}/criteo_train.csv", f"data.test_path={folder}/criteo_test.csv"
    return ["+exp=ctr", *paths, "resources.cpus=1"]
