import csv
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


@pytest.fixture
def stored(load, tmp_path):
    """Loads rows by way of a format."""

    def cell(value):
        return value if isinstance(value, str | None) else json.dumps(value)

    def stored(form, rows, **keys):
        path = tmp_path / f"rows.{form}"
        if form == "jsonl":
            path.write_text("\n".join(map(json.dumps, rows)))
        elif form == "json":
            path.write_text(json.dumps({name: [row[name] for row in rows] for name in rows[0]}))
        elif form == "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(map(cell, row.values()) for row in rows)])
        elif form == "parquet":
            import pyarrow as pa
            import pyarrow.parquet as pq

            pq.write_table(pa.Table.from_pylist(rows), path)
        elif form == "arrow":
            import pyarrow as pa
            import pyarrow.feather

            pyarrow.feather.write_feather(pa.Table.from_pylist(rows), path)
        else:
            import datasets

            datasets.Dataset.from_list(rows).save_to_disk(path)
        return load(path, "all", source="hf" if form == "hf" else "files", **keys)

    return stored
