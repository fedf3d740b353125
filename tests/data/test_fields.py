"""No format is trained on a guess while text goes unread."""

import io

import pytest

from freetf.cli.output import set_up_logging
from freetf.errors import UserError

ESSAY = "A long essay about the tides, with many words in it."
PAIRS = {"prompt_field": "instruction", "completion_field": "output"}
TASKS = [
    {"instruction": "Translate.", "input": "", "output": " What?", "hint": ""},
    {"instruction": "Translate.", "input": "le chat", "output": " the cat", "hint": "It purrs."},
]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "hf"])
def test_a_string_beside_unknown_turns_is_not_the_text_however_long(stored, form):
    turns = [{"speaker": "A", "says": "What is 2+2?"}]
    rows = [{"system": ESSAY, "messages": turns}] * 2
    with pytest.raises(UserError, match=r"'system', 'messages'\. Nested.*'role'.*data\.text_field"):
        stored(form, rows)
    with pytest.raises(UserError, match=r"no text among 'messages'\. Nested"):
        stored(form, [{"messages": turns}] * 2)


@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "parquet", "hf"])
def test_a_usual_name_is_no_licence_to_leave_most_of_the_text(stored, form):
    rows = [{"text": "Tides", "essay": ""}] * 40 + [{"text": "Tides", "essay": ESSAY}] * 40
    with pytest.raises(UserError, match=r"most of its text in 'essay', and not in 'text'.*data\.text_field"):
        stored(form, rows)
    summary = stored(form, rows, text_field="text").describe()
    assert "fields: text 'text'\n  not read: 'essay'\n" in summary


@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "parquet", "hf"])
def test_the_summary_names_a_field_whose_text_first_appears_late(stored, form):
    rows = [{"text": "Tides", "essay": ""}] * 40 + [{"text": "Tides", "essay": ESSAY}]
    assert "fields: text 'text'\n  not read: 'essay'\n" in stored(form, rows).describe()


@pytest.mark.parametrize("keys", [{}, {"max_tokens": 1000}])
def test_a_text_that_first_appears_late_is_noticed(stored, keys):
    links = [{"url": f"https://example.org/{i}"} for i in range(100)]
    with pytest.raises(UserError, match="any of 'url', 'text'"):
        stored("jsonl", [*links, {"text": "late"}, *links * 5], **keys)


def test_labels_do_not_outweigh_a_text_but_a_wrappers_text_does(load, jsonl):
    row = {"text": "Hi", "url": "https://example.org/1", "meta": {"seen": "2020-01-02 10:00"}}
    assert "not read" not in load(jsonl([row, row]), "all").describe()
    with pytest.raises(UserError, match="in 'essay', and not in 'text'"):
        load(jsonl([{"essay": ESSAY, "comments": [{"text": "Nice."}]}]), "all")


@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "parquet", "hf"])
def test_alpacas_input_is_part_of_the_prompt(stored, scored, form):
    corpus = stored(form, TASKS, **PAIRS)
    assert list(corpus.validation_text()) == ["Translate. What?", "Translate.\n\nle chat the cat"]
    assert scored(corpus) == [*b" What?", 256, *b" the cat", 256]
    assert (
        "fields: prompt 'instruction', 'input'; completion 'output'\n  not read: 'hint'" in corpus.describe()
    )


def test_a_prompt_may_list_its_fields(stored):
    def texts(rows, names):
        return list(stored("jsonl", rows, **PAIRS | {"prompt_field": names}).validation_text())

    assert texts(TASKS, "instruction,") == ["Translate. What?", "Translate. the cat"]
    assert texts(TASKS, "hint,input") == [" What?", "It purrs.\n\nle chat the cat"]
    assert texts([{"a": None, "b": "B", "output": "!"}, {"a": None, "output": "?"}], "a,b") == ["B!"]
    assert texts([{"a,b": "whole", "a": "A", "b": "B", "output": "!"}], "a,b") == ["whole!"]
    late = [{"instruction": "Go", "output": "!"}] * 40 + TASKS[1:]
    assert texts(late, "instruction")[-1] == "Translate.\n\nle chat the cat"


def test_the_summary_shows_a_sample_with_its_scored_part(stored):
    summary = stored("jsonl", [{"instruction": "Ring\a\x1b[2J", "output": "Ding"}] * 2, **PAIRS).describe()
    assert r"sample: '<|endoftext|>Ring\x07\x1b[2J', then scored: 'Ding<|endoftext|>'" in summary
    assert "fields: prompt 'instruction'; completion 'output'" in summary
    sample = stored("jsonl", [{"text": "first " + "and " * 99 + "last"}]).describe().split("sample: ")[1]
    assert sample.startswith("'<|endoftext|>', then scored: 'first and")
    assert "and last<|endoftext|>'\n" in sample and len(sample) < 200


def test_a_sample_can_be_printed_in_any_locale(stored, monkeypatch):
    summary = stored("jsonl", [{"text": "海"}]).describe()
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    set_up_logging()
    print(summary, flush=True)
    assert rb"scored: '\u6d77<|endoftext|>'" in out.buffer.getvalue()
