import gzip
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.clicks.data import lines as click_text
from orchestrator.clicks.data.log import ClickData
from orchestrator.clicks.data.split import Selection
from orchestrator.errors import BadInput

CPU = torch.device("cpu")
CSV = "label,n,site\n1,0,a9f\n0,,0\n0,7,\n"
SLOTS = "1 1 2 5 6\n1 0 1 0\n"


def load(path, content=None, fitted=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    paths = {"path": str(path), "test_path": str(path)}
    return ClickData.parse({"name": "clicks", **paths, **options}).load(fitted)


def examples(dataset):
    inputs, labels = next(dataset.test.eval_batches(10_000, CPU))
    return inputs.ids.tolist(), inputs.sizes.tolist(), labels.tolist()


def test_ids_are_stable_and_tell_columns_and_values_apart(tmp_path):
    ids, _, labels = examples(load(tmp_path / "log", CSV))
    assert labels == [1, 0, 0]
    assert len(set(ids) - {0}) == 6
    # Saved models hold these.
    assert ids[:2] == [13061071768375722049, 6984709203641108384]
    assert examples(load(tmp_path / "log", counts=["n"]))[0][4] == 3048798131781732115


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (gzip.compress(CSV.encode(), mtime=0), {}),
        (CSV.encode("utf-16"), {}),
        (CSV.replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (CSV.replace(",", "\t"), {}),
        ("sep=;\r\n" + CSV.replace(",", ";"), {}),
        (CSV.replace(",", " ; ") + "\n;;\n", {}),
        (',Label,N,site\n0,1.0,0.0,"a9f"\n\n1,0.0,,0\n2,0.0,7.0,', {}),
        (CSV.partition("\n")[2], {"columns": ["y", "n", "site"], "label": "y"}),
        ("n,x,site,y\n0,q,a9f,true\n,q,0,FALSE\n7,q,,0", {"label": 3, "ignore": ["x"]}),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content, options):
    assert examples(load(tmp_path / "b", content, **options)) == examples(load(tmp_path / "a", CSV))


@pytest.mark.parametrize("title", ["Clicks of March", "Exported today, by me"])
def test_a_title_is_named_as_a_likely_cause(tmp_path, title):
    with pytest.raises(BadInput, match=r"line 1.*a title above the header"):
        load(tmp_path / "log", f"{title}\n{CSV}")


def test_an_accent_has_one_id_however_it_is_composed(tmp_path):
    first, second = examples(load(tmp_path / "log", "label,a\n0,\u00e9\n1,e\u0301\n"))[0]
    assert first == second


def test_counts_share_buckets(tmp_path):
    rows = "".join(f"{row % 2},{n}\n" for row, n in enumerate([1000, 1001, 0, 1, 2, 3, -3, ""]))
    ids = examples(load(tmp_path / "log", f"label,n\n{rows}", counts=["n"]))[0]
    assert ids[0] == ids[1]
    assert len(set(ids)) == 7


BAG = st.lists(st.integers(0, 2**64 - 1), min_size=1, max_size=4)


@given(st.lists(st.tuples(BAG, BAG), min_size=2, max_size=12))
def test_multislot_keeps_every_id(tmp_path_factory, rows):
    lines = [[a, [0.5, 2], [row % 2], b] for row, (a, b) in enumerate(rows)]
    text = "\n".join(" ".join(str(w) for bag in line for w in (len(bag), *bag)) for line in lines)
    ids, sizes, labels = examples(
        load(tmp_path_factory.mktemp("m") / "f", text, label=2, ignore=[1])
    )
    assert ids == [id_ for a, b in rows for id_ in a + b]
    assert sizes == [[len(a), len(b)] for a, b in rows]
    assert labels == [row % 2 for row in range(len(rows))]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CSV + "\n1,2\n", {}, "line 6, slot site: the line has 2 cells, but 3"),
        (CSV + "1,2,3,4\n", {}, "line 5, slot site: the line has 4 cells"),
        (CSV + "2,1,a\n", {}, "line 5, slot label: found '2'"),
        (CSV + '1,2,"a\n0,1,b\n', {}, "line 5, slot site: the quote"),
        (CSV + '1,2,"a\n', {}, "line 5, slot site: the quote"),
        (CSV + "1,many,a\n", {"counts": ["n"]}, "line 5, slot n: found 'many'"),
        (CSV + "1,0.5,a\n", {"counts": ["n"]}, "line 5, slot n: .* data.floats"),
        (CSV + "1,1e99,a\n", {"floats": ["n"]}, "line 5, slot n: .* finite"),
        (SLOTS + "1 1 0\n", {}, "line 3, slot slot1: .* written '1 0'"),
        (SLOTS + "1 1 3 4 5\n", {}, "line 3, slot slot1: the line ends"),
        (SLOTS + "1 1\n", {}, "line 3, slot slot1: the line ends"),
        (SLOTS + "1 1 1 4 5\n", {}, "line 3, slot slot1: the line goes on"),
        (SLOTS + "2 1 1 1 4\n", {}, "line 3, slot slot0: it has 2 values"),
        (SLOTS + f"1 1 2 4 {2**64}\n", {}, "line 3, slot slot1: found '1844"),
        (SLOTS + "1 1 1 -4\n", {"columns": ["y", "ad"]}, "line 3, slot ad: found '-4'"),
        (gzip.compress(CSV.encode(), mtime=0)[:-9], {}, "cannot be read to its end"),
        ("\n", {}, "is empty"),
        ("label,a\n", {}, "no examples"),
        ("PAR1\0\0", {}, "is not text"),
        ("1,2,3\n", {}, "line 1: there is no header"),
        ("a,b\n1,2\n", {}, "line 1: none of the columns"),
        ("label,a,A\n", {}, "2 columns are called 'a'"),
        ("label,a\n1,x\n1,y\n", {}, "data.label: label is 1 in every line"),
        (CSV, {"label": "lable"}, "Did you mean 'label'"),
    ],
)
@pytest.mark.parametrize("block", [8, 1 << 20])
def test_bad_input_is_located(tmp_path, monkeypatch, content, options, message, block):
    monkeypatch.setattr(click_text, "_BLOCK_CHARACTERS", block)
    with pytest.raises(BadInput, match=message) as refusal:
        load(tmp_path / "log", content, **options)
    assert str(tmp_path / "log") in str(refusal.value) or "label" in options


