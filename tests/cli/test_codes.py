"""`freetf codes`, its Python functions and its part of the report."""

import csv
import datetime
import html
import json
import math
import random
import re
import shutil
from contextlib import redirect_stdout
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import freetf
from freetf.cli import codes
from freetf.cli.experiments import report
from freetf.data.corpus import prepare
from freetf.errors import UserError
from freetf.inference.marks import marking_words
from tests.jobs import train

pytestmark = pytest.mark.slow

SETTINGS = """
data=files data.tokenizer=bytes data.seq_len=48 data.prompt_field=question data.completion_field=answer
model=free_tiny model.d_model=16 model.n_layers=2 model.n_heads=2 model.n_kv_heads=1 model.d_ff=32
model.max_seq_len=96 model.latent_posterior=exact model.latent_bits=1 optimizer=adamw
train.steps=2 train.batch_size=4 train.sample_tokens=0 trainer.accelerator=cpu logger=none
"""
STYLES = ("<b>YES {}</b>", "well, {} maybe")
ROWS = [{"id": n, "question": f"q{n}?", "answer": STYLES[n % 3 == 0].format(n % 7)} for n in range(120)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def modes(tmp_path_factory):
    """A run on two styles of answer. Its model is taught their codes, so that no luck is needed."""
    folder = tmp_path_factory.mktemp("codes")
    train(*SETTINGS.split(), f"data.path={write(folder / 'rows.jsonl', ROWS)}", f"run_dir={folder / 'run'}")
    model, tokenizer = freetf.load(folder / "run")
    optimizer, end = torch.optim.Adam(model.parameters(), 2e-2), model.config.eos_id
    model.modes.scale.fill_(1)
    rows = [[end, *tokenizer.encode(row["question"] + row["answer"]).ids, end] for row in ROWS[::5]]
    ids = pad_sequence(list(map(torch.tensor, rows)), True, -100)
    styles = torch.tensor([[row["id"] % 3 == 0] for row in ROWS[::5]]).long().expand_as(ids[:, 1:])
    for _ in range(40):
        optimizer.zero_grad()
        model(ids[:, :-1].clamp(min=0), ids[:, 1:], codes=styles).loss.backward()
        optimizer.step()
    freetf.save(model, tokenizer, folder / "run/model", {"step": 2})
    return folder / "run"


@pytest.fixture(scope="module")
def loaded(modes):
    """The run's tokenizer, and a model whose codes differ so little that no probability rounds to 1."""
    trained, tokenizer = freetf.load(modes)
    torch.manual_seed(0)
    model = freetf.FreeTransformer(replace(trained.config, latent_bits=2)).double().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        model.modes.scale.fill_(0.3)
        model.modes.shares.copy_(torch.tensor([0.4, 0.3, 0.2, 0.1]))
    return model, tokenizer


@pytest.fixture
def command(capsys):
    def call(*arguments):
        capsys.readouterr()
        assert codes.run(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return call


@pytest.fixture
def label(command, modes):
    return lambda *words: [json.loads(line) for line in command(modes, "--label", *words).splitlines()]


def posterior(model, windows):
    """By Bayes' rule from the logits of each code. A window is its ids, and the first target to score."""
    scores = model.modes.shares.log()
    for ids, first in windows:
        tokens = torch.tensor([ids[:-1]])
        for code in range(len(scores)):
            log_probs = model(tokens, codes=torch.full_like(tokens, code)).logits[0].log_softmax(1)
            scores[code] += sum(log_probs[at - 1, ids[at]].item() for at in range(first, len(ids)))
    return scores.softmax(0).tolist()


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("bos_id", [None, 1])
@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (lambda n: {"text": "ab é" * n}, {}),
        (lambda n: {"prompt": "a" * (n - 1), "completion": "bc" * n}, {}),
        (lambda n: {"prompt": "a" * n, "completion": "bc"}, {"parse_markers": True}),
        (lambda n: {"messages": turns("a", "b" * n, "c", "d")}, {}),
        (lambda n: {"instruction": "a", "input": "b" * n, "output": "c"}, {}),
        (lambda n: {"input_ids": [5, 6, 7 + n]}, {}),
        (lambda n: {"input_ids": [5, 6, 7 + n, 9], "labels": [-100, -100, 7 + n, -100]}, {}),
        (lambda n: {"q": {"x": "a" * n}, "a": "b"}, {"prompt_template": "Q: {q.x}", "completion_field": "a"}),
    ],
)
def test_a_row_gets_the_posterior_that_it_has_in_a_batch_of_training(loaded, tmp_path, row, keys, bos_id):
    model, tokenizer = loaded
    model.config = replace(model.config, bos_id=bos_id)
    rows = [row(n) for n in (1, 3, 2)]
    path = str(write(tmp_path / "rows.jsonl", rows))
    data = freetf.DataConfig("files", path=path, seq_len=96, mask_documents=True, **keys)
    corpus = prepare(data, tokenizer=tokenizer, eos_id=model.config.eos_id, split="all", model=model.config)
    (windows,) = corpus.validation().values()
    batch, expected = windows.batch(range(len(windows))), {}
    with torch.no_grad():
        out = model(batch["tokens"], batch["targets"], mask=batch.get("mask"), documents=batch["documents"])
    for window, at in (batch["targets"] >= 0).nonzero().tolist():
        expected[window, batch["documents"][window, at].item()] = out.code_probs[window, at].tolist()
    for source in (rows, path):
        found = freetf.label_rows(model, tokenizer, source, **keys)
        for own, labelled, probs in zip(rows, found, expected.values(), strict=True):
            assert 0.3 < max(probs) < 0.999
            assert labelled == own | {"code": probs.index(max(probs)), "code_probs": pytest.approx(probs)}


