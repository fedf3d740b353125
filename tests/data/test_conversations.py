"""Conversations in every layout and format, and the windows that they make."""

import json

import pytest
import torch

from freetf.data import shards
from freetf.data.chat import ChatTemplate
from freetf.data.config import DataConfig
from freetf.data.corpus import prepare
from freetf.data.readers.records import read_prompt
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

END = "<|endoftext|>"
FORMS = ["jsonl", "json", "csv", "parquet", "arrow", "hf"]


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def sharegpt(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in pairs]


DEEP = json.loads("[" * 600 + "]" * 600)
SYSTEM = {"role": "system", "content": "Be brief."}
LAYOUTS = {
    "messages": {"id": "a1", "source": "web", "messages": [SYSTEM, *turns("Two?", "Deux.")]},
    "sharegpt": {"system": "Be brief.", "conversations": sharegpt(("human", "Two?"), ("GPT", "Deux."))},
    "trl": {"prompt": [SYSTEM, *turns("Two?")], "completion": turns("", "Deux.")[1:]},
    "alpaca": {"system": "Be brief.", "instruction": "Two?", "input": "", "output": "Deux."},
}
CHATS = [
    turns(f"Q{i}?" + "?" * (i % 7), f"A{i}", "And" + " so" * (i % 30), "B" * (1 + i % 50)) for i in range(90)
]


def replies(chats):
    return [i for chat in chats for turn in chat[1::2] for i in [*turn["content"].encode(), 256]]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_conversation(stored, scored, form, layout):
    corpus = stored(form, [LAYOUTS[layout]] * 2, seq_len=64)
    rendered = f"System:\nBe brief.\n\nUser:\nTwo?\n\nAssistant:\nDeux.{END}\n\n"
    assert list(corpus.validation_text()) == [rendered] * 2
    assert scored(corpus) == [*b"Deux.", 256] * 2
    assert "2 conversations" in corpus.describe() and f"then scored: 'Deux.{END}'" in corpus.describe()
    assert corpus.sample_prompt.endswith("Two?\n\nAssistant:\n")


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "hf"])
def test_tools_their_calls_and_their_results(stored, scored, form):
    def row(**arguments):
        call = {"name": "add", "arguments": arguments}
        said = [("human", "Sum?"), ("function_call", json.dumps(call)), ("observation", "3"), ("gpt", "3.")]
        messages = [
            *turns("Sum?"),
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": "3."},
        ]
        tools = [{"name": "add"}]
        return {"tools": json.dumps(tools), "conversations": sharegpt(*said)}, {
            "tools": tools,
            "messages": messages,
        }

    call = 'Call: {"name": "add", "arguments": {"a": 1}}'
    for i, rows in enumerate(zip(row(a=1), row(b=2), strict=True)):
        if form == "hf" and not i:
            continue
        corpus = stored(form, rows, seq_len=256)
        assert next(corpus.validation_text()) == (
            f'Tools:\n[{{"name": "add"}}]\n\nUser:\nSum?\n\nAssistant:\n{call}{END}\n\n'
            f"Tool:\n3\n\nAssistant:\n3.{END}\n\n"
        )
        assert scored(corpus)[: len(call) + 4] == [*call.encode(), 256, *b"3.", 256]
        assert "with 'tools'" in corpus.describe()


