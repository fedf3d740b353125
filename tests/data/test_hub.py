import datasets
import pytest

from freetf.errors import UserError


@pytest.fixture(autouse=True)
def private_datasets_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def test_repository_gives_the_same_corpus_as_files(load, jsonl, texts, tmp_path):
    repository = tmp_path / "repository"
    (repository / "data").mkdir(parents=True)
    for split, rows in {"train": texts, "test": texts[:3]}.items():
        dataset = datasets.Dataset.from_dict({"id": list(range(len(rows))), "text": rows})
        dataset.to_parquet(repository / "data" / f"{split}-00000-of-00001.parquet")
    assert load(repository, source="hf").fingerprint == load(jsonl(texts)).fingerprint
    assert list(load(repository, "all", source="hf", hub_split="test").validation_text()) == texts[:3]
    assert load(repository, source="hf", max_tokens=100).train_tokens == 100
    with pytest.raises(UserError, match=r"data\.hub_split"):
        load(repository, source="hf", hub_split="dev")


def test_saved_folder(load, tmp_path):
    dataset = datasets.Dataset.from_dict({"review": ["a", None, "b"], "stars": [1, 2, 3]})
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "many")
    for name in ("one", "many"):
        corpus = load(tmp_path / name, "all", source="hf")
        assert list(corpus.validation_text()) == ["a", "b"]
        assert "1 null text" in corpus.describe()


def test_csv_repository_keeps_texts_that_look_like_nulls(load, tmp_path):
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository" / "train.csv").write_text("text\nNA\nnull\n007\n")
    assert list(load(tmp_path / "repository", "all", source="hf").validation_text()) == ["NA", "null", "007"]


def test_no_part_of_a_datasets_path_is_a_glob(load, tmp_path):
    files = {"v[2]/set/train.jsonl": "right", "v2/set/train.jsonl": "wrong"}
    files |= {"v[2]/set/train-[0].jsonl": "second", "v[2]/set/test.jsonl": "held"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f'{{"text": "{text}"}}\n')
    (tmp_path / "link").symlink_to("v[2]/set")
    for path in ("v[2]/set", "link"):
        assert sorted(load(tmp_path / path, "all", source="hf").validation_text()) == ["right", "second"]
