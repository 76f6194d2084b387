import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from orchestrator.clicks.id_index import IdIndex
from orchestrator.clicks.layers import SlotInputs, tables_of
from orchestrator.clicks.sparse_table import SparseTable, TableRules, TableSpec, Update
from orchestrator.clicks.task import TableTrainingMeter, click_metrics
from orchestrator.data.dataset import Batch
from orchestrator.errors import BadInput
from orchestrator.nets.network import ModelConfig

ANY_ID = st.integers(1, 2**64 - 1) | st.integers(1, 40)


def ids_of(*values):
    return np.array(values, np.uint64)


def table_with(width=2, seed=1, **rules):
    return SparseTable(TableSpec(width, seed, TableRules(**rules)))


def step(table, ids, gradient=1.0, shows=1, clicks=0):
    rows, ones = table.find_or_create(ids), np.ones(len(ids), np.float32)
    gradients = np.full((len(ids), table.spec.width), gradient, np.float32)
    table.apply(rows, Update(gradients, ones * shows, ones * clicks))
    return table.read(rows)


def network(slots=2, **layer):
    torch.manual_seed(0)
    return ModelConfig.parse({"layers": [layer]}).build([(slots,), (0,)], 1).module


def inputs_of(examples):
    ids = ids_of(*(id_ for example in examples for bag in example for id_ in bag))
    sizes = np.array([[len(bag) for bag in example] for example in examples], np.uint16)
    return SlotInputs(ids, sizes, torch.zeros(len(examples), 0))


@given(st.lists(st.sets(ANY_ID, max_size=60), max_size=8))
def test_the_index_behaves_like_a_dict(batches):
    index, known = IdIndex(), {}
    for batch in map(list, batches):
        assert index.find(ids_of(*batch)).tolist() == [known.get(id_, 0) for id_ in batch]
        new = [id_ for id_ in batch if id_ not in known]
        known.update(zip(new, index.add(ids_of(*new)).tolist(), strict=True))
    assert index.find(ids_of(*known)).tolist() == list(range(1, len(known) + 1))


def test_the_index_takes_many_ids_that_differ_only_in_high_bits():
    index, ids = IdIndex(), np.arange(1, 200_001, dtype=np.uint64) << np.uint64(44)
    rows = index.add(ids)
    assert (index.find(ids) == rows).all()
    assert not index.find(ids + np.uint64(1)).any()


@given(st.lists(ANY_ID, min_size=2, max_size=30, unique=True))
def test_a_first_value_depends_only_on_the_seed_and_the_id(ids):
    def first(seed, batches):
        table = table_with(width=4, seed=seed, init=0.5)
        for batch in batches:
            table.find_or_create(ids_of(*batch))
        return table.read(table.find(ids_of(*ids)))

    together = first(1, [ids])
    assert (together == first(1, [[id_] for id_ in reversed(ids)])).all()
    assert (together != first(2, [ids])).any(1).all()
    assert len(np.unique(together, axis=0)) == len(ids)
    assert np.abs(together).max() <= 0.5


def test_rows_of_one_value_train_as_pytorch_adagrad_does():
    """With one value in a row, row-wise Adagrad is the ordinary one."""
    model = network(type="slot_linear", lr=0.3, damping=2.0)
    weights = torch.zeros(6, requires_grad=True)
    optimiser = torch.optim.Adagrad([weights], 0.3, initial_accumulator_value=2.0, eps=0)
    rng, meter, shows, clicks = np.random.default_rng(0), TableTrainingMeter(model), 0, 0
    for _ in range(5):
        ids, labels = rng.integers(0, 6, (7, 2, 3)), torch.tensor(rng.integers(0, 2, 7)).float()
        # Scaled, as under fp16.
        (64 * meter.step(Batch(inputs_of(ids.tolist()), labels))).backward()
        logits = (weights[ids] * torch.tensor(ids > 0)).sum((1, 2))
        F.binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()
        optimiser.step()
        optimiser.zero_grad()
        shows += np.bincount(ids.ravel(), minlength=6)
        clicks += np.bincount(ids[labels.numpy() > 0].ravel(), minlength=6)
    state = model.state_dict()
    assert state["0.rows.ids"].tolist() == [1, 2, 3, 4, 5]
    torch.testing.assert_close(state["0.rows.values"][:, 0], weights.detach()[1:])
    assert state["0.rows.shows"].tolist() == shows[1:].tolist()
    assert state["0.rows.clicks"].tolist() == clicks[1:].tolist()


def test_a_row_has_one_sum_of_squares():
    table, one = table_with(lr=1.0, damping=3.5), np.ones(1, np.float32)
    rows = table.find_or_create(ids_of(9))
    table.apply(rows, Update(np.array([[3, -4]], np.float32), one, one))
    assert table.read(rows).tolist() == [[-3 / 4, 4 / 4]]


def test_admission_and_eviction_follow_the_counts():
    table = table_with(admit=3.0, evict=1.5, click_weight=3.0, decay=0.5, init=0.1)
    assert not step(table, ids_of(1, 2)).any()
    assert not step(table, ids_of(1)).any()
    admitted = step(table, ids_of(3), clicks=1)
    assert 0 < np.abs(admitted).max() <= 0.1
    trained = step(table, ids_of(3), shows=0)
    assert (trained < admitted).all()
    table.end_epoch()
    assert len(table) == 1
    assert (table.read(table.find(ids_of(3))) == trained).all()


def test_pooling_skips_padding_and_evaluation_creates_no_rows():
    layers = [{"type": "slot_embedding", "nop": 2, "pool": "mean", "slots": [2, 0]}]
    model = ModelConfig.parse({"layers": layers}).build([(3,), (0,)]).module
    table = tables_of(model)[0].table
    a, b = table.read(table.find_or_create(ids_of(5, 2**63 + 1)))
    output = model(inputs_of([[[5, 0, 2**63 + 1], [5], [0]], [[77], [5], [5, 5]]]))
    np.testing.assert_allclose(output, [[0, 0, *(a + b) / 2], [*a, 0, 0]], rtol=1e-6)
    assert len(table) == 2


def test_rows_of_another_width_are_refused():
    state = network(type="slot_embedding", nop=2).state_dict()
    with pytest.raises(BadInput, match="rows have 3 values"):
        network(type="slot_embedding", nop=3).load_state_dict(state)


@given(*[st.lists(st.integers(-8, 8), min_size=1, max_size=30)] * 2)
def test_metrics_agree_with_scikit_learn(clicked, passed):
    metrics = click_metrics(np.float32(clicked), np.float32(passed))
    labels, logits = [1] * len(clicked) + [0] * len(passed), np.array(clicked + passed)
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, logits))
    assert metrics["loss"] == pytest.approx(log_loss(labels, 1 / (1 + np.exp(-logits))), rel=1e-5)
