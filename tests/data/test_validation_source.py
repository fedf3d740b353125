import pytest

from freetf.data.config import DataConfig
from freetf.errors import UserError


def tokens(texts):
    return sum(len(text.encode()) + 1 for text in texts)


def test_all_of_the_validation_files_is_scored_and_all_else_trained_on(load, jsonl, texts, scored):
    train, held_out = jsonl(texts[:150]), jsonl(texts[150:], "val.jsonl")
    corpus = load(train, val_path=str(held_out))
    assert corpus.train_tokens == tokens(texts[:150])
    assert scored(corpus) == [i for text in texts[150:] for i in (*text.encode(), 256)]
    assert scored(load(train, val_path=str(held_out), max_tokens=50)) == scored(corpus)
    other = load(train, val_path=str(jsonl(texts[160:], "val.jsonl")))
    assert [key for key, value in corpus.fingerprint.items() if other.fingerprint[key] != value] == ["split"]


def test_validation_documents_are_left_out_of_training(load, jsonl, texts, tmp_path):
    (tmp_path / "all").mkdir()
    jsonl(texts[:160], "all/train.jsonl")
    held_out = jsonl(texts[150:], "all/val.jsonl")
    corpus = load(tmp_path / "all", val_path=str(held_out))
    assert corpus.train_tokens == tokens(texts[:150]) and "10 documents that share" in corpus.describe()
    with pytest.raises(UserError, match="nothing is left"):
        load(held_out, val_path=str(held_out))


def test_each_source_of_a_mixture_may_have_its_own(load, jsonl, texts):
    pairs = [{"q": "Say it.", "a": text} for text in texts]
    own = {"path": str(jsonl(pairs[:9], "a.jsonl")), "val_path": str(jsonl(pairs[9:11], "v.jsonl"))}
    own |= {"prompt_field": "q", "completion_field": "a"}
    plain = {"path": str(jsonl(texts))}
    found = list(load(source="mixture", sources={"a": own, "b": plain}).validation_text())
    assert found == [f"Say it.{text}" for text in texts[9:11]] + list(load(plain["path"]).validation_text())


def test_a_wrong_path_names_its_key(load, jsonl, texts, tmp_path):
    with pytest.raises(UserError, match=r"No files found.*data\.val_path"):
        load(jsonl(texts), val_path=str(tmp_path / "none.txt"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"val_path": "v", "val_fraction": 0.1}, r"only one of data\.val_fraction"),
        ({"val_split": "test"}, r"data\.val_split does not apply"),
        ({"source": "hf", "val_split": "train"}, r"data\.val_split"),
        ({"vocab_size": 100_000_000}, r"data\.vocab_size"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        DataConfig(**{"source": "files", "path": "t"} | keys)
