import itertools
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from freetf.data import split
from freetf.data.tokenizer import END_OF_TEXT
from freetf.errors import UserError

EOS = 256
PAIRS = {"prompt_field": "q", "completion_field": "a"}


def stream(texts):
    return [i for text in texts for i in (*text.encode(), EOS)]


def one_pass(corpus, seed=0, number=0):
    windows = -(-corpus.train_tokens // 32)
    return corpus.train_batch(range(number * windows, (number + 1) * windows), seed)


@settings(
    max_examples=20, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(st.text(min_size=1) | st.just(f"a{END_OF_TEXT}b"), min_size=1, max_size=8), st.integers(1, 40)
)
def test_shards_decode_to_the_documents(load, jsonl, scored, documents, seq_len):
    corpus = load(jsonl(documents), "all", tokenizer="bpe", vocab_size=280, seq_len=seq_len)
    ids = scored(corpus)
    ends = [i for i, token in enumerate(ids) if token == corpus.eos_id]
    assert [
        corpus.tokenizer.decode(ids[a + 1 : b]) for a, b in zip([-1, *ends], ends, strict=False)
    ] == documents
    windows = corpus.validation()["files"]
    assert windows.batch(range(len(windows)))["n_bytes"].sum() == len("".join(documents).encode())


def test_written_marker_stays_text(load, jsonl, scored):
    assert scored(load(jsonl([f"a{END_OF_TEXT}b"]), "all")) == stream([f"a{END_OF_TEXT}b"])


def test_every_pass_scores_every_training_token_once(load, jsonl, texts):
    corpus = load(jsonl(texts))
    held_out = set(corpus.validation_text())
    assert held_out < set(texts)
    ids = [EOS, *stream(text for text in texts if text not in held_out)]
    passes = [one_pass(corpus), one_pass(corpus, number=10**9), one_pass(corpus, seed=1)]
    for batch in passes:
        keep = batch["targets"] != -100
        steps = zip(batch["tokens"][keep].tolist(), batch["targets"][keep].tolist(), strict=True)
        assert sorted(steps) == sorted(itertools.pairwise(ids))
        assert set(batch) == {"tokens", "targets", "n_bytes"}
    assert len({batch["tokens"].numpy().tobytes() for batch in passes}) == 3
    copy = pickle.loads(pickle.dumps(corpus))
    assert torch.equal(copy.train_batch([5, 2], 0)["tokens"], passes[0]["tokens"][[5, 2]])


@pytest.mark.parametrize("stride", [None, 1, 7, 32])
def test_validation_scores_every_token_once(load, jsonl, texts, scored, stride):
    corpus = load(jsonl(texts))
    assert scored(corpus, stride=stride) == stream(corpus.validation_text())
    assert 0 < len(scored(corpus, stride=stride, max_tokens=100)) <= 100


def test_padding_and_document_numbers(load, jsonl):
    batch = load(jsonl(["ab", "c"]), "all", seq_len=7, mask_documents=True).validation()["files"].batch([0])
    assert batch["tokens"][0, :5].tolist() == [EOS, *b"ab", EOS, *b"c"]
    assert batch["targets"].tolist() == [[*b"ab", EOS, *b"c", EOS, -100, -100]]
    assert batch["mask"].tolist() == [[True] * 5 + [False] * 2]
    assert batch["documents"].tolist() == [[0, 0, 0, 1, 1, 1, 1]]


def test_single_document_holds_out_its_tail(load, jsonl):
    text = "é" * 949 + "ü" * 51
    assert list(load(jsonl([text]), val_fraction=0.05).validation_text()) == ["ü" * 50]
    assert list(load(jsonl([text]), val_fraction=1e-9).validation_text()) == ["ü"]


def test_held_out_size_and_its_default_cap(load, jsonl, texts, monkeypatch):
    monkeypatch.setattr(split, "DEFAULT_MAX_BYTES", 300)
    total = len("".join(texts).encode())
    assert 250 < len("".join(load(jsonl(texts)).validation_text()).encode()) <= 300
    held = len("".join(load(jsonl(texts), val_fraction=0.2).validation_text()).encode())
    assert held == pytest.approx(0.2 * total, rel=0.02)


def test_copies_of_a_document_stay_on_one_side(load, jsonl, texts):
    held_out = list(load(jsonl(texts * 2)).validation_text())
    assert held_out and all(held_out.count(text) == 2 for text in held_out)


def test_copies_of_a_single_document_all_hold_out_their_tail(load, jsonl):
    corpus = load(jsonl(["a" * 950 + "z" * 50] * 2))
    assert list(corpus.validation_text()) == ["z" * 50] * 2
    assert ord("z") not in one_pass(corpus)["tokens"]


def test_few_documents_are_split_whole(load, jsonl):
    assert list(load(jsonl(["a" * 90, "b" * 80, "c" * 99])).validation_text()) == ["b" * 80]


def test_too_small(load, jsonl):
    corpus = load(jsonl(["word " * 20]))
    corpus.require_batch(3)
    with pytest.raises(UserError, match="too small for one batch"):
        corpus.require_batch(4)
    with pytest.raises(UserError, match="too small to hold out"):
        load(jsonl(["a"]))


def test_names_and_formats_do_not_matter(load, jsonl, texts, tmp_path):
    (tmp_path / "folder").mkdir()
    for i, text in enumerate(texts):
        (tmp_path / "folder" / f"{i:03d}.txt").write_bytes(text.encode())
    a = load(jsonl(texts), tokenizer="bpe")
    b = load(tmp_path / "folder", tokenizer="bpe", cache_dir=str(tmp_path / "other"))
    assert a.fingerprint == b.fingerprint
    assert torch.equal(one_pass(a)["tokens"], one_pass(b)["tokens"])


def test_mixture(load, jsonl):
    sources = {
        name: {"path": str(jsonl([name * n for n in range(40, 60)], f"{name}.jsonl")), "weight": weight}
        for name, weight in {"b": 1, "a": 3}.items()
    }
    corpus = load(source="mixture", sources=sources)
    assert corpus.weights == {"a": 0.75, "b": 0.25}
    assert (corpus.train_batch(range(400), 0)["tokens"] == ord("a")).any(1).sum() == 300
    for name, windows in corpus.validation().items():
        assert set(windows.batch([0])["tokens"].flatten().tolist()) == {ord(name), EOS}
    sources["a"]["weight"] = 1
    assert load(source="mixture", sources=sources).fingerprint["weights"] != corpus.fingerprint["weights"]


def test_pairs_score_completions_after_their_whole_prompts(load, jsonl):
    pairs = [{"q": f"Q{i}" + "?" * (i % 9), "a": f"answer {i}"} for i in range(60)]
    corpus = load(jsonl(pairs), "all", **PAIRS)
    windows = corpus.validation()["files"]
    batch = windows.batch(range(len(windows)))
    assert len(windows) < len(pairs) and (batch["tokens"][:, 0] == EOS).all()
    assert batch["tokens"][batch["mask"]].tolist() == [EOS, *stream(p["q"] + p["a"] for p in pairs)][:-1]
    expected = [i for p in pairs for i in [-100] * len(p["q"]) + stream([p["a"]])]
    assert batch["targets"][batch["mask"]].tolist() == expected
    assert batch["n_bytes"].sum() == sum(len(p["a"]) for p in pairs)


def test_long_pairs_lose_no_target(load, jsonl, scored):
    pairs = [
        {"q": "a", "a": "b"},
        {"q": "q" * 99, "a": "yes"},
        {"q": "q", "a": "n" * 99},
        {"q": "", "a": "c"},
    ]
    corpus = load(jsonl(pairs), "all", **PAIRS)
    assert scored(corpus) == stream(pair["a"] for pair in pairs)
    assert corpus.validation()["files"].batch([1])["tokens"].tolist() == [[*b"q" * 29, *b"yes"]]
    assert "longer than data.seq_len=32: 2" in corpus.describe()


def test_token_budget(load, jsonl, texts):
    assert load(jsonl(texts), max_tokens=500).train_tokens == 500
    pairs = jsonl([{"q": f"{i:04d}", "a": "12345"} for i in range(100)])
    assert load(pairs, max_tokens=55, **PAIRS).train_tokens == 60


def test_stdlib_loads_without_heavy_readers(tmp_path):
    script = """if True:
        import sys
        from freetf.data.config import DataConfig
        from freetf.data.corpus import prepare
        corpus = prepare(DataConfig(tokenizer="bytes", max_tokens=20_000, cache_dir=sys.argv[1]))
        assert corpus.train_tokens == 20_000 and "import " in "".join(corpus.validation_text())
        assert not {"datasets", "pyarrow"} & set(sys.modules)
    """
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("shift", range(3))
def test_the_sample_prompt_starts_at_a_word(load, jsonl, shift):
    tail = load(jsonl(["entrance " * 200 + "x" * 4 * shift]))  # one document, whose end is held out
    assert tail.sample_prompt == "entrance entrance entrance"
    pairs = load(
        jsonl([{"q": "entrance " * 40 + "x" * shift, "a": str(i)} for i in range(40)], "p.jsonl"), **PAIRS
    )
    assert set(pairs.sample_prompt.split()[:-1]) == {"entrance"}
    whole = load(jsonl([f"first second {i}" for i in range(40)], "whole.jsonl"))
    assert whole.sample_prompt == "first second"