def test_a_trained_model_matches_columns_by_name(tmp_path):
    first = load(tmp_path / "a", CSV)
    swapped = load(tmp_path / "b", "SITE,label,n\na9f,1,0\n0,0,\n,0,7\n", first.info)
    assert examples(swapped) == examples(first)
    with pytest.raises(BadInput, match=r"differ in host \(csv\), site"):
        load(tmp_path / "c", CSV.replace("site", "host"), first.info)


@given(st.integers(2, 20_000), st.floats(0.01, 0.99), st.none() | st.integers(1, 9000))
def test_the_two_sides_of_a_split_share_out_the_examples(total, cut, limit):
    taken = []
    for low, high in ((0, cut), (cut, 1)):
        side = Selection(total, low, high, 3, limit)
        rows = [row for block in range(side.blocks) for row in side.rows(block).tolist()]
        assert len(rows) == len(side) <= (limit or total)
        taken += rows
    assert len(set(taken)) == len(taken)
    assert limit or sorted(taken) == list(range(total))


def test_workers_share_out_the_epoch_of_a_folder(tmp_path):
    for part in range(3):
        lines = (f"1 {n % 2} 1 {n + 1}\n" for n in range(part * 3000, (part + 1) * 3000))
        (tmp_path / f"part-{part}").write_text("".join(lines))
    (tmp_path / "_SUCCESS").write_text("done")
    dataset = load(tmp_path)
    sent = pickle.dumps(dataset.train)
    assert len(sent) < 3000

    def ids(batches):
        return [batch.inputs.ids.tolist() for batch in batches]

    whole = ids(dataset.train.train_batches(1000, 5, CPU))
    assert whole != ids(dataset.train.train_batches(1000, 6, CPU))
    for rank in range(2):
        assert ids(pickle.loads(sent).share(1000, 5, CPU, rank, 2)) == whole[rank::2]
    held = ids(dataset.val.eval_batches(1000, CPU))
    assert sorted(np.concatenate(whole + held)) == list(range(1, 9001))
    (tmp_path / "part-0").write_text("1 1 1 1\n")
    with pytest.raises(BadInput, match="changed during the run"):
        pickle.loads(sent)


def test_public_files(outside_data):
    raw = load(outside_data / "clicks/criteo_raw.csv")
    assert (len(raw.test), raw.info.shape) == (1999, [(39,), (0,)])
    slots = load(outside_data / "clicks/multislot.txt", ignore=[0])
    assert (len(slots.test), slots.info.shape) == (100, [(100,), (0,)])
    assert examples(slots)[0][:2] == [100000000000026, 100000000000321]
