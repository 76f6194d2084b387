from tests.recipes import EVERY_STEP, cuts
from tests.support import assert_same_run


def test_sparse_tables_and_the_auc_resume_inside_an_epoch(cli, everything, tmp_path):
    words = (*everything, "train.epochs=2", "train.batch_size=110")
    whole = cli.ok(*words, "output_dir=whole")
    with cuts(tmp_path / "cuts") as states:
        cli.ok(*words, EVERY_STEP)
    assert len(states) == 6
    for state in states[2:5:2]:
        assert_same_run(cli.ok("resume", "last", f"output_dir={state}"), whole)
