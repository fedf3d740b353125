import json
import random

import pytest

from freetf.data.config import DataConfig
from freetf.data.corpus import prepare


@pytest.fixture
def texts():
    """200 distinct documents of uneven length."""
    rng = random.Random(0)
    words = ["the", "cat", "sat", "naïve", "日本語", "x=1;", "it's", "\n", "  ", "2024", "🙂"]
    return [f"{i} " + " ".join(rng.choices(words, k=rng.randint(1, 30))) for i in range(200)]


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="data.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(r if isinstance(r, dict) else {"text": r}) + "\n" for r in rows))
        return path

    return write


@pytest.fixture
def load(tmp_path):
    """Prepares a corpus with the byte tokenizer, in a private cache."""

    def load(path=None, split="val", **keys):
        defaults = {
            "source": "files",
            "tokenizer": "bytes",
            "seq_len": 32,
            "cache_dir": str(tmp_path / "cache"),
        }
        return prepare(DataConfig(path=path and str(path), **defaults | keys), split=split)

    return load


@pytest.fixture
def scored():
    """The scored targets of a corpus's validation windows, in order."""

    def scored(corpus, **options):
        batches = [windows.batch(range(len(windows))) for windows in corpus.validation(**options).values()]
        return [i for batch in batches for i in batch["targets"][batch["targets"] != -100].tolist()]

    return scored
