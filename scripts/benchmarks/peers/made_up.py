"""Inputs of the real ones' sizes, for a machine without them. Usage: KIND FOLDER full|small"""

import csv
import sys
from pathlib import Path

import numpy as np

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
WORDS = [f"w{number}" for number in range(5000)]
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
TINY |= {"num_attention_heads": 2, "vocab_size": len(SPECIAL + WORDS)}
# Percentiles of the words and punctuation marks in a text of Banking77's train.csv.
LENGTHS = {1: 5, 10: 7, 25: 9, 50: 11, 75: 15, 90: 25, 95: 34, 99: 50, 99.9: 71, 100: 96}
random = np.random.default_rng(0)


def cifar(folder: Path, small: bool) -> None:
    """Each class is a coarse pattern under noise, so that there is something to learn."""
    patterns = random.integers(48, size=(10, 3, 4, 4), dtype=np.uint8).repeat(8, 2).repeat(8, 3)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        labels = random.permutation(np.arange(10 if small else 10_000) % 10).astype(np.uint8)
        pixels = random.integers(208, size=(len(labels), 3072), dtype=np.uint8)
        pixels += patterns.reshape(10, -1)[labels]
        np.column_stack([labels, pixels]).tofile(folder / f"{name}.bin")


def banking(folder: Path, small: bool) -> None:
    count, classes = (150, 3) if small else (10_003, 77)
    lengths = np.interp(random.uniform(0, 100, count), [*LENGTHS], [*LENGTHS.values()])
    lengths = lengths.round().clip(max=8 if small else None).astype(int)
    with (folder / "train.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["text", "category"])
        for row, length in enumerate(lengths):
            words = [row % classes, *random.integers(len(WORDS), size=length - 1)]
            table.writerow([" ".join(WORDS[word] for word in words), f"c{row % classes}"])


def minilm(folder: Path, small: bool) -> None:
    import transformers

    shape = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    config = transformers.BertConfig(**TINY if small else shape)
    transformers.BertModel(config).save_pretrained(folder)
    _save_tokenizer(folder, "[CLS] $A [SEP]", pad_token="[PAD]")


def llama(folder: Path, small: bool) -> None:
    """Llama 3.2 1B's shape, and a text beside it."""
    import torch
    import transformers

    shape = {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8192}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
    config = transformers.LlamaConfig(
        **TINY if small else shape, tie_word_embeddings=True, bos_token_id=2, eos_token_id=3
    )
    with torch.device("cpu" if small else "cuda"):
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "model")
    _save_tokenizer(folder / "model", "[CLS] $A", bos_token="[CLS]", eos_token="[SEP]")
    (folder / "text.txt").write_text(" ".join(random.choice(WORDS, 1500 if small else 130_000)))


def _save_tokenizer(folder: Path, template: str, **special: str) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    numbers = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    core, marks = Tokenizer(models.WordLevel(numbers, "[UNK]")), [("[CLS]", 2), ("[SEP]", 3)]
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", **special)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    kind, place, size = sys.argv[1:]
    Path(place).mkdir()
    globals()[kind](Path(place), size == "small")
