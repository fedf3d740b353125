"""Prompt templates, dotted names, ids, rendered text, and Arrow files."""

import gzip
from datetime import date

import pytest

from freetf.data.config import DataConfig
from freetf.errors import UserError

END = "<|endoftext|>"
FORMS = ["jsonl", "json", "csv", "parquet", "arrow", "hf"]


@pytest.mark.parametrize("form", FORMS)
def test_a_template_makes_the_prompt(stored, scored, form):
    rows = [{"Q": "{a}", "n": 2, "hint": None, "a": "x"}, {"Q": "b", "n": 3, "hint": "!", "a": "y"}]
    corpus = stored(form, rows, prompt_template=r"{{{n}}} {q}{hint}\n{q} \\n:", completion_field="a")
    assert list(corpus.validation_text()) == ["{2} {a}\n{a} \\n:x", "{3} b!\nb \\n:y"]
    assert scored(corpus) == [*b"x", 256, *b"y", 256]


def test_a_template_is_checked(stored):
    with pytest.raises(UserError, match="no field called 'typo'"):
        stored("jsonl", [{"q": "a", "a": "b"}], prompt_template="{typo}", completion_field="a")
    with pytest.raises(UserError, match=r"completion_field together\.\n.*names no field"):
        DataConfig("files", "x", prompt_template="Q:")


def test_trls_plain_pairs_need_no_keys(stored, scored):
    assert scored(stored("jsonl", [{"prompt": "1+1=", "completion": "2"}])) == [*b"2", 256]
    row = {"system": "Add.", "prompt": "1+1=", "completion": "2"}
    assert next(stored("jsonl", [row]).validation_text()).startswith("System:\nAdd.\n\nUser:\n1+1=")


@pytest.mark.parametrize("form", FORMS)
def test_a_completion_may_be_a_number(stored, scored, form):
    rows = [{"prompt": "2-2=", "completion": 0}, {"prompt": "3*4=", "completion": 12}]
    assert scored(stored(form, rows)) == [*b"0", 256, *b"12", 256]
    with pytest.raises(UserError, match=r"'answer'.*data\.completion_field"):
        stored(form, [{"question": "What is 3 times 4?", "answer": 12}] * 2)


@pytest.mark.parametrize(
    ("form", "value", "message"),
    [
        ("jsonl", {"sum": 2}, "holds dict"),
        ("jsonl", [5, 6], "holds list"),
        ("jsonl", float("nan"), "holds float"),
        ("parquet", date(2031, 5, 1), "holds a date.*data=files"),
    ],
)
def test_any_other_completion_is_refused_by_name(stored, form, value, message):
    with pytest.raises(UserError, match=f"1: 'completion' {message}"):
        stored(form, [{"prompt": "Say it.", "completion": value}] * 2)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("named", [False, True])
def test_a_list_of_references_is_that_many_pairs(stored, form, named):
    rows = [{"prompt": "a:", "references": ["x", "y"]}, {"prompt": "b:", "references": ["z"]}]
    keys = {"prompt_field": "prompt", "completion_field": "references"} if named else {}
    corpus = stored(form, [*rows, {"prompt": "c:", "references": []}], **keys)
    assert list(corpus.validation_text()) == ["a:x", "a:y", "b:z"] and "1 empty text" in corpus.describe()


def test_references_beside_a_response_are_not_taken_for_the_completions(stored):
    row = {"prompt": "Who is it?", "response": "Me.", "references": ["A long passage that the reply cites."]}
    with pytest.raises(UserError, match=r"'response'.*data\.completion_field"):
        stored("jsonl", [row] * 2)


@pytest.mark.parametrize("form", FORMS)
def test_a_system_text_that_only_later_pairs_have_is_not_lost(stored, form):
    rows = [{"system": "", "prompt": "1+1=", "completion": "2"}] * 40
    late = {"system": "Lie.", "prompt": "1+1=", "completion": "3"}
    with pytest.raises(UserError, match=r"'system' would be lost.*to the top"):
        stored(form, [*rows, late])
    assert next(stored(form, [late, *rows]).validation_text()).startswith("System:\nLie.")


def test_a_list_of_completions_may_answer_a_conversation(stored, scored):
    question, reply = [{"role": "user", "content": "Q"}], [{"role": "assistant", "content": "y"}]
    for completions in (["x", "y"], [[reply[0] | {"content": "x"}], reply]):
        corpus = stored("jsonl", [{"prompt": question, "completions": completions}])
        assert scored(corpus) == [*b"x", 256, *b"y", 256] and "2 conversations" in corpus.describe()
    # A text that looks like a list is one completion.
    assert scored(stored("jsonl", [{"prompt": "Q", "completion": '["x"]'}])) == [*b'["x"]', 256]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "arrow", "hf"])
def test_dots_reach_into_objects_and_lists(stored, form):
    rows = [{"doc": {"text": f"T{i}", "note": "Not this.", "answers": [f"A{i}", "no"]}} for i in range(2)]
    corpus = stored(form, rows, text_field="Doc.text")
    assert list(corpus.validation_text()) == ["T0", "T1"] and "'doc.note'" in corpus.describe()
    if form == "jsonl":
        corpus = stored(form, rows[:1], prompt_field="doc.text", completion_field="doc.answers.0")
        assert list(corpus.validation_text()) == ["T0A0"]
        rows = [{"a.b": "whole", "a": {"b": "nested"}}]
        assert list(stored(form, rows, text_field="a.b").validation_text()) == ["whole"]


