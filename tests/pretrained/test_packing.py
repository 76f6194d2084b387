"""Packed rows and chunks of logits give the loss and the gradient of padded batches."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from orchestrator.data.shards import Shard
from orchestrator.pretrained import cpu_linear, language_model
from orchestrator.pretrained.data import packing
from orchestrator.pretrained.data.packing import next_tokens
from orchestrator.pretrained.data.sequences import Sequences
from orchestrator.pretrained.lora import Lora
from orchestrator.pretrained.task import CausalLanguageModel
from tests.support import weights

CPU = torch.device("cpu")
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 20, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}


def made_up(count, longest):
    draw = np.random.default_rng(0)
    ids = [draw.integers(1, 20, draw.integers(4, longest + 1)) for _ in range(count)]
    scored = [np.arange(len(row)) >= len(row) // 2 for row in ids]
    sequences = Sequences.of([{"input_ids": ids, "scored": scored}])
    return ids, scored, next_tokens(sequences, np.arange(count), {}, 0, 2 * longest)


@pytest.mark.parametrize(
    ("kind", "options", "packs"),
    [
        ("llama", HEADS, True),
        ("gpt2", {"n_head": 2}, True),
        (
            "gemma2",
            HEADS | {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 2.0},
            True,
        ),
        ("roberta", HEADS | {"is_decoder": True}, False),
        ("bloom", {"n_head": 2}, False),
        ("mamba", {"state_size": 2}, False),
    ],
)
@pytest.mark.parametrize("small_share", [0, 1], ids=["all rows at once", "row by row"])
def test_no_short_cut_changes_the_loss_or_the_gradient(
    monkeypatch, kind, options, packs, small_share
):
    monkeypatch.setattr(language_model, "_SMALL_SHARE", small_share)
    monkeypatch.setattr(cpu_linear, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(cpu_linear, "_LEAST_ROWS", 25)
    monkeypatch.setattr(language_model, "_CHUNK_TOKENS", 7)
    monkeypatch.setattr(language_model, "_CHUNK_LOGITS", 0)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    module = language_model.LanguageModel(model, (), half=False)
    module.try_short_cuts()
    assert module.takes_packed == packs
    ids, scored, split = made_up(6, 24)
    nats = 0
    for row, counts in zip(map(torch.tensor, ids), map(torch.tensor, scored), strict=True):
        logits = model(row[None, :-1]).logits[0]
        nats += F.cross_entropy(logits[counts[1:]], row[counts], reduction="sum")
    expected = nats / sum(map(sum, scored))
    gradient = torch.autograd.grad(expected, list(model.parameters()))
    narrow, tightest = packing._narrow_layout, packing._tightest_layout
    for bucketed, layout in ((False, narrow), (False, tightest), (True, None)):
        monkeypatch.setattr(packing, "_narrow_layout", layout)
        (batch,) = split.train_batches(6, 0, CPU, Shard(bucketed=bucketed, packed=packs))
        assert bucketed or (len(batch.inputs["input_ids"]) < 6) == packs
        loss = CausalLanguageModel(name="causal_lm").start(module, True).step(batch)
        found = torch.autograd.grad(loss, list(model.parameters()))
        torch.testing.assert_close((loss, found), (expected, gradient), atol=1e-4, rtol=1e-4)


def test_a_cpu_computes_no_padding_of_packed_rows():
    config = transformers.AutoConfig.for_model("llama", **SIZES, **HEADS)
    module = language_model.LanguageModel(transformers.LlamaForCausalLM(config), (), half=False)
    module.try_short_cuts()
    ids, _, split = made_up(9, 24)
    seen = []
    module.wrapped.model.embed_tokens.register_forward_pre_hook(lambda _, i: seen.append(i[0]))
    (batch,) = split.train_batches(9, 0, CPU, Shard(packed=True))
    module(batch.inputs, scored=batch.targets[1:])
    assert 1 < len(seen) < 9 and sum(map(torch.numel, seen)) == sum(len(row) - 1 for row in ids)


@pytest.mark.parametrize("half", [False, True])
def test_adapters_learn_the_same_row_by_row_with_recomputed_activations(monkeypatch, half):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS))
    model.to(torch.bfloat16 if half else torch.float32)
    Lora(dropout=0.2).adapt(model)
    model.activation_checkpointing_enable()
    module = language_model.LanguageModel(model, (), half)
    module.try_short_cuts()
    (batch,) = made_up(9, 24)[2].train_batches(9, 0, CPU, Shard(packed=True))
    trained, gradients = [w for w in module.train().parameters() if w.requires_grad], []
    for share in (0, 1):
        monkeypatch.setattr(language_model, "_SMALL_SHARE", share)
        torch.manual_seed(0)
        nats = module(batch.inputs, scored=batch.targets[1:])
        gradients.append(torch.autograd.grad(nats, trained))
    assert any(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_graphs_need_few_shapes():
    batches = made_up(800, 200)[2].train_batches(8, 0, CPU, Shard(bucketed=True, packed=True))
    assert len({(b.inputs["input_ids"].shape, b.targets[1].shape) for b in batches}) <= 4


def test_a_run_learns_the_same_packed_or_not(cli, language, models, files):
    same = (*language, f"model.hub={models}/llama", f"data.path={files}/pairs.jsonl", "optim=sgd")
    packed, padded = (weights(cli.ok(*same, f"data.pack={pack}")) for pack in ("true", "false"))
    torch.testing.assert_close(packed, padded, atol=1e-7, rtol=1e-4)


def test_batches_of_many_lengths_do_not_fill_the_memory_with_kernels():
    program = """
import os, psutil, torch
from orchestrator.pretrained.cpu_linear import keep_few_kernels, speed_up_linear_layers
keep_few_kernels()
speed_up_linear_layers(layer := torch.nn.Linear(384, 384).requires_grad_(False))
before = psutil.Process().memory_info().rss
for length in range(40, 340):
    layer(torch.ones(length, 384))
print((psutil.Process().memory_info().rss - before) >> 20, "LRU_CACHE_CAPACITY" in os.environ)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    megabytes, is_inherited = done.stdout.split()
    assert int(megabytes) < 80 and is_inherited == "False"


@pytest.mark.parametrize("shape", [(40, 256), (5, 8, 256), (2, 4, 5, 256)])
def test_a_faster_linear_layer_gives_what_the_plain_one_does(shape):
    torch.manual_seed(0)
    layer, found = torch.nn.Linear(256, 300), []
    inputs = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).requires_grad_()
    for _ in range(2):
        outputs = layer(inputs).relu_()
        found.append([outputs, *torch.autograd.grad(outputs.sum(), [inputs, *layer.parameters()])])
        cpu_linear.speed_up_linear_layers(layer)
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
