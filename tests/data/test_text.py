import codecs
import json
import mmap
import unicodedata
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.text import files as text_files
from orchestrator.data.text import token_stream
from orchestrator.data.text.corpus import TextData
from orchestrator.data.text.token_stream import NO_TARGET, TokenStream
from orchestrator.data.text.vocabulary import Numbering, tokenise
from orchestrator.errors import BadInput

CPU = torch.device("cpu")
TEXT = "the café  is open\nthe 猫 is in\n\n" * 5


def load(path, fitted=None, **options):
    options = {key: str(v) if key.endswith("path") else v for key, v in options.items()}
    return TextData.parse({"name": "text", "path": str(path), **options}, "data").load(fitted)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(dataset, split):
    stream, vocabulary = getattr(dataset, split), dataset.info.preprocessing
    return vocabulary.join(vocabulary.tokens[number] for number in stream.ids[stream.stream])


def counting(size, window):
    return TokenStream(np.arange(size), np.arange(size), window)


def rows(batches):
    return [torch.cat(part, 1) for part in zip(*batches, strict=True)]


@given(st.integers(1, 5), st.integers(1, 6), st.integers(1, 100))
def test_training_rows_are_contiguous_and_only_a_remainder_is_dropped(batch, window, extra):
    split = counting(size := batch * window + extra, window)
    with mock.patch.object(token_stream, "_BLOCK_TOKENS", 16):
        batches = list(split.train_batches(batch, 0, CPU))
    assert [b.inputs.shape for b in batches] == [(batch, window)] * split.steps(batch)
    inputs, targets = rows(batches)
    assert (inputs.diff() == 1).all() and (targets == inputs + 1).all()
    assert len(targets.unique()) == targets.numel() > size - 1 - batch * window


@given(st.integers(1, 9), st.integers(1, 6), st.integers(2, 100))
def test_evaluation_scores_every_target_once(batch, window, size):
    batches = list(counting(size, window).eval_batches(batch, CPU))
    inputs, targets = rows(batches)
    real = targets != NO_TARGET
    assert targets[real].tolist() == (inputs[real] + 1).tolist() == list(range(1, size))
    assert len(inputs) <= batch and all((b.targets != NO_TARGET).any() for b in batches)


def test_short_text_is_told_the_sizes_that_fit():
    with pytest.raises(BadInput, match=r"2,049 tokens.* 200\..*batch_size=3 or data.window=6\."):
        counting(200, 64).steps(32)
    assert counting(200, 64).steps(3) == counting(200, 6).steps(32) == 1
    with pytest.raises(BadInput, match=r"train.batch_size=1 with data.window=9\."):
        counting(10, 64).steps(32)


@given(st.text("ab é\n猫😀\t"), st.sampled_from(["char", "word"]), st.integers(1, 9))
def test_the_size_of_chunks_changes_no_token(tmp_path_factory, text, unit, chunk):
    saved = unicodedata.normalize("NFD", text).replace("\n", "\r\n")
    path, numbering = write(tmp_path_factory.getbasetemp() / "chunks.txt", saved), Numbering(unit)
    with mock.patch.object(text_files, "_CHUNK", chunk):
        numbers = numbering.encode(text_files.read_chunks(path))
    assert [numbering.tokens[number] for number in numbers] == tokenise(text, unit)


def test_numbers_widen_as_tokens_appear():
    numbers = Numbering("word").encode(["0 1 ", " ".join(map(str, range(70_000)))])
    assert numbers.tolist() == [0, 1, *range(70_000)]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
    ],
    ids=range(8),
)
def test_encodings_and_line_ends_read_alike(tmp_path, content):
    plain, other = load(write(tmp_path / "a", TEXT)), load(write(tmp_path / "b", content))
    assert read(other, "train") + read(other, "val") == TEXT
    assert (other.fingerprint, other.info) == (plain.fingerprint, plain.info)


def test_another_encoding_must_be_named(tmp_path):
    path = write(tmp_path / "a.txt", "тепло холодно тепло".encode("cp1251"))
    with pytest.raises(BadInput, match=r"a\.txt is not UTF-8.*data\.encoding=cp1252"):
        load(path)
    assert read(load(path, encoding="cp1251"), "train").startswith("тепло")


def test_splits_share_nothing_and_the_vocabulary_is_the_training_parts(tmp_path):
    path = write(tmp_path / "a", "abb" * 20 + "ax" * 10 + "by" * 10)
    dataset = load(path, val_fraction=0.2, test_fraction=0.2)
    assert dataset.info.preprocessing.tokens == ["<unk>", "b", "a"]
    assert [read(dataset, split) for split in ("train", "val", "test")] == [
        "abb" * 20,
        "a<unk>" * 10,
        "b<unk>" * 10,
    ]


