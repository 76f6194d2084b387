import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.in_memory import ArraySplit, match_classes, split_rows
from orchestrator.data.splitting import hold_out, limited
from orchestrator.errors import BadInput
from tests.data.reading import CPU, configured, load, refusal, whole

class_sizes = st.lists(st.integers(2, 200), min_size=1, max_size=8)


@given(class_sizes, st.floats(0.01, 0.5), st.integers(0, 99))
def test_the_split_is_a_stratified_partition(sizes, fraction, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    train, val = hold_out(labels, fraction, seed)
    assert sorted([*train, *val]) == list(range(len(labels)))
    assert len(val) == max(round(fraction * len(labels)), 1)
    assert set(labels[train]) == set(labels)
    # Some one share, rounded, gives every class's count.
    held = np.bincount(labels[val], minlength=len(sizes))
    assert ((held - 0.5) / sizes).max() <= ((held + 0.5) / sizes).min()
    np.testing.assert_array_equal(hold_out(labels, fraction, seed)[1], val)


def test_the_seed_changes_the_split():
    labels = np.arange(100) % 4
    assert set(hold_out(labels, 0.2, 0)[1]) != set(hold_out(labels, 0.2, 1)[1])


def test_one_example_cannot_be_split():
    with pytest.raises(BadInput, match="leaves none"):
        hold_out(np.zeros(1), 0.1, 0)


def test_a_limit_keeps_the_proportions_and_nests():
    labels, rows = np.repeat([0, 1], [300, 100]), np.arange(0, 400, 2)
    few, more = limited(rows, labels, 20, 0), limited(rows, labels, 40, 0)
    assert np.bincount(labels[few]).tolist() == [15, 5]
    assert set(few) < set(more) < set(rows)


@given(st.integers(2, 90), st.integers(2, 20), st.integers(0, 99))
def test_an_epoch_holds_every_example_once_with_its_label(count, batch_size, seed):
    rows = np.arange(2 * count)
    split = ArraySplit(rows[:, None].astype(np.float32), rows, rows[::2].copy())
    batches = list(split.train_batches(batch_size, seed, CPU))
    inputs, targets = map(torch.cat, zip(*batches, strict=True))
    assert len(batches) == split.steps(batch_size)
    assert min(len(batch.targets) for batch in batches) > 1
    assert inputs[:, 0].tolist() == targets.tolist()
    assert sorted(targets.tolist()) == rows[::2].tolist()
    again = torch.cat([batch.targets for batch in split.train_batches(batch_size, seed, CPU)])
    assert again.equal(targets)


def test_classes_match_by_name_and_numerals_only_stand_for_words():
    assert match_classes(["b", "c"], ["c", "a", "b"]).tolist() == [2, 0]
    assert match_classes(["0", "2"], ["c", "a", "b"]).tolist() == [0, 2]
    assert match_classes(["0", "1"], ["3", "5", "7"]) is None


def test_digits_are_standardised_on_the_training_split_and_keep_their_test_set():
    first, second = (load("digits", split_seed=seed) for seed in (0, 1))
    assert len(first.train) + len(first.val) + len(first.test) == 1797
    inputs = whole(first.train).inputs
    assert inputs.shape[1:] == (1, 8, 8)
    assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=1e-4)
    assert whole(first.test).targets.equal(whole(second.test).targets)
    assert not whole(first.val).targets.equal(whole(second.val).targets)
    assert "embedded" in refusal("digits", "somewhere")


def folds_of(count, arrays, **options):
    configs = (configured("arrays", folds=count, fold=fold, **options) for fold in range(count))
    parts = [split_rows(config, arrays, stratify=True) for config in configs]
    return [(part["train"][1], part["val"][1]) for part in parts]


def test_folds_validate_on_every_row_once_and_keep_the_classes_shares():
    labels = np.repeat([0, 1, 2], [50, 10, 5])
    folds = folds_of(5, {"train_y": labels})
    assert sorted(np.concatenate([val for _, val in folds])) == list(range(65))
    for train, val in folds:
        assert np.bincount(labels[val]).tolist() == [10, 2, 1]
        assert sorted([*train, *val]) == list(range(65))


@given(st.lists(st.integers(1, 60), min_size=4, max_size=12))
def test_no_group_or_time_lies_on_both_sides_of_a_fold(sizes):
    units = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    folds = folds_of(3, {"train_y": units % 2, "groups": units})
    assert sorted(np.concatenate([val for _, val in folds])) == list(range(len(units)))
    for train, val in folds:
        assert len(val) and not set(units[train]) & set(units[val])
    for train, val in folds_of(3, {"train_y": units % 2, "times": units}):
        assert units[train].max() < units[val].min()
        assert len(train) + len(val) == (units <= units[val].max()).sum()


def test_each_fold_fits_its_own_preprocessing(tmp_path):
    x = np.arange(30.0)[:, None] ** 2
    np.savez(path := tmp_path / "a.npz", x=x, y=np.arange(30) % 2)
    folds = [load("arrays", path, folds=3, fold=fold) for fold in range(3)]
    assert len({fold.fingerprint for fold in folds}) == 3
    for fold in folds:
        assert fold.info.preprocessing.mean == pytest.approx([x[fold.train.indices].mean()])
    np.savez(path, x=x, y=np.arange(30) % 2, x_val=x, y_val=np.arange(30) % 2)
    assert "sweep.folds" in refusal("arrays", path, folds=3)
    with pytest.raises(ValueError, match="cannot be cut into folds"):
        configured("text", folds=3)
