"""Every way to prompt a model gives it the ids that stood before the first scored token in training."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import freetf
from freetf.data.config import DataConfig
from freetf.data.corpus import prepare
from freetf.data.prompts import PromptEncoder
from freetf.data.tokenizer import END_OF_TEXT, encode_text, train_bpe
from freetf.data.windows import IGNORE
from freetf.errors import UserError
from freetf.inference.diagnostics import sample_prompt
from tests.tiny import tiny_model

pytest.importorskip("lm_eval")
import transformers
from lm_eval.api.instance import Instance

import freetf.hf
from freetf.inference.harness import HarnessModel

pytestmark = pytest.mark.slow

START, TURN = "<s>", "<|turn|>"
TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt }}"
)
SAMPLE = "the cat sat: yes, the\nother é cat. user assistant system"
PIECES = ["the", " the", "th", "e", " cat", " ", "\n", ":", "yes", "é"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join).filter(str.strip)


def sentencepiece_like():
    """As Llama 2's, which puts a space before any text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    alphabet = [chr(code) for code in range(33, 127)]
    trainer = trainers.BpeTrainer(special_tokens=[END_OF_TEXT], initial_alphabet=[*alphabet, "\n"])
    tokenizer.train_from_iterator(SAMPLE.split(), trainer)
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return tokenizer


def starting_point(family, marker, kind):
    """A model before training, with the BOS that an import takes from its tokenizer."""
    tokenizer = train_bpe([SAMPLE], 300) if family == "bytes" else sentencepiece_like()
    tokenizer.add_special_tokens([START, TURN])
    bos_id = marker and tokenizer.token_to_id(marker)
    if marker:
        tokenizer.post_processor = processors.TemplateProcessing(f"{marker} $A", None, [(marker, bos_id)])
    template = TEMPLATE if kind.startswith("templated") else None
    fields = {"eos_id": tokenizer.token_to_id(END_OF_TEXT), "bos_id": bos_id, "chat_template": template}
    return tiny_model(vocab_size=tokenizer.get_vocab_size(), n_layers=2, **fields).eval(), tokenizer


def row_and_prompt(kind, tokenizer, asked, reply):
    """A row of training data, and what a user would give the trained model to get `reply`."""
    if kind == "texts":
        return {"text": asked}, asked
    if kind == "ids":
        return {"input_ids": encode_text(tokenizer, [asked])[0]}, asked
    if kind.endswith("conversations"):
        turns = [{"role": "system", "content": "the"}, {"role": "user", "content": asked}]
        return {"messages": [*turns, {"role": "assistant", "content": reply}]}, turns
    prompt = f"{TURN}{asked}" if kind == "rendered pairs" else asked
    return {"prompt": prompt, "completion": reply}, prompt


def prompt_in(batch, whole):
    """The ids before the first scored token, or all before the end of a `whole` document."""
    scored = (batch["targets"][0] != IGNORE).nonzero()[:, 0]
    return batch["tokens"][0, : scored[-1 if whole else 0] + 1].tolist()


def first_input(model, action):
    read = []
    with model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0].tolist())):
        action()
    return read[0]


