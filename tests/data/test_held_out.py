"""What is held out is not trained on, in any source or layout, nor by the parent of a fork."""

import json
import os
import re
import shutil
import stat

import pytest

import freetf
from freetf.cli import evaluation, prepare
from freetf.errors import UserError
from freetf.experiments.report.comparison import caveats, group_runs
from freetf.experiments.run_reader import read_run
from freetf.runs.folder import RunFolder
from freetf.runs.held_out import run_corpus
from tests.jobs import train
from tests.test_stored_formats import FIXTURES, PAIRS_RUN

pytestmark = pytest.mark.slow

END = 256


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def text_of(batch):
    return "\n".join(bytes(i % END for i in row).decode() for row in batch["tokens"].tolist())


def trained(corpus):
    """The windows of several passes, so that each source of a mixture has gone through one."""
    return text_of(corpus.train_batch(range(8 * corpus.train_windows), 0))


def named(text):
    """The numbers that stand between < and >."""
    return set(re.findall(r"<(\d+)>", text))


def held_out(corpus):
    return named("".join(corpus.validation_text()))


SYSTEM = {"role": "system", "content": "Be brief. " * 4}
LAYOUTS = {
    "pairs": lambda q, a: {"prompt": q, "completion": a},
    "conversations": lambda q, a: {"messages": [user(q), reply(a)]},
    "one system turn": lambda q, a: {"messages": [SYSTEM, user(q), reply(a)]},
    "several system turns": lambda q, a: {"system": a, "messages": [user(q), reply(a)]},
    "one first exchange": lambda q, a: {"messages": [user("Hi"), reply("Yes?"), user(q), reply(a)]},
    "spacing and case": lambda q, a: {
        "prompt": {"ant": q.lower(), "cat": f" {q} "}.get(a, q),
        "completion": a,
    },
    "labelled ids": lambda q, a: {
        "input_ids": [*q.encode(), *a.encode()],
        "labels": [-100] * len(q) + [*a.encode()],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_of_one_prompt_stay_on_one_side(load, jsonl, layout):
    rows = [LAYOUTS[layout](f"Q<{n}>", answer) for n in range(40) for answer in ("ant", "bee ", "cat")]
    corpus = load(jsonl(rows), val_fraction=0.2, seq_len=128)
    assert 6 <= len(held_out(corpus)) <= 8
    assert named(trained(corpus)) == {str(n) for n in range(40)} - held_out(corpus)


def test_a_prompt_that_most_rows_have_does_not_make_them_one_group(load, jsonl):
    corpus = load(
        jsonl([{"prompt": "A poem:", "completion": f"<{n}>"} for n in range(10, 60)]), val_fraction=0.2
    )
    assert len(held_out(corpus)) == 10 and not held_out(corpus) & named(trained(corpus))


@pytest.mark.parametrize(
    "copy",
    [
        lambda q, a: {"messages": [user(q) | {"id": "other"}, reply(a)]},
        lambda q, a: {"prompt": [user(q)], "completion": [reply(a)]},
        lambda q, a: {"instruction": q.lower(), "output": "Another answer."},
    ],
    ids=["ids", "trl", "alpaca"],
)
def test_validation_files_are_matched_by_content(load, jsonl, copy):
    rows = [{"messages": [user(f"Q<{n}>"), reply("Yes.")]} for n in range(20)]
    own = jsonl([copy(f"Q<{n}>", "Yes.") for n in range(5)], "own.jsonl")
    corpus = load(jsonl(rows), val_path=str(own), seq_len=64)
    assert named(trained(corpus)) == {str(n) for n in range(5, 20)}
    assert "left out of training: 5 conversations" in corpus.describe()


@pytest.mark.parametrize(
    ("first", "second"),
    [(str, str), (lambda q: LAYOUTS["pairs"](q, "a"), lambda q: LAYOUTS["conversations"](q, "b"))],
    ids=["texts", "pairs and conversations"],
)
def test_no_source_trains_on_what_another_holds_out(load, jsonl, first, second):
    a = jsonl([first(f"<{n}>") for n in range(20)], "a.jsonl")
    own = jsonl([first(f"<{n}>") for n in range(20, 25)], "own.jsonl")
    b = jsonl([second(f"<{n}>") for n in range(40)], "b.jsonl")
    sources = {"a": {"path": str(a), "val_path": str(own)}, "b": {"path": str(b), "val_fraction": 0.3}}
    corpus = load(source="mixture", sources=sources, seq_len=512)
    assert len(held_out(corpus)) > 8
    assert named(trained(corpus)) == {str(n) for n in range(40)} - held_out(corpus)


def test_two_sources_of_one_long_document_hold_out_its_longer_tail(load, jsonl):
    path = str(jsonl(["".join(f"<{n}>" for n in range(100, 200))]))
    sources = {"a": {"path": path, "val_fraction": 0.1}, "b": {"path": path, "val_fraction": 0.2}}
    corpus = load(source="mixture", sources=sources, seq_len=512)
    assert named(trained(corpus)) == {str(n) for n in range(100, 180)}


@pytest.mark.parametrize(
    ("kept", "skipped"),
    [
        (["train.jsonl"], ["test.jsonl", "validation.jsonl", "Dev-00001-of-00002.jsonl"]),
        (["data.jsonl", "latest.jsonl"], ["data_val.jsonl", "test/part0.jsonl"]),
        (["wiki.train.txt"], ["wiki.valid.txt", "wiki.test.txt"]),
        (["emma.txt", "the-test.txt"], ["test.txt"]),
        (["train.en", "train.de", "the-test.en"], ["test.en", "test.de", "valid.en"]),
        (["ptb.train", "training_data/train.de-en.en"], ["ptb.test", "training_data/dev.de-en.en"]),
        (["train.py", "test.py", "tests/test_a.py"], []),
        (["train.py", "docs/dev-guide.md"], []),
        (["books/emma.txt", "dev/notes.txt"], ["validation/persuasion.txt"]),
        (["trainData.jsonl"], ["testData.jsonl"]),
        (["notes.md", "training_data/train.jsonl"], ["training_data/test.jsonl"]),
        (["train/a.jsonl", "train/code_eval.jsonl"], ["test/a.jsonl"]),
        (["e2e_dev.jsonl", "e2e_test.jsonl"], []),
    ],
    ids=str,
)
def test_a_folders_test_and_validation_files_are_not_training_data(load, tmp_path, kept, skipped):
    for number, name in enumerate(kept + skipped):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"text": f"<{number}> " * 8}))
    corpus, everything = load(tmp_path / "data"), {str(n) for n in range(len(kept + skipped))}
    assert named(trained(corpus)) | held_out(corpus) == {str(n) for n in range(len(kept))}
    assert (f"{len(skipped)} test or validation file" in corpus.describe()) == bool(skipped)
    assert held_out(load(tmp_path / "data", "all")) == everything
    whole = load(tmp_path / "data", all_splits=True)
    assert named(trained(whole)) | held_out(whole) == everything


