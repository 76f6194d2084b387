"""The last checkpoint is cut or corrupt."""

from pathlib import Path

import pytest

from tests.faults.support import assert_shown_once
from tests.support import NOISY, QUICK, assert_same_run, history, saved_epochs, wait_until


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def change_a_number(path):
    path.write_text(path.read_text().replace('"val_loss": ', '"val_loss": -'))


def test_a_killed_run_goes_back_an_epoch_and_says_so(cli, shell, tmp_path):
    words, output_dir = (*NOISY, "launcher=local", "train.epochs=30"), tmp_path / "outputs"
    driver = shell.start(*words)
    wait_until(lambda: saved_epochs(output_dir) >= 4, driver)
    driver.kill()
    driver.wait()
    last = max(output_dir.glob("runs/*/checkpoints/epoch-*"))
    flip_a_bit(last / "model.safetensors")

    done = shell("resume", "last", "--json")

    assert f"{last / 'model.safetensors'} is cut or corrupt: its checksum" in done.err
    assert f"goes back to epoch {int(last.name.removeprefix('epoch-'))}." in done.err
    assert_same_run(done.json, cli.ok(*words, "output_dir=whole"))
    assert_shown_once(done.json)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", cut),
        ("state.safetensors", flip_a_bit),
        ("state.safetensors", Path.unlink),
        ("manifest.json", cut),
        ("manifest.json", change_a_number),
    ],
)
def test_damage_to_any_file_costs_one_epoch(cli, without_pictures, file, damage):
    damage(Path(cli.ok(*QUICK)["checkpoints"]["last"], file))
    done = cli("resume", "last", "train.epochs=4", "--json")
    assert file in done.err
    assert "goes back to epoch 3" in done.err
    assert_same_run(done.json, cli.ok(*QUICK, "train.epochs=4"))


def test_with_no_whole_checkpoint_nothing_is_overwritten(cli):
    run = cli.ok(*QUICK)
    for path in Path(run["dir"]).glob("checkpoints/*/model.safetensors"):
        path.write_bytes(b"junk")
    assert "no whole checkpoint" in cli.refused("resume", "last", "train.epochs=5")
    assert len(history(run)) == 3
