"""Replies that are marked as bad, or as not to be trained on, are never scored."""

import pytest

from freetf.errors import UserError

FORMS = ["jsonl", "json", "csv", "parquet", "hf"]
QUESTION = {"role": "user", "content": "Q"}
GOOD = [*b"good", 256]


def reply(content, **keys):
    return {"role": "assistant", "content": content, **keys}


LAYOUTS = {
    "messages": lambda text: {"messages": [QUESTION, reply(text)]},
    "alpaca": lambda text: {"instruction": "Q", "output": text},
    "pair": lambda text: {"prompt": "Q", "completion": text},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("layout", "flag"), [("messages", "label"), ("alpaca", "kto_tag"), ("pair", "label")]
)
def test_a_row_marked_as_bad_is_skipped_and_counted(stored, scored, form, layout, flag):
    rows = [LAYOUTS[layout](text) | {flag: text == "good"} for text in ("bad", "good", "bad")]
    corpus = stored(form, rows)
    assert scored(corpus) == GOOD and f"2 row ruled out by '{flag}'" in corpus.describe()
    assert "unknown keys" not in corpus.describe()


def test_a_flag_counts_with_named_fields_and_in_a_late_row(stored, scored):
    rows = [{"q": "Q", "a": "good"}] * 40 + [{"q": "Q", "a": "bad", "Train": "FALSE"}]
    assert scored(stored("jsonl", rows, prompt_field="q", completion_field="a")) == GOOD * 40


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("train", False, True),
        ("training", False, None),
        ("loss", False, True),
        ("masked", True, False),
        ("loss_weight", 0.0, 1.0),
        ("weight", "0", "1"),
        ("weight", "0.00E+00", "1,0"),
    ],
)
def test_a_flag_on_a_reply_or_on_all_of_its_parts(stored, scored, key, off, on):
    for bad in (reply("bad", **{key: off}), reply([{"type": "text", "text": "bad", key: off}])):
        turns = [QUESTION | {key: off}, bad, QUESTION, reply("good", **{key: on})]
        corpus = stored("jsonl", [{"messages": turns}], seq_len=128)
        assert scored(corpus) == GOOD and "bad" in next(corpus.validation_text())


def test_a_flag_on_some_parts_of_a_reply_stops_the_run(stored):
    parts = [{"type": "text", "text": "bad", "train": False}, {"type": "text", "text": "good"}]
    with pytest.raises(UserError, match="line 1: 'train' keeps only a part"):
        stored("jsonl", [{"messages": [QUESTION, reply(parts)]}])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("trainable", False),
        ("doNotTrain", True),
        ("skip_loss", 1),
        ("is_correct", "false"),
        ("rejected", True),
        ("mask", True),
        ("loss_mask", [0, 1]),
        ("labels", [True, False]),
        ("label", "bad"),
        ("label", -1),
        ("kto_tag", "FALSCH"),
    ],
)
def test_a_key_that_looks_like_a_flag_stops_the_run(stored, key, value):
    on_reply = {"messages": [QUESTION, reply("A", **{key: value})]}
    for form, row in [
        ("jsonl", on_reply),
        *(("parquet", row("A") | {key: value}) for row in LAYOUTS.values()),
    ]:
        with pytest.raises(UserError, match=f"1: '{key}' is .* not to be trained on"):
            stored(form, [row] * 2)


def test_a_weight_or_a_label_that_is_no_verdict(stored):
    with pytest.raises(UserError, match=r"'weight' is 0\.5"):
        stored("jsonl", [{"messages": [QUESTION, reply("A", weight=0.5)]}])
    rows = [LAYOUTS["pair"]("A") | {"label": number} for number in range(3)]
    with pytest.raises(UserError, match="'label' is 0"):
        stored("jsonl", rows[:2])
    assert "3 pairs" in stored("jsonl", rows).describe()


@pytest.mark.parametrize("form", FORMS)
def test_other_keys_are_named(stored, scored, form):
    beside = {"id": 7, "is_correct": True, "rejected": "1", "score_rejected": 1.0}
    corpus = stored(form, [{"messages": [QUESTION, reply("good", stars=0)], **beside}] * 2)
    assert scored(corpus) == GOOD * 2
    assert "unknown keys: 'id', 'is_correct', 'rejected', 'score_rejected', 'stars'\n" in corpus.describe()