def test_which_replies_are_scored(stored, scored):
    pair = {"prompt": turns("a", "given", "b"), "completion": turns("", "new")[1:]}
    assert scored(stored("jsonl", [pair])) == [*b"new", 256]
    muted = [*turns("a"), {"role": "assistant", "content": "bad", "weight": 0}, *turns("b", "good")]
    assert scored(stored("jsonl", [{"messages": muted}])) == [*b"good", 256]
    task = {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi", "Ho"]]}
    corpus = stored("jsonl", [task], seq_len=128)
    assert "User:\nAdd.\n\n1, 2\n\n" in next(corpus.validation_text())
    assert scored(corpus) == [*b"Ho", 256, *b"3", 256]
    liked = {"prompt": "a", "chosen": turns("a", "yes"), "rejected": turns("a", "no")}
    with pytest.raises(UserError, match="'chosen', 'rejected'"):
        stored("jsonl", [liked])
    corpus = stored("jsonl", [liked], prompt_field="prompt", completion_field="chosen")
    assert list(corpus.validation_text()) == [f"User:\na\n\nAssistant:\nyes{END}\n\n"]


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_typed_parts_and_a_lone_turn(stored, scored, form):
    def turn(role, *parts):
        return {"role": role, "content": [{"type": kind, "value": text} for kind, text in parts]}

    reply = turn("assistant", ("reasoning", "Hm."), ("text", "A"), ("tool_call", '{"name": "f"}'))
    corpus = stored(form, [{"messages": [turn("user", ("text", "Q")), reply]}] * 2, seq_len=128)
    assert scored(corpus) == [*b'<think>\nHm.\n</think>\nA\nCall: {"name": "f"}', 256] * 2
    for prompt in ("Q", sharegpt(("human", "Q"))):
        row = {"q": prompt, "chosen": sharegpt(("gpt", "A"))[0]}
        assert scored(stored(form, [row], prompt_field="q", completion_field="chosen")) == [*b"A", 256]


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "hf"])
def test_a_row_brings_its_own_template_variables(stored, form):
    variables = [{"bos_token": "1"}, {"eos_token": "2"}]
    corpus = stored(form, [{"messages": turns("Q", "A"), "chat_template_kwargs": v} for v in variables])
    assert list(corpus.validation_text()) == [
        f"1User:\nQ\n\nAssistant:\nA{END}\n\n",
        "User:\nQ\n\nAssistant:\nA2\n\n",
    ]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ({"messages": [SYSTEM, *turns("Q")], "system": "S"}, {"messages": [SYSTEM, *turns("Q", "A")]}),
        ({"chat": turns("Q"), "system_prompt": "S", "tools": '[{"name": "f"}]'}, {"chat": turns("Q", "A")}),
        (
            {"conversations": sharegpt(("human", "Q"))},
            {"conversations": sharegpt(("human", "Q"), ("gpt", "A"))},
        ),
        ({"prompt": turns("Q"), "chat_template_kwargs": {"bos_token": "1"}}, {"completion": "A"}),
        ({"prompt": "Q", "system": "S"}, {"completion": "A"}),
        ({"instruction": "Q", "input": "I", "history": [["Hi", "Ho"]]}, {"output": "A"}),
    ],
)
def test_a_row_to_answer_is_read_as_in_training(stored, question, answer):
    corpus = stored("jsonl", [question | answer], seq_len=128)
    prompt = corpus.tokenizer.decode(corpus.chat.prompt(**read_prompt(question, "here")), False)
    assert list(corpus.validation_text()) == [f"{prompt}A{END}\n\n"]


def test_a_row_to_answer_may_be_a_text_and_must_await_a_reply():
    assert read_prompt({"prompt": "Q", "id": 3, "system": None}, "here") == "Q"
    for row in ({"messages": turns("Q", "A")}, {"question": "Q"}, {"prompt": "Q", "messages": turns("Q")}):
        with pytest.raises(UserError, match="here: the row"):
            read_prompt(row, "here")


def test_a_file_of_one_conversation_or_of_bare_ones(load, scored, tmp_path):
    (tmp_path / "chats").mkdir()
    for name, value in {
        "a": {"messages": CHATS[0]},
        "b": CHATS[1:3],
        "c": {"data": [{"chat": CHATS[3]}]},
    }.items():
        (tmp_path / f"chats/{name}.json").write_text(json.dumps(value, indent=1))
    assert scored(load(tmp_path / "chats", "all")) == replies(CHATS[:4])
    (tmp_path / "chats/README.md").write_text("About these chats.")
    with pytest.raises(UserError, match=r"both documents and conversations.*glob"):
        load(tmp_path / "chats")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([{"role": "narrator", "content": "x"}], "line 2: a turn in 'messages' has the role 'narrator'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "line 2: .* not text"),
        ([{"role": "user", "content": 7}], "line 2: .* holds 7, not text"),
        ("[{'role': 'user', 'content': 'x'}]", "line 2: 'messages' is not valid JSON"),
        ({"role": "user"}, "line 2: .* not a list of turns"),
        ([{"role": "assistant", "tool_calls": ["f"]}], "line 2: .* tool call with no name"),
        ([{"role": "assistant", "content": "x", "thinking": [1]}], "line 2: .* 'thinking' that is not text"),
        ([*turns("a", "b"), {"role": "tool", "content": {"x": DEEP}}], "line 2: .* nested more than 100"),
        (turns("\ud800", "x"), "line 2: .* surrogate"),
    ],
)
def test_a_faulty_row_is_named(stored, row, message):
    with pytest.raises(UserError, match=message):
        stored("jsonl", [{"messages": CHATS[0]}, {"messages": row}])