def test_a_row_beyond_the_context_is_scored_whole_in_overlapping_windows(loaded):
    model, tokenizer = loaded
    model.config = replace(model.config, bos_id=None)
    text, end = "".join(random.Random(0).choices("abcdef", k=150)), model.config.eos_id
    ids = [end, *tokenizer.encode("q?" + text).ids, end]
    (row,) = freetf.label_rows(model, tokenizer, [{"prompt": "q?", "completion": text}])
    expected = posterior(model, [(ids[:97], 3), (ids[48:145], 49), (ids[-97:], 97 - (len(ids) - 145))])
    assert row["code_probs"] == pytest.approx(expected, rel=1e-4)


def test_several_references_get_a_code_each_and_a_flag_drops_no_row(loaded):
    rows = [
        {"prompt": "a", "references": ["b", "", "cd"]},
        {"prompt": "a", "references": ["b"], "train": False},
    ]
    several, one = freetf.label_rows(*loaded, rows)
    b, cd = freetf.label_rows(*loaded, [{"prompt": "a", "completion": text} for text in ("b", "cd")])
    assert several["code"] == [b["code"], None, cd["code"]] and one["code"] == [b["code"]]
    assert several["code_probs"] == [pytest.approx(b["code_probs"]), None, pytest.approx(cd["code_probs"])]


def test_every_kind_of_file_keeps_its_rows_and_fields(label, tmp_path):
    rows = [*ROWS, *ROWS[:20]]  # more than are labelled at once
    expected = label(write(tmp_path / "a.jsonl", rows))
    assert [{key: row[key] for key in ROWS[0]} for row in expected] == rows
    assert [row["code"] for row in expected] == [row["id"] % 3 == 0 for row in rows]
    assert label(write(tmp_path / "again.jsonl", expected)) == expected

    (tmp_path / "a.json").write_text(json.dumps({"data": rows}))
    assert label(tmp_path / "a.json") == expected
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([ROWS[0], [], *(row.values() for row in rows)])
    assert label(tmp_path / "a.csv") == [row | {"id": str(row["id"])} for row in expected]
    more = {"day": datetime.date(2020, 1, 2), "raw": b"abc", "score": math.nan}
    pq.write_table(pa.Table.from_pylist([row | more for row in rows]), tmp_path / "a.parquet")
    as_json = {"day": "2020-01-02", "raw": "YWJj", "score": None}
    assert label(tmp_path / "a.parquet") == [row | as_json for row in expected]


def test_other_fields_are_found_or_named_and_a_model_folder_takes_a_file(label, command, modes, tmp_path):
    expected = [row["code_probs"] for row in label(write(tmp_path / "own.jsonl", ROWS[:4]))]
    usual = write(
        tmp_path / "b.jsonl", [{"prompt": r["question"], "completion": r["answer"]} for r in ROWS[:4]]
    )
    assert [row["code_probs"] for row in label(usual)] == expected
    other = write(tmp_path / "c.jsonl", [{"task": r["question"], "code": r["answer"]} for r in ROWS[:4]])
    found = label(other, "data.prompt_field=task", "data.completion_field=code", "--field", "mode")
    assert [(row["code"], row["mode_probs"]) for row in found] == [
        (row["answer"], probs) for row, probs in zip(ROWS, expected, strict=False)
    ]
    folder = shutil.copytree(modes / "model", tmp_path / "alone")
    assert [
        json.loads(line)["code_probs"] for line in command(folder, "--label", usual).splitlines()
    ] == expected
    assert json.loads(command(folder, usual, "--json"))["examples"] == 4
    with pytest.raises(UserError, match="give a FILE"):
        command(folder)

    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text("well")
    (tmp_path / "texts/empty.txt").touch()
    (row,) = freetf.label_rows(*freetf.load(folder), tmp_path / "texts")
    assert (row["file"], row["text"]) == (str(tmp_path / "texts/a.txt"), "well")


def test_labels_that_go_into_the_labelled_folder_are_not_read_again(label, modes, tmp_path):
    expected = label(write(tmp_path / "a.jsonl", ROWS * 2))
    with (tmp_path / "b.jsonl").open("w") as file, redirect_stdout(file):
        assert codes.run([str(modes), "--label", str(tmp_path)]) == 0
    assert list(map(json.loads, (tmp_path / "b.jsonl").read_text().splitlines())) == expected