@pytest.mark.parametrize(
    ("file", "folder", "withheld"),
    [(0o600, 0o755, 0o77), (0o644, 0o700, 0o77), (0o640, 0o755, 0o07), (0o644, 0o755, 0)],
)
def test_the_cache_is_no_more_widely_readable_than_the_data(
    load, jsonl, texts, tmp_path, file, folder, withheld
):
    (tmp_path / "data").mkdir()
    (path := jsonl(texts, "data/mine.jsonl")).chmod(file)
    path.parent.chmod(folder)
    usual = os.umask(0o022)
    load(path, tokenizer="bpe", vocab_size=260)
    assert os.umask(usual) == 0o022
    copies = [*tmp_path.glob("cache/v2/text/*/*.bin"), *tmp_path.glob("cache/v2/shards/*/*.tokens")]
    copies += tmp_path.glob("cache/v2/tokenizers/*.json")
    assert {stat.S_IMODE(copy.stat().st_mode) for copy in copies} == {0o644 & ~withheld}
    path.chmod(0o600)
    load(path, tokenizer="bpe", vocab_size=260)
    assert {stat.S_IMODE(entry.stat().st_mode) for entry in tmp_path.glob("cache/v2/shards/*/")} == {0o700}


def test_a_private_source_closes_only_what_is_made_from_it(load, jsonl, texts, tmp_path):
    def modes(*kinds):
        files = [file for kind in kinds for file in tmp_path.glob(f"cache/v2/{kind}/**/*")]
        return {file: stat.S_IMODE(file.stat().st_mode) & 0o77 for file in files}

    (public := jsonl(texts[:100], "public.jsonl")).chmod(0o644)
    (private := jsonl(texts[100:], "private.jsonl")).chmod(0o600)
    mixture = {"source": "mixture", "sources": {"a": {"path": str(public)}, "b": {"path": str(private)}}}
    copies, usual = ("sources", "text", "shards"), os.umask(0o022)
    load(public)
    alone = modes(*copies)
    for _ in range(2):  # with the public entries there, and then making them
        load(**mixture)
        found = modes(*copies)
        assert {file: mode for file, mode in found.items() if mode} == alone and len(found) > len(alone)
        shutil.rmtree(tmp_path / "cache")
    load(**mixture, tokenizer="bpe", vocab_size=260)
    assert os.umask(usual) == 0o022 and set(modes("tokenizers").values()) == {0}


