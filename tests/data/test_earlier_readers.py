"""fixtures/readers_v2 holds files, with the cache and fingerprints that revision 2 of the readers made."""

import json
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

from freetf.data import readers
from freetf.data.cache import digest
from freetf.data.config import DataConfig
from freetf.data.corpus import prepare
from freetf.data.readers.records import Section, read_mappings
from freetf.errors import UserError
from freetf.legacy import data as resuming
from tests.jobs import train

FIXTURE = Path(__file__).parents[1] / "fixtures/readers_v2"
BEGUN = json.loads((FIXTURE / "fingerprints.json").read_text())
MISREAD = {
    "chat.jsonl": "any of 'system', 'turns'",
    "tasks.jsonl": "'input' was left out",
    "sums.ipynb": "the text of its cells",
    "linked": "now read once",
}


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "stored")
    (folder / "linked/a").mkdir(parents=True)
    shutil.copy(folder / "files/plain.jsonl", folder / "linked/a")
    (folder / "linked/b").symlink_to("a")
    return folder


@pytest.fixture
def resume(folder):
    def resume(name, cache="cache", new=False, **options):
        keys = {"prompt_field": "instruction", "completion_field": "output"} if name == "tasks.jsonl" else {}
        path = str(folder / ("linked/**/*.jsonl" if name == "linked" else f"files/{name}"))
        cache = str(folder / cache)
        config = DataConfig("files", path, tokenizer="bytes", seq_len=16, cache_dir=cache, **keys)
        return prepare(config, stored_fingerprint=None if new else BEGUN[name], **options)

    return resume


@pytest.mark.parametrize("cache", ["cache", "empty"])
@pytest.mark.parametrize("name", ["plain.jsonl", "annotated.jsonl"])
def test_a_run_that_was_read_rightly_goes_on_in_silence(resume, caplog, name, cache):
    assert resume(name, cache).fingerprint == BEGUN[name] and not caplog.records


@pytest.mark.parametrize("name", MISREAD)
def test_a_misread_run_needs_its_cache_and_is_told_why(resume, caplog, name):
    assert resume(name).fingerprint == BEGUN[name]
    assert "misread" in caplog.text and MISREAD[name] in caplog.text
    with pytest.raises(UserError, match=f"reads it differently.*{MISREAD[name]}.*init_from"):
        resume(name, "empty")


def test_loops_of_links_do_not_hold_up_a_resume(folder):
    for name in ("up", "around"):
        (folder / "linked/a" / name).symlink_to(folder / "linked/a")
    config = DataConfig(
        "files", f"{folder}/linked/**/*.jsonl", tokenizer="bytes", cache_dir=f"{folder}/cache"
    )
    begun = prepare(config).fingerprint
    assert prepare(config, stored_fingerprint=begun).fingerprint == begun


def test_cached_text_does_not_hide_an_edit(resume, folder):
    with (folder / "files/plain.jsonl").open("a") as file:
        file.write('{"text": "One more."}\n')
    assert resume("plain.jsonl").fingerprint != BEGUN["plain.jsonl"]


def test_a_new_run_takes_nothing_that_earlier_readers_or_runs_left(resume):
    assert next(resume("tasks.jsonl", new=True).validation_text()).startswith("Double it.\n\n")
    for name in ("chat.jsonl", "annotated.jsonl"):
        resume(name)
        with pytest.raises(UserError, match=r"data\.text_field"):
            resume(name, new=True)


def test_a_hub_dataset_is_fetched_anew_only_for_a_new_run(folder, monkeypatch, caplog):
    config = DataConfig("hf", hub_name="a/b", tokenizer="bytes", seq_len=16, cache_dir=str(folder / "cache"))
    # The key of revision 2, which named no revision.
    key = digest([["hf", None, None, None, None], ["a/b", None, None, None], [], []], None)
    notes = folder / "cache/v1/sources"
    (plain,) = (path for path in notes.iterdir() if json.loads(path.read_text())["size"] == 56)
    plain.rename(notes / f"{key}.json")
    rows = iter(enumerate([{"text": "Newer text."}] * 200))
    monkeypatch.setattr(resuming, "_PROBE_TOKENS", 4)
    read = partial(read_mappings, "a/b", "row", rows, config)
    monkeypatch.setattr(readers, "dataset_sections", lambda _, key: nullcontext([Section(key, read)]))
    assert prepare(config, stored_fingerprint=BEGUN["plain.jsonl"]).fingerprint == BEGUN["plain.jsonl"]
    assert not caplog.records
    assert set(prepare(config, split="all").validation_text()) == {"Newer text."}


def test_training_resumes_on_the_cached_text(folder, caplog):
    settings = [
        *("model=free_tiny", "model.n_layers=2", "logger=none", "trainer.accelerator=cpu", "train.steps=2"),
        *("train.batch_size=1", "train.sample_tokens=0", "data=files", "data.tokenizer=bytes"),
        *("data.seq_len=16", f"data.path={folder}/files/chat.jsonl", f"run_dir={folder}/run"),
    ]
    train(*settings, "data.text_field=system", f"data.cache_dir={folder}/other", "train.stop_at=1")
    record = json.loads((folder / "run/run.json").read_text())
    del record["fingerprint"]["rules"]  # as an earlier version wrote it
    (folder / "run/run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="reads it differently"):
        train(*settings, f"data.cache_dir={folder}/other")
    train(*settings, f"data.cache_dir={folder}/cache")
    assert json.loads((folder / "run/summary.json").read_text())["step"] == 2
    assert "goes on with that text from the cache" in caplog.text