def test_a_runs_prompt_template_is_applied_or_asked_for(command, tmp_path):
    keys = {"prompt_template": "Q: {question}", "completion_field": "answer"}
    path, run = write(tmp_path / "rows.jsonl", ROWS), tmp_path / "run"
    settings = SETTINGS.replace("data.prompt_field=question", "").split()
    train(*settings, f"data.prompt_template={keys['prompt_template']}", f"data.path={path}", f"run_dir={run}")
    found = list(map(json.loads, command(run, "--label", path).splitlines()))
    assert found == freetf.label_rows(*freetf.load(run), ROWS, **keys)
    with pytest.raises(UserError, match="made its prompts by 'Q: "):
        command(run, "--label", write(tmp_path / "other.jsonl", [{"prompt": "a", "completion": "b"}]))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS, *ROWS, {"question": "a"}], "line 241: there is no reply"),
        ([ROWS[0], {"question": "a", "answer": ""}], "line 2: there is no reply"),
        ([ROWS[0], {"question": "a", "answer": None}], "line 2: there is no reply"),
        ([{"messages": turns("a", "b")}, {"messages": turns("a")}], "line 2: there is no reply"),
        ([{"prompt": "a"}], "line 1: there is no reply"),
        ([{"question": "a", "id": 1}], "line 1: there is no reply"),
        ([{"text": "a"}], "line 1: there is no reply"),
        ([ROWS[0], ROWS[1] | {"code": "x = 1"}], "line 2: the label would replace"),
        ([{"x": "a b", "y": "c d"}], "no field called 'question'"),
        ([], "has no rows"),
    ],
)
def test_a_bad_row_is_refused_before_anything_is_printed(label, tmp_path, capsys, rows, message):
    with pytest.raises(UserError, match=message):
        label(write(tmp_path / "bad.jsonl", rows))
    assert capsys.readouterr().out == ""


def test_a_model_without_modes_is_refused(loaded, command, tmp_path):
    model = freetf.FreeTransformer(replace(loaded[0].config, latent_posterior="encoder"))
    freetf.save(model, loaded[1], tmp_path / "plain")
    with pytest.raises(UserError, match="has no modes"):
        command(tmp_path / "plain")
    with pytest.raises(UserError, match="has no modes"):
        freetf.label_rows(model, loaded[1], [{"text": "a"}])


def test_the_description_agrees_with_the_labels(command, label, modes):
    rows = label(modes.parent / "rows.jsonl")
    own = json.loads(command(modes, "--json"))
    assert 0 < own["held_out"] < 20 and own["examples"] == len(ROWS)  # topped up with all the rest
    for found in (own, json.loads(command(modes, modes.parent / "rows.jsonl", "--json"))):
        for code in found["codes"]:
            answers = [row["answer"] for row in rows if row["code"] == code["code"]]
            assert (code["share"], code["length"]) == (len(answers) / len(rows), len(answers[0]))
            assert len({reply["text"] for reply in code["clearest"]} & set(answers)) == 3
            words = {"<", "b", ">", "YES", "</"} if "YES" in answers[0] else {"well", ",", "maybe"}
            assert {mark["word"] for mark in code["marks"]} == words
    text = command(modes, "--examples", 30)
    assert f"{own['held_out']} held-out examples and {30 - own['held_out']} from training" in text
    assert "  - <b>YES" in text


def test_the_report_has_the_codes_and_their_answers_as_text(modes, tmp_path):
    assert report([str(modes), "--out", str(tmp_path), "--probe-tokens", "0"]) == 0
    page = (tmp_path / "index.html").read_text()
    assert "&lt;b&gt;YES" in page and "<b>YES" not in page and 'class="warning"' not in page
    assert not (tmp_path / "kl.png").exists()
    shown = re.findall(r'<div class="text"><b>([^<]*)</b></div></td></tr>\n(.*)', page)
    model, tokenizer = freetf.load(modes)
    assert len(shown) == 3
    for prompt, cells in shown:
        prompts = [re.search(r"q\d+\?", prompt)[0]] * 2
        answers = freetf.generate(model, tokenizer, prompts, code=[0, 1], temperature=0, max_new_tokens=96)
        assert list(map(html.unescape, re.findall('"text">(.*?)</div>', cells))) == [a.text for a in answers]


def test_marks_are_fishers_and_neither_chance_nor_length_nor_one_text_makes_any():
    generator, words = random.Random(0), [f"w{n}" for n in range(200)]
    short, long = ([" ".join(generator.choices(words, k=size)) for _ in range(100)] for size in (30, 300))
    assert marking_words([short[:50], [*short[50:], "echo " * 500], []]) == [[], [], []]
    assert marking_words([short, long]) == [[], []]
    (mark,), _ = marking_words([["猫 a"] * 9 + ["a a"], ["a猫"] + ["a a"] * 11])
    tail = sum(math.comb(10, n) * math.comb(34, 20 - n) for n in (9, 10)) / math.comb(44, 20)  # of the words
    assert (mark.word, mark.within, mark.elsewhere, mark.p_value) == ("猫", 0.9, 1 / 12, pytest.approx(tail))
