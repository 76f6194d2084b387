"""What a file's chats mean, and which of their tokens are scored."""

import itertools
import json
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import orchestrator
from orchestrator.errors import BadInput
from orchestrator.pretrained.data.chats import ChatKeys, ChatReader
from orchestrator.pretrained.data.templates import Template
from orchestrator.store.migrations import migrate_record

CALLS = (
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments|tojson }}{% endfor %}"
)
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
SAID = "m.content.split('</think>')[-1]"
TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
USER, GOOD = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}


def template(turn=THOUGHT + "{{ m.content }}" + CALLS, opening="", end="<e>", before=TOOLS):
    return (
        before + "{% for m in messages %}<{{ m.role[0] }}>" + turn + end + "{% endfor %}"
        "{% if add_generation_prompt %}<a>" + opening + "{% endif %}"
    )


def tokenizer_with(text):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "<u>", "<a>", "<t>", "<e>", "<bos>", "<eos>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=text
    )


def marked(record, text=None, keys=(None, None)):
    """The sequences, with the scored tokens in [ ]."""
    tokenizer, shown = tokenizer_with(text or template()), []
    chat = ChatReader(ChatKeys(*keys)).chat(record, "here")
    for ids, scored, *_ in Template(tokenizer).tokenised(chat, "here"):
        shown.append("")
        for counts, run in itertools.groupby(zip(ids, scored, strict=True), lambda pair: pair[1]):
            part = tokenizer.decode([int(token) for token, _ in run])
            shown[-1] += f"[{part}]" if counts else part
    return " | ".join(shown)


def chat(*turns, **more):
    return {"messages": list(turns), **more}


def shared(*pairs):
    return {"conversations": [{"from": who, "value": what} for who, what in pairs]}


ONE, TWO = "<u>Q<e><a>[A<e>]", "<u>Q<e><a>[A<e>]<u>Q<e><a>[A<e>]"
LAST = "<u>Q<e><a>A<e><u>Q<e><a>[A<e>]"
CALLED = '<u>Q<e><a>[f{"x": 1}<e>]'


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (chat(USER, GOOD, USER, GOOD, USER), TWO),
        (shared(("human", "Q"), ("gpt", "A")) | {"system": "S"}, f"<s>S<e>{ONE}"),
        ({"instruction": "Q", "input": "", "output": "A", "history": [["Q", "A"]]}, TWO),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, f"<s>S<e>{ONE}"),
        ({"prompt": [USER, GOOD, USER], "completion": [GOOD]}, LAST),
        (chat(USER, completion="A"), ONE),
        (chat(USER, GOOD, answer=["a reference"], output=None), ONE),
        ({"prompt": "Q", "completion": [USER, GOOD]}, ONE),
        (chat(USER, GOOD | {"content": [{"type": "text", "text": "A"}]}), ONE),
        (chat(USER, GOOD | {"weight": 0}, USER, GOOD | {"weight": 1}), LAST),
        (chat(USER, GOOD | {"train": False}, USER, GOOD), LAST),
        (chat(USER, GOOD, USER, GOOD | {"loss_weight": 0.0}), ONE),
        (chat(USER, GOOD, label=False), ""),
        ({"prompt": "<bos>Q", "answer": "A<e>\n", "label": True}, ONE),
        (chat(USER, GOOD | {"content": None, "tool_calls": [CALL]}), CALLED),
        (
            shared(
                ("human", "Q"),
                ("function_call", json.dumps(CALL["function"])),
                ("observation", "R"),
                ("gpt", "A"),
            )
            | {"tools": '[{"name": "f"}]'},
            f"f;{CALLED}<t>R<e><a>[A<e>]",
        ),
        (chat(USER, GOOD | {"thinking": "T"}), "<u>Q<e><a>[<think>T</think>A<e>]"),
    ],
)
def test_a_record_means_what_its_author_meant(record, expected):
    assert marked(record) == expected


def test_a_named_prompt_keeps_its_passage():
    record = {"q": "Q", "input": "P", "a": "A"}
    assert marked(record, keys=("q", "a")) == "<u>Q\n\nP<e><a>[A<e>]"