def test_a_spreadsheets_first_line_and_its_faulty_cell(load, tmp_path):
    cell = json.dumps(CHATS[0]).replace('"', '""')
    (path := tmp_path / "a.csv").write_text(f'sep=;\nsystem;messages\nBe brief.;"{cell}"\n')
    assert "1 conversation" in load(path, "all").describe()
    path.write_text(path.read_text() + "Be brief.;Hello\n")
    with pytest.raises(UserError, match="line 4: 'messages' is not valid JSON"):
        load(path, "all")


def test_rows_with_no_reply_are_counted_and_unread_text_still_objects(stored):
    rows = [{"messages": chat} for chat in (CHATS[0], turns("Hello?"), [], turns(None, "Hi"), None)]
    assert (
        "skipped 4 (3 conversation with no reply or a null turn, 1 null text)"
        in stored("jsonl", rows).describe()
    )
    rows = [{"messages": CHATS[0], "essay": "Many words. " * 20}]
    with pytest.raises(UserError, match="in 'essay', and not in 'messages'"):
        stored("jsonl", rows)
    assert "1 conversation" in stored("jsonl", rows, text_field="messages").describe()


@pytest.mark.parametrize("seq_len", [8, 32, 256])
def test_windows_score_each_reply_once_and_keep_conversations_apart(load, jsonl, scored, seq_len):
    corpus = load(jsonl([{"messages": chat} for chat in CHATS]), "all", seq_len=seq_len)
    assert scored(corpus) == scored(corpus, stride=3) == replies(CHATS)
    windows = corpus.validation()["files"]
    batch = windows.batch(range(len(windows)))
    assert (batch["targets"] != -100).any(1).all()
    if seq_len == 256:
        real = batch.get("mask", torch.ones(1, dtype=torch.bool))
        rows = zip(batch["tokens"], batch["documents"], real, strict=True)
        found = [row[(docs == d) & mask].tolist() for row, docs, mask in rows for d in docs.unique()]
        whole = [corpus.chat.encode(chat)[0] for chat in CHATS]
        assert all(ids in (all_ids, all_ids[:-1]) for ids, all_ids in zip(found, whole, strict=True))


def test_a_budget_keeps_whole_conversations_across_shards(load, jsonl, monkeypatch):
    monkeypatch.setattr("freetf.data.encoding._BLOCK_TOKENS", 300)
    monkeypatch.setattr(shards, "SHARD_BYTES", 400)
    corpus = load(jsonl([{"messages": chat} for chat in CHATS]), max_tokens=1000, seq_len=256)
    batch = corpus.train_batch(range(corpus.train_windows), seed=0)
    assert 1000 <= corpus.train_tokens < 1200 and (batch["targets"] == 256).sum() % 2 == 0


def test_a_bpe_learns_from_what_is_said(load, jsonl):
    corpus = load(jsonl([{"messages": chat} for chat in CHATS]), tokenizer="bpe", vocab_size=300)
    assert "And" in corpus.tokenizer.get_vocab() and "role" not in corpus.tokenizer.get_vocab()


def test_the_models_template_decides_the_tokens_and_the_fingerprint(jsonl, tmp_path):
    path = jsonl([{"messages": chat} for chat in CHATS[:2]])
    config = DataConfig("files", str(path), tokenizer="bytes", cache_dir=str(tmp_path / "cache"))
    source = (
        "{% for m in messages %}<{{ m.content }}{{ eos_token }}{% endfor %}{{ '<' if add_generation_prompt }}"
    )
    model = FreeTransformerConfig(chat_template=source)
    plain, own = (prepare(config, model=m, split="all") for m in (None, model))
    assert own.fingerprint["template"] != plain.fingerprint["template"]
    assert f"sample: '<Q0?{END}<', then scored: 'A0{END}', then '<And{END}<'" in own.describe()
    assert "the model's own" in own.describe()
    with pytest.raises(UserError, match="would leave out the row's tools"):
        own.chat.encode(CHATS[0], tools=[{"name": "add"}])
    trained = plain.chat.apply_to_config(FreeTransformerConfig(eos_id=256))
    assert prepare(config, model=trained, split="all").fingerprint == plain.fingerprint
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}
    with pytest.raises(UserError, match="would leave out the tool calls"):
        ChatTemplate.of(model, own.tokenizer).encode([*turns("a"), call])
