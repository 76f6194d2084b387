"""What a file's chats mean, and which of their tokens are scored."""

import itertools
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import orchestrator
from orchestrator.errors import BadInput
from orchestrator.pretrained.data.chats import Chat, ChatKeys, ChatReader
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
TEXT, X = {"type": "text", "text": "A"}, {"x": 1}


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
        (chat(USER, GOOD, train="No"), ""),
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
        ({"system": "S", "conversation": [{"human": "Q", "assistant": "A"}] * 2}, f"<s>S<e>{TWO}"),
        ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, f"<s>S<e>{ONE}"),
        ({"instruction": "", "input": "Q", "output": "A", "system": float("nan")}, ONE),
        ({"instruction": "Q", "input": 0, "output": "A"}, "<u>Q\n\n0<e><a>[A<e>]"),
        ({"prompt": "Q", "answer": {"role": "cook"}}, '<u>Q<e><a>[{"role": "cook"}<e>]'),
        ({"prompt": "Q", "answer": None, "output": "A", "rejected": False}, ONE),
        ({"prompt": "Q", "answer": "A", "rejected": True}, ""),
        ({"prompt": {"content": "Q"}, "answer": TEXT}, ONE),
        (
            chat(USER, GOOD, {"role": "tool_call", "content": CALL, "thinking": "T"}),
            '<u>Q<e><a>[<think>T</think>Af{"x": 1}<e>]',
        ),
        (chat(USER, GOOD | {"loss_scale": 0}, USER, GOOD), LAST),
        (chat(USER, GOOD | {"content": [TEXT | {"train": False}]}, USER, GOOD), LAST),
        (
            chat(USER, GOOD, *[{"role": "tool_call", "content": json.dumps(CALL)}] * 2),
            '<u>Q<e><a>[Af{"x": 1}f{"x": 1}<e>]',
        ),
        (
            chat(
                USER,
                GOOD | {"content": [{"type": "tool_use", "id": "i", "name": "f", "input": X}]},
                USER | {"content": [{"type": "tool_result", "tool_use_id": "i", "content": "R"}]},
                GOOD,
                system=[{"text": "S"}],
            ),
            f"<s>S<e>{CALLED}<t>R<e><a>[A<e>]",
        ),
        (
            {
                "systemInstruction": {"role": "user", "parts": [{"text": "S"}]},
                "tools": [{"functionDeclarations": [{"name": "f"}]}],
                "contents": [
                    {"role": "user", "parts": [{"text": "Q"}]},
                    {"role": "model", "parts": [{"functionCall": {"name": "f", "args": X}}]},
                    {"role": "user", "parts": [{"functionResponse": {"response": X}}]},
                    {"role": "model", "parts": [{"text": "T", "thought": True}, {"text": "A"}]},
                ],
            },
            f'f;<s>S<e>{CALLED}<t>{{"x": 1}}<e><a>[<think>T</think>A<e>]',
        ),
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


PREFERENCE = {"input": chat(USER), "preferred_output": [GOOD], "non_preferred_output": [GOOD]}


def test_the_better_answers_of_pairs_can_be_named():
    assert marked(PREFERENCE, keys=(None, "preferred_output")) == ONE


def test_a_token_that_closes_only_history_is_not_learnt():
    text = template(end="{{ '<eos>' if loop.last and m.role == 'assistant' else '<e>' }}")
    assert marked(chat(USER, GOOD, USER, GOOD), text) == "<u>Q<e><a>[A]<e><u>Q<e><a>[A<eos>]"


@pytest.mark.parametrize("end", ["", "{{ '<t>' if m.tool_calls else '<e>' }}"])
def test_a_call_ends_in_the_token_that_hands_over_to_the_tool(end):
    record = chat(USER, GOOD | {"content": "", "tool_calls": [CALL]})
    assert marked(record, template(end=end)).endswith('<a>[f{"x": 1}<t>]')
    assert Template(tokenizer_with(template(end=end))).ending_of_calls.token == "<t>"


def test_an_opening_ends_before_a_token_that_it_shares_with_the_answer():
    tokenizer = tokenizer_with(template(" {{ m.content }}", opening=" "))
    tokenizer.add_tokens([" A"])
    (tokens,) = Template(tokenizer).tokenised(Chat([USER, GOOD], learnt=(1,)), "here")
    assert tokens.unopened == " "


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
        (chat(USER, GOOD | {"content": [TEXT, TEXT | {"weight": 0}]}), "only a part"),
        (chat(USER, GOOD | {"train_detail": [{"begin_offset": 0, "train": False}]}), "marks parts"),
        (chat(USER | {"content": None}, GOOD), "text as its 'content'"),
        (chat(USER, GOOD | {"mask": 1}), "may mean either"),
        (PREFERENCE, "preference pair.*data.answer=preferred_output"),
        ({"question": "Q", "response_j": "A", "response_k": "B"}, "pair.*data.answer=response_j"),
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


def scored_text(cli, *words):
    return "".join(part["text"] for part in cli.ok("check", *words)["example"] if part["scored"])


TURNS = [USER | {"content": "red"}, GOOD | {"content": "cat"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", f"{json.dumps(TURNS)}\n" * 4),
        ("a.json", json.dumps([TURNS] * 4)),
        ("a.json", json.dumps(chat(*TURNS), indent=2) * 4),
        ("a.csv", "Question;Answer;Weight\n" + "red;cat;1\nred;dog;0\nred;dog;0\n" * 4),
        ("a.parquet", None),
    ],
    ids=["lines of turns", "lists of turns", "indented", "csv", "parquet"],
)
def test_records_come_in_any_layout(cli, chats, name, content):
    if content:
        Path(name).write_text(content)
    else:
        pq.write_table(pa.Table.from_pylist([chat(TURNS[0], TURNS[1] | {"train": True})] * 4), name)
    assert scored_text(cli, *chats, f"data.path={name}") == " cat [SEP]"


def test_a_few_records_may_lack_their_answer(cli, chats, caplog):
    lacking = [chat(USER), {"conversations": []}, {"prompt": "red", "answer": None}]
    done = cli("check", *chats, write([chat(*TURNS)] * 60 + lacking))
    assert done.status == 0 and "3 empty answer(s) are left out" in done.err + caplog.text
    assert "data.max_cut" in cli.refused("check", *chats, write([chat(*TURNS)] * 9 + lacking))
    assert "no prompt with an answer" in cli.refused("check", *chats, write(lacking[:1]))


def test_a_document_that_is_marked_is_not_learnt(cli, chats):
    data = write([{"text": "dog", "weight": 0}, {"text": "cat", "label": False}] * 20)
    assert set(scored_text(cli, *chats, data).split()) == {"cat", "[SEP]"}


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
    tokenizer = tokenizer_with(template("{{ '=' + m.content }}", opening="<think>") + "\n")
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
    assert list(orchestrator.predict("last", {"Question": ["Q"]})) == ["Yes"]
    cli.ok("export", "last", "--format", "hub", "--output", "plain")
    ends = transformers.GenerationConfig.from_pretrained("plain").eos_token_id
    assert tokenizer.convert_tokens_to_ids("<e>") in ends
    apply = transformers.AutoTokenizer.from_pretrained("plain").apply_chat_template
    assert apply([USER], tokenize=False, add_generation_prompt=True) == "<u>=Q<e><a>"
    assert apply([USER, GOOD], tokenize=False) == "<u>=Q<e><a>=A<e>"
