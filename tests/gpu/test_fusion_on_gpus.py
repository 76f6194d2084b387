import pytest

from tests.fusion import ADAMW, CONVOLUTIONAL, DENSE, EXTRAS, SGD, WORK, assert_all_twins

pytestmark = pytest.mark.usefixtures("without_charts")
ON_A_GPU = ("resources.gpus=1", "train.precision=fp32", "sweep.seeds=2")


@pytest.mark.parametrize(
    ("network", "optim"), [(DENSE, ADAMW), (CONVOLUTIONAL, SGD)], ids=["dense", "convolutional"]
)
def test_each_member_matches_its_unfused_twin(cli, network, optim):
    assert_all_twins(cli, network, *optim, *EXTRAS, *ON_A_GPU)


@pytest.mark.parametrize("work", WORK)
def test_tables_regression_and_own_modules_match_their_twins(cli, work):
    assert_all_twins(cli, *WORK[work](), "optim.lr=0.003,0.01", *ON_A_GPU)
