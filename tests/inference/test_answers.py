"""`freetf eval answers=K`, against `freetf.generate` and `score_answers`."""

import csv
import json
from dataclasses import replace

import pytest

import freetf
from freetf.cli import evaluation
from freetf.data.corpus import prepare
from freetf.errors import UserError
from freetf.inference.generation import Completion, Generator
from freetf.inference.references import score_answers
from tests.jobs import launch, train
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow

REFERENCES = {
    "A cat?": ["It purrs.", "It has fur, and purrs."],
    "Ice?": ["Cold.", "Hard."],
    "A long way?": ["Far."],
}
PAIRS = sorted(((prompt, one) for prompt, some in REFERENCES.items() for one in some), key=lambda p: p[1])
MODES = {"latent_bits": 2, "latent_posterior": "exact"}
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ '>' if add_generation_prompt }}"
)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["data=files", f"data.path={path}"]


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture
def data(tmp_path):
    return write_lines(
        tmp_path / "lists.jsonl", [{"prompt": p, "references": r} for p, r in REFERENCES.items()]
    )


@pytest.fixture
def saved(tmp_path, data):
    """Saves a model with these fields, and returns it with its tokenizer."""
    corpus = prepare(
        freetf.DataConfig(source="files", path=str(tmp_path / "lists.jsonl"), tokenizer="bytes"), split="all"
    )

    def save(**fields):
        model = tiny_model(vocab_size=257, eos_id=corpus.eos_id, bos_id=corpus.eos_id, **fields).float()
        if model.config.has_modes:
            model.modes.scale.fill_(10)
        freetf.save(model, corpus.tokenizer, tmp_path / "model")
        return freetf.load(tmp_path / "model")

    return save


@pytest.fixture
def evaluate(tmp_path):
    def run(*keys, model="model"):
        output = tmp_path / "out.json"
        assert (
            evaluation.run([str(tmp_path / model), "trainer.accelerator=cpu", f"output={output}", *keys]) == 0
        )
        return json.loads(output.read_text())["answers"]

    return run


def column(found, name):
    return [row[name] for row in found["rows"]]


def test_modes_give_one_greedy_answer_a_code_at_the_given_strength(saved, data, evaluate, capsys):
    model, tokenizer = saved(**MODES)
    seen = []
    for strength in (1, 3):
        found = evaluate(*data, "answers=auto", f"strength={strength}", "max_new_tokens=6", "batch_size=2")
        options = {"code": range(4), "temperature": 0, "max_new_tokens": 6, "strength": strength}
        expected = [
            [one.text.strip() for one in freetf.generate(model, tokenizer, [p] * 4, **options)]
            for p in REFERENCES
        ]
        assert column(found, "answers") == expected and len(set(expected[0])) > 1
        assert found.items() >= score_answers(expected, list(REFERENCES.values())).items()
        assert f"{found['coverage']:.2f} ± {found['stderr']['coverage']:.2f}" in capsys.readouterr().out
        seen.append(expected)
    assert seen[0] != seen[1] and found["unfinished"] == 12
    more = evaluate(*data, "answers=6", "max_new_tokens=2", "limit=2")
    assert (more["codes"], more["temperature"], more["prompts"]) == ([0, 1, 2, 3, 0, 1], 1, 2)


@pytest.mark.parametrize("bits", [0, 6])
def test_other_models_give_samples_that_depend_only_on_the_seed(bits, saved, data, evaluate):
    saved(latent_bits=bits)
    keys = [*data, "answers=3", "max_new_tokens=8", "temperature=0.7"]
    first = column(evaluate(*keys), "answers")
    assert all(len(set(answers)) == 3 for answers in first)
    assert column(evaluate(*keys, "batch_size=1", "limit=0.5"), "answers") == first[:2]
    assert column(evaluate(*keys, "seed=1"), "answers") != first


def test_two_ranks_give_the_result_of_one(saved, data, evaluate, tmp_path):
    saved()
    keys = [*data, "answers=2", "max_new_tokens=4"]
    arguments = [tmp_path / "model", *keys, "trainer.accelerator=cpu", f"output={tmp_path}/two.json"]
    launch(arguments, ranks=2, name="eval").succeeded()
    assert json.loads((tmp_path / "two.json").read_text())["answers"] == evaluate(*keys)