def test_rare_words_become_unknown(tmp_path):
    path = write(tmp_path / "a", "a a a b b <unk> c\na a")
    assert read(load(path, unit="word"), "train") == "a a a b b <unk> c\n"
    for option in ({"min_count": 2}, {"max_vocabulary": 2}):
        assert load(path, unit="word", **option).info.preprocessing.tokens == ["<unk>", "a", "b"]


def test_a_vocabulary_comes_from_a_file_or_a_checkpoint(tmp_path):
    path = write(tmp_path / "a", TEXT)
    lines = write(tmp_path / "words.txt", "is\r\nthe\r\nzebra\r\n".encode("utf-16"))
    listed = write(tmp_path / "words.json", json.dumps(["is", "\n", "the", "zebra"]))
    first, second = (load(path, unit="word", vocabulary_path=file) for file in (lines, listed))
    assert first.info == second.info
    assert read(first, "train").startswith("the <unk> is <unk>\n")
    assert load(write(tmp_path / "b", "the end " * 9), first.info, unit="word").info == first.info
    with pytest.raises(BadInput, match="the model reads by word"):
        load(path, first.info)
    write(listed, json.dumps(["the", "\n", "is", "zebra"]))
    assert load(path, unit="word", vocabulary_path=listed).fingerprint != second.fingerprint


def test_a_folder_is_its_visible_files_in_order(tmp_path):
    for name, text in {"b/1.txt": "two\n", "a.txt": "one", "c.md": "new", ".git/x": "\0"}.items():
        write(tmp_path / name, text)
    dataset = load(tmp_path, val_path=tmp_path / "c.md")
    assert (read(dataset, "train"), read(dataset, "val")) == ("one\ntwo\n", "new")
    write(tmp_path / "cover.png", b"\x89PNG\0")
    with pytest.raises(BadInput, match=r"cover\.png .*data\.pattern"):
        load(tmp_path)
    assert read(load(tmp_path, pattern="*.txt"), "train") == "one\ntw"


def test_files_named_after_splits_are_those_splits(tmp_path):
    texts = {"train": "abcabc", "valid": "cba", "test": "bb"}
    for name, text in texts.items():
        write(tmp_path / f"ptb.{name}.txt", text)
    dataset = load(tmp_path)
    assert [read(dataset, split) for split in ("train", "val", "test")] == list(texts.values())


def test_text_is_tokenised_once_and_memory_mapped(tmp_path):
    path = write(tmp_path / "a", TEXT)
    first = load(path)
    with mock.patch.object(Numbering, "encode", side_effect=AssertionError):
        again = load(path, window=3, limit=4, min_count=2, val_fraction=0.3)
    assert len(again.train) == len(again.val) == 4
    owner = again.train.stream
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, mmap.mmap)
    assert load(write(path, TEXT[::-1])).fingerprint != first.fingerprint


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "the train part has 0 char(s)"),
        ("one", {"unit": "word"}, "the train part has 0 word(s)"),
        ("ab\0cd" + "e" * 99, {}, "is not plain text"),
        (TEXT, {"test_path": "nowhere"}, "data.test_path: nowhere does not exist"),
        (TEXT, {"test_path": "a"}, "is all held out"),
        (TEXT, {"test_fraction": 0.95}, "hold out less"),
        (TEXT, {"encoding": "hex"}, "data.encoding: 'hex' is no text encoding"),
        (TEXT, {"min_count": 999}, "data.min_count: 999 leaves no token"),
        (TEXT, {"vocabulary_path": "nowhere"}, "nowhere cannot be read"),
        (TEXT, {"vocabulary_path": "v.json"}, "lists 'zebra', which is not one char"),
        (TEXT, {"vocabulary_path": "v.json", "unit": "word"}, "is in the vocabulary"),
    ],
    ids=range(11),
)
def test_bad_input(tmp_path, monkeypatch, content, options, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "v.json", '["zebra"]')
    with pytest.raises(BadInput) as refusal:
        load(write(tmp_path / "a", content), **options)
    assert message in str(refusal.value)


def test_shakespeare(outside_data):
    dataset = load(outside_data / "text/shakespeare.txt")
    assert len(dataset.info.preprocessing.tokens) == 65 + 1
    assert (len(dataset.train.stream), len(dataset.val.stream)) == (1_003_855, 111_539)