@pytest.mark.parametrize(
    ("text", "first", "expected"),
    [
        (template() + "{{ '' if add_generation_prompt else eos_token }}", "A", f"{TWO[:-1]}<eos>]"),
        (template(end=""), "A", "<u>Q<a>[A<u>]Q<a>[A<u>]"),
        (template(opening="<think>"), "<b>", "<u>Q<e><a>[<b><e>]<u>Q<e><a>[A<e>]"),
        (
            template("{{ m.content if loop.last else " + SAID + " }}"),
            "<think>T</think>A",
            f"<u>Q<e><a>[<think>T</think>A<e>] | {LAST}",
        ),
    ],
    ids=["ends the whole", "ends no turn", "opens a thought", "drops old thoughts"],
)
def test_the_template_decides_what_is_scored(text, first, expected):
    assert marked(chat(USER, GOOD | {"content": first}, USER, GOOD), text) == expected


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "Q", "answer": "<think>T</think>A"}, "leaves out an answer's reasoning"),
        (chat(USER, GOOD | {"reasoning_content": "T"}), "leaves out an answer's reasoning"),
        (chat(USER, GOOD | {"tool_calls": [CALL]}), "leaves out an answer's tool call"),
        (chat(USER, GOOD, tools=[CALL]), "leaves out the 'tools'"),
        (chat(USER, GOOD, system="S"), "leaves out the turn of the role 'system'"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference pair"),
        (chat(USER | {"content": [{"type": "image"}]}, GOOD), "needs text"),
        (chat(USER | {"role": "narrator"}, GOOD), 'the role "narrator"'),
        (chat(USER, GOOD | {"weight": 0.5}), "either learnt"),
        ({"prompt": "<u>Q<e><a>", "answer": "A"}, "through a chat template already"),
    ],
)
def test_what_would_be_misread_is_refused(record, words):
    with pytest.raises(BadInput, match=words):
        marked(record, template("{{ " + SAID + " if m.role != 'system' }}", before=""))


def write(records):
    Path("chats.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return "data.path=chats.jsonl"


@pytest.fixture
def chats(language, models):
    return (*language, f"model.hub={models}/llama")


def test_check_shows_an_example_and_names_what_is_not_read(cli, chats, caplog):
    done = cli("check", *chats, write([{"prompt": "red", "answer": "cat", "hint": "dog"}] * 4))
    assert "[CLS] user red [SEP] assistant⟦ cat [SEP]⟧" in done.out
    assert "the text under 'hint' is not read" in done.err + caplog.text


def test_special_tokens_that_a_document_has_are_not_added(cli, chats):
    example = cli.ok("check", *chats, write([{"text": "[CLS] red [SEP]"}] * 20))["example"]
    assert "".join(part["text"] for part in example).startswith("[CLS] red [SEP] [CLS] red [SEP]")


def test_many_cut_answers_are_refused_with_the_length_that_would_do(cli, chats):
    data = write({"prompt": "red", "answer": "cat " * (20 if n < 2 else 1)} for n in range(20))
    assert "data.max_length=26" in cli.refused("check", *chats, data)
    cli.ok("check", *chats, data, "data.max_cut=0.1")


def test_a_stored_run_keeps_its_tokens_and_its_batches(cli, chats):
    stored = {"format_version": 1, "config": {"data": {"name": "hub_language"}}}
    migrate_record("run.json", stored)
    kept = [f"data.{key}={stored['config']['data'][key]}" for key in ("version", "pack")]
    assert kept == ["data.version=1", "data.pack=False"]
    bad = GOOD | {"content": "cat", "weight": 0}
    data = write([chat(USER, bad, USER, GOOD | {"content": "dog " * 20})] * 4)
    scored = [p["text"] for p in cli.ok("check", *chats, data, *kept)["example"] if p["scored"]]
    assert scored == [" cat [SEP]", " dog dog dog dog dog"]


def test_a_label_of_0_or_1_is_not_guessed_at(cli, chats):
    data = write({"prompt": "red", "answer": "cat", "label": n % 2} for n in range(4))
    assert "may mark the bad answers" in cli.refused("check", *chats, data)


def test_the_token_that_closes_an_answer_ends_it_everywhere(cli, language):
    tokenizer = tokenizer_with(template(opening="<think>"))
    tokenizer.save_pretrained("base")
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    learn = ("model.lora=null", "optim.lr=0.02", "train.steps=30", "train.eval_every=30")
    cli.ok(*language, "model.hub=base", write([{"prompt": "Q", "answer": "Yes"}] * 8), *learn)
    assert list(orchestrator.predict("last", "Q")) == ["Yes"]
    cli.ok("export", "last", "--format", "hub", "--output", "plain")
    ends = transformers.GenerationConfig.from_pretrained("plain").eos_token_id
    assert tokenizer.convert_tokens_to_ids("<e>") in ends