@pytest.mark.parametrize("chat", [False, True])
def test_every_layout_gives_the_same_references_and_generates_prompts(chat, saved, data, evaluate, tmp_path):
    model, tokenizer = saved(
        latent_bits=0, **{"chat_template": TEMPLATE, "chat_prompts": True} if chat else {}
    )
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("mr", "ref"), *PAIRS])
    layouts = [
        data,
        [
            "data=files",
            f"data.path={tmp_path}/table.csv",
            "data.prompt_field=mr",
            "data.completion_field=ref",
        ],
        write_lines(tmp_path / "pairs.jsonl", [{"prompt": p, "completion": r} for p, r in PAIRS]),
    ]
    if chat:
        layouts.append(write_lines(tmp_path / "chats.jsonl", [{"messages": turns(*pair)} for pair in PAIRS]))
    greedy = freetf.generate(model, tokenizer, list(REFERENCES), temperature=0, max_new_tokens=6)
    expected = sorted(
        (sorted(some), [one.text.strip()]) for some, one in zip(REFERENCES.values(), greedy, strict=True)
    )
    for keys in layouts:
        found = evaluate(*keys, "answers=1", "temperature=0", "max_new_tokens=6")
        assert sorted((sorted(row["references"]), row["answers"]) for row in found["rows"]) == expected


def test_a_conversation_is_judged_by_its_last_reply_without_the_reasoning(
    saved, evaluate, tmp_path, monkeypatch
):
    _, tokenizer = saved(latent_bits=0)
    talk = turns("Hi", "Hello", "Ice?", "<think>Water.</think> Cold.")
    keys = [*write_lines(tmp_path / "chats.jsonl", [{"messages": talk}]), "answers=1"]
    said, prompts = "<think>" + "hm " * 20 + "</think>\nCold.", []

    def complete(self, ids, code):
        prompts.extend(tokenizer.decode(one) for one in ids)
        whole = Completion(said, finish="eos")
        return [
            whole
            if len(said) < self.max_new_tokens
            else replace(whole, text=said[: self.max_new_tokens], finish="length")
        ]

    monkeypatch.setattr(Generator, "complete", complete)
    found = evaluate(*keys)
    assert found["rows"] == [{"prompt": talk[:3], "references": ["Cold."], "answers": ["Cold."]}]
    assert prompts[0] == "User:\nHi\n\nAssistant:\nHello\n\nUser:\nIce?\n\nAssistant:\n"
    short = evaluate(*keys, "think_tokens=1")
    assert (column(short, "answers"), short["unfinished"], found["unfinished"]) == ([[""]], 1, 0)
    assert evaluate(*keys, "max_length=16")["truncated"] == 1 and prompts[-1] == "Assistant:\n"


def test_by_default_a_run_answers_its_held_out_prompts_and_a_learnt_reply_scores_100(
    tiny, evaluate, tmp_path
):
    keys = write_lines(
        tmp_path / "train.jsonl", [{"prompt": f"{n:02}?", "completion": "yes"} for n in range(40)]
    )
    train(
        *tiny,
        *keys,
        *["optimizer.lr=0.01", "model.d_model=32", "model.embedding_rank=null", "model.tie_embeddings=false"],
        "train.steps=40",
        "train.micro_batch_size=6",
        "train.particles=0",
        f"run_dir={tmp_path}/run",
    )
    found = evaluate("answers=2", "temperature=0", model="run")
    assert json.loads((tmp_path / "out.json").read_text())["held_out"] and found["prompts"] == 8
    assert [found[name] for name in ("bleu", "sameness", "coverage", "unfinished")] == pytest.approx(
        [100, 100, 100, 0]
    )


def test_what_does_not_apply_is_refused(saved, data, evaluate, text_file):
    saved()
    for keys, words in [
        ([*data, "answers=2", "strength=2"], "has modes"),
        ([*data, "answers=0"], "answers must be positive"),
        ([*data, "answers=2", "limit=1.5"], "limit must be a number of rows"),
        ([*data, "answers=2", "stride=4"], "stride does not apply"),
        ([*data, "strength=2"], "strength applies to answers"),
        ([*data, "temperature=0"], "temperature applies to tasks and answers"),
        (["data=files", f"data.path={text_file}", "answers=2"], "needs prompts with references"),
    ]:
        with pytest.raises(UserError, match=words):
            evaluate(*keys)


def test_a_row_without_a_prompt_is_reported(saved, evaluate, tmp_path, caplog):
    saved()
    keys = write_lines(tmp_path / "gap.jsonl", [{"prompt": p, "completion": "b"} for p in ("a", None)])
    with caplog.at_level("INFO", "freetf"):
        assert evaluate(*keys, "answers=1", "max_new_tokens=1")["prompts"] == 1
    assert "skipped 1" in caplog.text