@pytest.mark.parametrize("marker", [None, START, END_OF_TEXT])
@pytest.mark.parametrize("family", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    "kind",
    [
        "texts",
        "ids",
        "pairs",
        "rendered pairs",
        "templated pairs",
        "conversations",
        "templated conversations",
    ],
)
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(asked=texts, reply=texts)
@example(asked="the: ", reply="cat")  # a token would span the join
def test_a_model_is_prompted_as_it_was_trained(kind, family, marker, asked, reply):
    model, tokenizer = starting_point(family, marker, kind)
    row, prompt = row_and_prompt(kind, tokenizer, asked, reply)
    rendered, whole = kind == "rendered pairs", kind in ("texts", "ids")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.jsonl").write_text(json.dumps(row))
        (folder / "held.jsonl").write_text(json.dumps(row_and_prompt(kind, tokenizer, "sat: ", "yes")[0]))
        places = {
            "path": f"{name}/train.jsonl",
            "val_path": f"{name}/held.jsonl",
            "cache_dir": f"{name}/cache",
        }
        data = DataConfig("files", seq_len=96, parse_markers=rendered, **places)
        corpus = prepare(data, tokenizer=tokenizer, eos_id=model.config.eos_id, model=model.config)
        trained = prompt_in(corpus.train_batch([0], 0), whole)
        held_out = prompt_in(corpus.validation()["files"].batch([0]), whole)
        model.config = corpus.apply_to_config(model.config)
        freetf.save(model, tokenizer, folder / "model")
        model, tokenizer = freetf.load(folder / "model")
        theirs = transformers.AutoTokenizer.from_pretrained(folder / "model")

    options = {"max_new_tokens": 1, "parse_markers": rendered}
    assert first_input(model, lambda: freetf.generate(model, tokenizer, [prompt], **options)) == trained

    sample, _ = sample_prompt(model, tokenizer, corpus.sample_ids or corpus.sample_prompt)
    assert sample == (held_out[: max(2, len(sample))] if whole else held_out)

    chat = model.config.chat_prompts or not isinstance(prompt, str)
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    adapter = HarnessModel(model, tokenizer, chat=chat)
    context = adapter.apply_chat_template(turns) if chat else prompt
    request = Instance("generate_until", {}, (context, {"until": [], "max_gen_toks": 1}), 0)
    assert first_input(model, lambda: adapter.generate_until([request])) == trained

    found = theirs.apply_chat_template(turns, add_generation_prompt=True) if chat else theirs(prompt)
    assert found["input_ids"] == trained


def test_a_task_scores_the_answer_alone_after_the_plain_template():
    model, tokenizer = starting_point("bytes", None, "conversations")
    adapter, turns = HarnessModel(model, tokenizer, chat=True), [{"role": "user", "content": "the"}]
    request = Instance("loglikelihood", {}, (adapter.apply_chat_template(turns), "yes"), 0)
    expected = PromptEncoder(model.config, tokenizer).encode(turns)
    assert first_input(model, lambda: adapter.loglikelihood([request])) == expected


def test_a_text_of_few_long_tokens_is_not_mistaken_for_a_vast_one():
    model, tokenizer = starting_point("bytes", START, "texts")
    tokenizer.add_tokens([word := "x" * 500])
    encoder = PromptEncoder(model.config, tokenizer)
    assert len(encoder.encode(word * 255, 256)) == 256
    with pytest.raises(UserError, match="has 257 tokens"):
        encoder.encode(word * 256, 256)


@pytest.mark.parametrize(
    ("prompts", "words"),
    [
        (["cat " * 100_000], "over 1,256 tokens"),
        ([[{"role": "user", "content": "cat " * 100_000}]], "over 1,256 tokens"),
        ([[1] * 257], "257 tokens"),
        ([[1, 9999]], "outside 0 to"),
        ([1, 2], "into a list of prompts"),
        ([{"role": "user", "content": "cat"}], "into a list of prompts"),
    ],
)
def test_what_is_no_prompt_for_the_model_is_refused(prompts, words):
    with pytest.raises(UserError, match=words):
        freetf.generate(*starting_point("bytes", None, "texts"), prompts)


@pytest.mark.parametrize(
    ("sampling", "named", "plain"),
    [
        ({"temperature": 2.0, "top_k": 3}, {}, {"temperature": 2.0, "top_k": 3}),
        ({"temperature": 2.0, "top_p": 0.3}, {"temperature": 0.5}, {"temperature": 0.5, "top_p": 0.3}),
        ({"top_k": 3, "top_p": 0.3}, {"top_k": 0, "top_p": 1.0}, {}),
        ({"temperature": 0.0}, {}, {"temperature": 0}),
        ({"temperature": 0.0}, {"top_k": 3}, {"top_k": 3}),
    ],
)
def test_generate_takes_the_models_sampling_where_the_caller_names_none(sampling, named, plain):
    model, tokenizer = starting_point("bytes", None, "texts")
    expected = freetf.generate(model, tokenizer, ["the"] * 3, max_new_tokens=8, seed=0, **plain)
    model.config.sampling = sampling
    assert freetf.generate(model, tokenizer, ["the"] * 3, max_new_tokens=8, seed=0, **named) == expected
