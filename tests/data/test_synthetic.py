import re

import pytest
import torch

from freetf.data.config import DataConfig
from freetf.data.corpus import prepare


@pytest.fixture(scope="module")
def corpus():
    return prepare(DataConfig(source="synthetic", seq_len=65))


def test_sequences_follow_the_task(corpus):
    batch = corpus.train_batch(range(2000), seed=0)
    assert (batch["targets"][:, 0] == -100).all()
    assert torch.equal(batch["targets"][:, 1:-1], batch["tokens"][:, 2:])
    texts = corpus.tokenizer.decode_batch(torch.cat([batch["tokens"], batch["targets"][:, -1:]], 1).tolist())
    assert all(len(t) == 66 and re.fullmatch(rf"[A-Z]>[_!]*[{t[0]}!]{{8}}[_!]*", t) for t in texts)
    assert "".join(texts).count("!") / (64 * 2000) == pytest.approx(1 / 16, rel=0.05)
    assert {t.index(t[0] * 8, 2) - 2 for t in texts if t[0] * 8 in t[2:]} == set(range(57))
    assert len({t[0] for t in texts}) == 26


def test_a_sample_depends_on_seed_and_index_alone(corpus):
    tokens = corpus.train_batch([3, 10**12], seed=1)["tokens"]
    assert torch.equal(tokens[1:], corpus.train_batch([10**12], seed=1)["tokens"])
    assert not torch.equal(tokens, corpus.train_batch([3, 10**12], seed=2)["tokens"])


def test_validation_is_the_fixed_text(corpus, scored):
    assert corpus.tokenizer.decode(scored(corpus)) == "".join(text[2:] for text in corpus.validation_text())
    assert (len(scored(corpus)), len(scored(corpus, max_tokens=640))) == (2048 * 64, 640)
