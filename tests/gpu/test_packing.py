"""Ray on real cards."""

SOURCE = """
import os, time, torch
from pathlib import Path

def train(config, context):
    held = torch.ones(1 << 20, device=context.device)
    folder = Path(config["trainer"]["folder"])
    (folder / f"on-{held.device.type}-{os.getpid()}").touch()
    while len(list(folder.glob("on-*"))) < 2:
        time.sleep(0.05)
    context.report({"val_loss": torch.cuda.get_per_process_memory_fraction()})
"""


def test_two_halves_train_at_once_on_reused_workers(cli, tmp_path):
    (tmp_path / "halves.py").write_text(SOURCE)
    words = ("--config-dir", tmp_path, "trainer._target_=halves.train", "train.epochs=1")
    words += (f"trainer.folder='{tmp_path}'", "resources.gpus=0.5", "resources.cpus=0.5")
    sweep = cli.ok("-m", *words, "seed=range(4)", "sweep.max_concurrent=2")
    assert [trial["metrics"]["val_loss"] for trial in sweep["trials"]] == [0.5] * 4
    assert len(list(tmp_path.glob("on-cuda-*"))) == 2
