"""Pairs and conversations are whole in their windows, never see each other, and pay for their prompts."""

import pytest
import torch

import freetf
from freetf.data.config import DataConfig
from freetf.data.corpus import prepare
from freetf.data.tokenizer import byte_tokenizer
from freetf.runs.folder import RunFolder
from tests.data.test_held_out import LAYOUTS, TINY
from tests.tiny import tiny_model

ROWS = [(f"Q{n}?", "yes" * (n % 3 + 1)) for n in range(12)]


@pytest.mark.parametrize("layout", ["pairs", "conversations", "labelled ids"])
def test_a_packed_example_costs_what_it_would_alone(load, jsonl, layout):
    model = tiny_model(vocab_size=257, latent_bits=0, max_seq_len=128)

    def cost(rows):
        windows = load(jsonl([LAYOUTS[layout](*row) for row in rows]), "all", seq_len=128).validation()[
            "files"
        ]
        batch = windows.batch(range(len(windows)))
        return model(**{name: x for name, x in batch.items() if name != "n_bytes"}).ce.sum().item()

    assert cost(ROWS) == pytest.approx(sum(cost([row]) for row in ROWS), rel=1e-5)


def test_plain_text_in_a_mixture_is_not_masked(load, jsonl):
    pairs, texts = jsonl([LAYOUTS["pairs"](*row) for row in ROWS], "a.jsonl"), jsonl(map(str, range(100)))
    corpus = load(source="mixture", sources={"a": {"path": str(pairs)}, "b": {"path": str(texts)}})
    batch = corpus.train_batch(range(6), 0)
    assert (
        batch["documents"].any(1).tolist()
        == (batch["tokens"] == ord("Q")).any(1).tolist()
        == [True, False] * 3
    )


@pytest.mark.parametrize("scope", ["token", "sequence"])
def test_an_unscored_position_pays_its_whole_kl(scope):
    model, ids = tiny_model(free_bits=100.0, free_bits_scope=scope), torch.randint(8, (2, 9))
    targets = ids[:, 1:].clone()
    targets[:, :5] = -100
    out = model(ids[:, :-1], targets)
    assert out.kl[:, :5].sum() > 0.1
    assert out.loss.item() == pytest.approx((out.ce.sum() + out.kl[:, :5].sum()).item() / 6, rel=1e-5)


@pytest.mark.parametrize(("most", "window"), [(None, 16), (48, 48), (512, 96)])
def test_the_window_grows_to_the_longest_example(load, jsonl, texts, most, window):
    rows = [LAYOUTS["pairs"](*row) for row in [*ROWS, ("Why?", "a" * 70)]]
    assert load(jsonl(rows), seq_len=16, max_seq_len=most).train_batch([0], 0)["tokens"].shape == (1, window)
    assert load(jsonl(texts), seq_len=16, max_seq_len=most).seq_len == 16


@pytest.mark.parametrize(("given", "window"), [([], 320), (["data.seq_len=32"], 32)])
def test_a_run_sizes_its_window_unless_it_is_given_one(tmp_path, jsonl, given, window):
    path = jsonl([LAYOUTS["pairs"](question, "a" * 300) for question, _ in ROWS])
    settings = [*(key for key in TINY if "seq_len" not in key), "data=files", f"data.path={path}", *given]
    freetf.train([*settings, "train.steps=3", "train.stop_at=1"], run := tmp_path / "run")
    freetf.train([*settings, "train.steps=3", "train.stop_at=2"], run)
    assert freetf.train([f"resume={run}"], run).step == 3
    assert RunFolder(run).settings()["data"]["seq_len"] == freetf.load(run)[0].config.max_seq_len == window


def test_pairs_go_through_a_chat_models_template(tmp_path, jsonl):
    template = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    model = freetf.FreeTransformerConfig(
        eos_id=256, chat_template=template + "{{ '[a]' if add_generation_prompt }}"
    )

    def corpus(layout):
        path = jsonl([LAYOUTS[layout](*row) for row in ROWS])
        config = DataConfig("files", str(path), seq_len=64, cache_dir=str(tmp_path / "cache"))
        return prepare(config, tokenizer=byte_tokenizer(), model=model, split="all")

    pairs, conversations = corpus("pairs"), corpus("conversations")
    torch.testing.assert_close(*(one.validation()["files"].batch([0, 1]) for one in (pairs, conversations)))
    assert pairs.apply_to_config(model).chat_prompts and not conversations.apply_to_config(model).chat_prompts
