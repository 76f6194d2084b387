"""Folders as the hub has them, with random weights."""

import csv
import json
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TOPICS = {
    "colour": ["red", "green", "blue"],
    "animal": ["cat", "dog", "bird"],
    "number": ["one", "two", "three"],
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "user", "assistant"]
WORDS += [word for words in TOPICS.values() for word in words]
CHAT_TEMPLATE = (
    "[CLS] {% for m in messages %}{{ m.role }} {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 32, "max_position_embeddings": 32, "vocab_size": len(WORDS)}


def _save_tokenizer(folder, single="$A", pair="$A $B", **special):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single, pair, [("[CLS]", 2), ("[SEP]", 3)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="[UNK]", **special
    ).save_pretrained(folder)


def bert(folder):
    config = transformers.BertConfig(**_SIZES, initializer_range=0.2)
    transformers.BertModel(config).save_pretrained(folder)
    _save_tokenizer(folder, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", pad_token="[PAD]")


def gpt2(folder):
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": len(WORDS)}
    config = transformers.GPT2Config(**sizes, bos_token_id=3, eos_token_id=3, initializer_range=0.1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    _save_tokenizer(folder, eos_token="[SEP]")


def llama(folder):
    config = transformers.LlamaConfig(
        **_SIZES, bos_token_id=2, eos_token_id=3, initializer_range=0.1
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="10KB")
    _save_tokenizer(
        folder, "[CLS] $A", bos_token="[CLS]", eos_token="[SEP]", chat_template=CHAT_TEMPLATE
    )


def resnet(folder):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    config.num_labels = 2
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    settings = {
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": 24},
        "crop_pct": 0.875,
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2, 0.3, 0.25],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rows_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))