TINY = [
    *("model=free_tiny", "model.d_model=16", "model.n_layers=2", "model.n_heads=2", "model.d_ff=16"),
    *("data.tokenizer=bytes", "data.seq_len=16", "train.steps=2", "train.batch_size=2", "train.particles=0"),
    *("train.sample_tokens=0", "logger=none", "trainer.accelerator=cpu"),
]


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(run, *arguments):
        evaluation.run([str(run), f"output={tmp_path}/result.json", "trainer.accelerator=cpu", *arguments])
        return json.loads((tmp_path / "result.json").read_text())

    return evaluate


def numbered(numbers):
    return [f"<{n}>" for n in numbers]


def test_eval_calls_only_untrained_text_held_out(tmp_path, jsonl, evaluate):
    a, b = jsonl(numbered(range(100, 150)), "a.jsonl"), jsonl(numbered(range(200, 250)), "b.jsonl")
    own, run = jsonl(numbered(range(300, 307)), "own.jsonl"), tmp_path / "run"
    sources = [f"+data.sources.a.path={a}", f"+data.sources.a.val_path={own}", f"+data.sources.b.path={b}"]
    freetf.train([*TINY, "data=mixture", *sources], run)
    result = evaluate(run, "data=files", f"data.path={a}", "split=val")
    assert (result["held_out"], result["scored_tokens"]) == (True, 7 * 6)

    mixed = jsonl(numbered([*range(100, 150), 300, 301, 400]), "mixed.jsonl")
    other = ["data=files", f"data.path={jsonl(numbered(range(500, 510)))}", f"data.val_path={mixed}"]
    assert [evaluate(run, *other)[key] for key in ("held_out", "scored_tokens")] == [True, 3 * 6]
    assert not evaluate(run, "data=files", f"data.path={mixed}")["held_out"]
    with pytest.raises(UserError, match="trained on all that would be held out"):
        evaluate(run, "data=files", f"data.path={a}", "data.val_fraction=0.2", "split=val")
    a.unlink()
    assert not evaluate(run, *other)["held_out"]


def test_eval_keeps_other_data_private(tmp_path, jsonl, evaluate):
    freetf.train([*TINY, "data=files", f"data.path={jsonl(numbered(range(100, 150)))}"], tmp_path / "run")
    (private := jsonl(numbered(range(200, 210)), "private.jsonl")).chmod(0o600)
    usual = os.umask(0o022)
    evaluate(tmp_path / "run", "data=files", f"data.path={private}", f"data.cache_dir={tmp_path}/other")
    os.umask(usual)
    assert {stat.S_IMODE(copy.stat().st_mode) for copy in tmp_path.glob("other/v2/text/*/*.bin")} == {0o600}


def test_a_fork_holds_out_nothing_that_its_parent_trained_on(tmp_path, jsonl):
    def held(run):
        model, tokenizer = freetf.load(run)
        return held_out(run_corpus(RunFolder(run), model.config, tokenizer))

    old, parent, fork = jsonl(numbered(range(100, 150)), "old.jsonl"), tmp_path / "parent", tmp_path / "fork"
    freetf.train([*TINY, "data=files", f"data.path={old}"], parent)
    seen = {str(n) for n in range(100, 150)} - held(parent)
    more = [f"fork={parent}", f"data.path={jsonl(numbered(range(100, 200)))}", "data.val_fraction=0.4"]
    freetf.train([*more, "train.steps=4", "train.stop_at=3"], fork)
    assert len(before := held(fork)) > 10 and not before & seen

    old.write_text(old.read_text() + '{"text": "One more."}\n')
    assert freetf.train([f"resume={fork}"], fork).step == 4 and held(fork) == before
    with pytest.raises(UserError, match=r"no longer what .* trained on.*data\.val_path"):
        freetf.train([f"fork={parent}", "train.steps=4"], tmp_path / "second")


