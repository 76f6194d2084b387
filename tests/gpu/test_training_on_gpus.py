import pytest
import torch

from tests.recipes import EVERY_STEP, assert_close_run, cuts
from tests.second_device.support import NOISY
from tests.support import QUICK, assert_same_run, history

pytestmark = pytest.mark.usefixtures("without_pictures")
CPU, GPU = "resources.gpus=0", "resources.gpus=1"
FP32 = (*QUICK, "train.precision=fp32")


@pytest.mark.parametrize(("first", "second"), [(GPU, CPU), (CPU, GPU)])
def test_a_checkpoint_goes_on_with_the_other_device(cli, tmp_path, replays, first, second):
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*FP32, first, EVERY_STEP)
    scored = cli.ok("eval", "last", second)
    assert scored["metrics"]["test_loss"] == pytest.approx(whole["metrics"]["test_loss"], rel=1e-4)
    assert_close_run(cli.ok("resume", "last", f"output_dir={states[5]}", second), whole)
    assert len(history(cli.ok("resume", whole["run"], "train.epochs=4", second))) == 4
    assert replays


@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
def test_a_resume_inside_an_epoch_is_bit_for_bit(cli, tmp_path, precision):
    words = (*QUICK, GPU, *NOISY, "optim=adamw", "train.ema=0.9", f"train.precision={precision}")
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*words, EVERY_STEP)
    assert_same_run(cli.ok("resume", "last", f"output_dir={states[5]}"), whole)


def test_two_workers_on_halves_of_a_card_match_one(real_card, ray_installed, cli, shared_ray):
    shared = cli.ok(*FP32, "resources.gpus=0.5", "resources.workers=2")
    assert_close_run(shared, cli.ok(*FP32, GPU))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL takes two CUDA devices")
def test_two_workers_over_nccl_match_one_and_resume_exactly(
    cli, ray_installed, shared_ray, tmp_path
):
    two = (GPU, "resources.workers=2")
    assert_close_run(cli.ok(*FP32, *two), cli.ok(*FP32, GPU))
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*QUICK, *two, *NOISY, EVERY_STEP, "output_dir=noisy")
    assert_same_run(cli.ok("resume", "last", f"output_dir={states[5]}"), whole)