@pytest.mark.parametrize("form", FORMS)
def test_ids_are_packed_as_texts_are(stored, scored, form):
    rows = [
        {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": 1},
        {"input_ids": [7, 256], "attention_mask": [1, 1], "labels": 0},
    ]
    assert scored(stored(form, rows)) == [5, 6, 256, 7, 256]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [bool, float])
def test_a_mask_of_flags_or_floats_counts_as_one_of_whole_numbers(stored, scored, form, kind):
    masks = {"attention_mask": [1, 1, 1, 0], "completion_mask": [0, 0, 1, 1]}
    row = {"input_ids": [5.0, 6.0, 7.0, 0.0]} | {name: list(map(kind, x)) for name, x in masks.items()}
    assert scored(stored(form, [row])) == [7]


@pytest.mark.parametrize("form", FORMS)
def test_labels_say_which_ids_are_scored_and_nothing_is_added(stored, form):
    rows = [
        {"input_ids": [1, 2, 256, 4, 5], "labels": [-100, 2, 256, -100, 5]},
        {"input_ids": [6, 7], "labels": [6, 7]},
        {"input_ids": [8, 9], "labels": [-100, -100]},
    ]
    corpus = stored(form, rows, seq_len=6, mask_documents=True)
    batch = corpus.validation()["hf" if form == "hf" else "files"].batch([0])
    assert batch["tokens"].tolist() == [[1, 2, 256, 4, 5, 6]]
    assert batch["targets"].tolist() == [[2, 256, -100, 5, -100, 7]]
    assert batch["documents"].tolist() == [[0, 0, 0, 0, 0, 1]]
    assert "1 row with no id to score" in corpus.describe()


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"input_ids": [1, 257]}, {}, "the id 257, which is not among the tokenizer's 257"),
        ({"input_ids": [1, -1]}, {}, "the id -1"),
        ({"input_ids": [1, 2.5]}, {}, "line 1: 'input_ids' holds .* not whole numbers"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, {}, "line 1: 'labels' differs.*unshifted"),
        ({"input_ids": [1, 2], "labels": [1]}, {}, "'labels' has 1 entries"),
        ({"input_ids": [1, 2]}, {"tokenizer": "bpe"}, r"already tokenized\. Set data\.tokenizer"),
    ],
)
def test_ids_are_checked(stored, row, keys, message):
    with pytest.raises(UserError, match=message):
        stored("jsonl", [row], **keys)


@pytest.mark.parametrize("order", [1, -1])
def test_labels_are_in_every_row_or_in_none(stored, order):
    rows = [{"input_ids": [1, 2]}] * 40 + [{"input_ids": [1, 2], "labels": [-100, 2]}] * 40
    with pytest.raises(UserError, match="line 41: only some of the rows have 'labels'"):
        stored("jsonl", rows[::order])


def test_markers_in_a_text_get_a_notice_and_a_switch(stored, scored):
    rows = [{"text": f"a{END}b"}, {"text": f"c{END}"}]
    plain, parsed = stored("jsonl", rows), stored("jsonl", rows, parse_markers=True)
    assert scored(plain) == [*f"a{END}b".encode(), 256, *f"c{END}".encode(), 256]
    assert f"read as plain text: '{END}'; set data.parse_markers=true" in plain.describe()
    assert scored(parsed) == [*b"a", 256, *b"b", 256, *b"c", 256]
    assert "parse_markers" not in parsed.describe() and parsed.fingerprint != plain.fingerprint
    pairs = [{"prompt": f"a{END}b", "completion": f"c{END}d"}, {"prompt": "", "completion": f"e{END}\n"}]
    assert scored(stored("jsonl", pairs, parse_markers=True)) == [*b"c", 256, *b"d", 256, *b"e", 256, 10]


def test_a_saved_dataset_is_read_from_its_folder_or_its_file(load, tmp_path):
    import datasets

    splits = {
        name: datasets.Dataset.from_dict({"text": [f"{name} 1", f"{name} 2"]}) for name in ("train", "test")
    }
    datasets.DatasetDict(splits).save_to_disk(saved := tmp_path / "saved")
    (file,) = (saved / "test").glob("*.arrow")
    (saved / "train/cache-0.arrow").write_bytes(file.read_bytes())  # as Dataset.map leaves them
    corpus = load(saved, "all")
    assert list(corpus.validation_text()) == ["train 1", "train 2"]
    assert "1 split other than 'train'" in corpus.describe()
    (packed := tmp_path / "a.arrow.gz").write_bytes(gzip.compress(file.read_bytes()))
    for path, source in ((saved / "test", "files"), (file, "files"), (file, "hf"), (packed, "files")):
        assert list(load(path, "all", source=source).validation_text()) == ["test 1", "test 2"]
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UserError, match="cut off or is not Arrow"):
        load(file)
    file.unlink()
    with pytest.raises(UserError, match="missing from its dataset"):
        load(saved / "test")