def test_a_run_holds_out_nothing_that_its_starting_runs_trained_on(tmp_path, jsonl, evaluate):
    def tune(name, numbers, *settings):
        data = ["data=files", f"data.path={jsonl(numbered(numbers), f'{name}.jsonl')}"]
        freetf.train([*TINY, *data, *settings], run := tmp_path / name)
        model, tokenizer = freetf.load(run)
        return held_out(run_corpus(RunFolder(run), model.config, tokenizer))

    seen = {str(n) for n in range(100, 150)} - tune("a", range(100, 150))
    (tmp_path / "a/checkpoints").symlink_to((tmp_path / "a/checkpoints").rename(tmp_path / "scratch"))
    tune("b", range(300, 350), f"init_from={tmp_path}/a/checkpoints/step_000002")
    held = tune("c", range(100, 200), f"init_from={tmp_path}/b/best", "data.val_fraction=0.4")
    assert len(held) > 10 and not held & seen and evaluate(tmp_path / "c")["held_out"]


def test_prepare_leaves_nothing_to_tokenize_for_a_run_that_starts_from_another(tmp_path, jsonl):
    cache = tmp_path / "cache"
    settings = [*TINY, "data=files", "data.val_fraction=0.4", f"data.cache_dir={cache}"]
    freetf.train([*settings, f"data.path={jsonl(numbered(range(100, 150)), 'a.jsonl')}"], tmp_path / "a")
    settings += [f"init_from={tmp_path}/a", f"data.path={jsonl(numbered(range(100, 300)), 'b.jsonl')}"]
    prepare.run(settings)
    prepared = set(cache.rglob("shards/*"))
    freetf.train(settings, tmp_path / "b")
    assert "trained" in RunFolder(tmp_path / "b").record()["fingerprint"]
    assert prepared and set(cache.rglob("shards/*")) == prepared


@pytest.mark.parametrize("change", ["edited", "all trained on"])
def test_text_that_the_starting_run_may_have_seen_is_not_called_held_out(
    change, tmp_path, jsonl, evaluate, capsys
):
    path = jsonl(numbered(range(100, 150)), "a.jsonl")
    settings = [*TINY, "data=files", f"data.path={path}"]
    freetf.train([*settings, f"data.val_path={jsonl(numbered(range(7)), 'val.jsonl')}"], tmp_path / "a")
    if change == "edited":
        jsonl(numbered(range(100, 160)), "a.jsonl")
    capsys.readouterr()
    train(*settings, f"init_from={tmp_path}/a", f"run_dir={tmp_path}/b")
    assert_not_held_out(tmp_path / "b", capsys.readouterr().out)
    assert not evaluate(tmp_path / "b")["held_out"]


def test_a_fork_of_an_old_run_with_shared_prompts_does_not_call_them_held_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "unfinished_pairs_v2", tmp_path / "project"))
    train(f"fork={PAIRS_RUN}", "train.steps=5", "train.particles=0", "run_dir=fork")
    assert_not_held_out(tmp_path / "project/fork", capsys.readouterr().out)


def assert_not_held_out(run, output):
    assert json.loads((run / "summary.json").read_text())["held_out"] is False
    assert "may have trained on" in "".join(caveats(group_runs([read_run(run)])))
    assert "Validation metrics" in output and "held out:" not in output
    assert "held-out" not in (output + (run / "model/README.md").read_text()).lower()


def test_a_run_inside_its_data_resumes(tmp_path, jsonl):
    (tmp_path / "data").mkdir()
    jsonl(numbered(range(100, 150)), "data/a.jsonl")
    for number, path in enumerate([tmp_path / "data", tmp_path / "data/**/*.json*"]):
        settings, run = [*TINY, "data=files", f"data.path={path}"], tmp_path / f"data/runs/{number}"
        freetf.train([*settings, "train.stop_at=1"], run)
        assert freetf.train(settings, run).step == 2
