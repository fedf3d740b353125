"""A cache that is damaged at the same size is rebuilt or refused, and never trained on."""

import errno
import json
import multiprocessing
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

from freetf import CorpusDataModule
from freetf.data import cache as checksums
from freetf.data import readers, shards
from freetf.data.cache import BLOCK_BYTES
from freetf.data.config import DataConfig
from freetf.data.corpus import prepare
from freetf.errors import UserError

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
PAIRS = {"prompt_field": "q", "completion_field": "a"}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 512)
    monkeypatch.setattr(shards, "SHARD_BYTES", 6000)
    monkeypatch.setattr(readers, "SECTION_BYTES", 1)


@pytest.fixture
def folder(jsonl, texts, tmp_path):
    (tmp_path / "files").mkdir()
    for n in range(2):
        jsonl([{"q": text[:5], "a": text} for text in texts[n::2]], f"files/{n}.jsonl")
    return tmp_path / "files"


def everything(corpus):
    batches = [corpus.train_batch(range(max(20, corpus.train_windows)), seed=0)]
    batches += [windows.batch(range(len(windows))) for windows in corpus.validation().values()]
    rows = [batch[key].tolist() for batch in batches for key in ("tokens", "targets")]
    return rows, corpus.fingerprint, corpus.describe(), corpus.sample_prompt


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))
    checksums._open.cache_clear()


def flip(path):
    """In the last digit, if there is one, so that a note stays valid JSON."""
    content = bytearray(path.read_bytes())
    digits = [at for at, byte in enumerate(content) if chr(byte) in "0123456789"]
    content[digits[-1] if digits else -1] ^= 1
    path.write_bytes(content)
    checksums._open.cache_clear()  # as in a new process


def until_whole(attempt, most_stops):
    """The result of running the same command again for as long as it asks for that."""
    for _ in range(most_stops):
        try:
            return attempt()
        except UserError as error:
            assert "is damaged. Run the same command again" in str(error)
    return attempt()


@pytest.mark.parametrize("harm", [zero, flip])
@pytest.mark.parametrize(
    "pattern",
    [
        *("shards/*/*.tokens", "shards/*/*.prompt", "shards/*/*.crc", "shards/*/windows*.bin"),
        *("shards/*/*.json", "sources/*.json", "splits/*.json", "tokenizers/*.json", "*/**/*.*"),
    ],
)
def test_damage_stops_a_job_once_for_each_entry_and_is_then_rebuilt(load, folder, tmp_path, pattern, harm):
    keys = PAIRS | ({"tokenizer": "bpe", "vocab_size": 270} if "tokenizers" in pattern else {})
    expected = everything(load(folder, **keys))
    paths = [path for path in (tmp_path / "cache/v2").glob(pattern) if path.stat().st_size]
    for path in paths:
        harm(path)
    # Each side has its shards and its table of windows, and then there is the text.
    stops = {"shards/*/*.crc": 4, "*/**/*.*": 5}.get(pattern, 0 if pattern.endswith(".json") else 2)
    assert paths and until_whole(lambda: everything(load(folder, **keys)), stops) == expected


@pytest.mark.parametrize("name", ["text.bin", "index.bin", "hashes.bin", "text.bin.crc"])
def test_damaged_text_is_read_again_from_its_own_file_alone(load, folder, tmp_path, name):
    expected = everything(load(folder, **PAIRS))
    damaged, other = sorted((tmp_path / "cache/v2").glob(f"text/*/{name}"))
    whole, written = damaged.read_bytes(), other.stat().st_mtime_ns
    flip(damaged)
    for kind in ("shards", "sources"):
        shutil.rmtree(tmp_path / "cache/v2" / kind)
    assert until_whole(lambda: everything(load(folder, **PAIRS)), 1) == expected
    assert not list(tmp_path.glob("cache/**/*.damaged"))
    assert damaged.read_bytes() == whole and other.stat().st_mtime_ns == written


def test_training_needs_no_text_and_other_work_reads_it_again(load, folder, tmp_path):
    keys = {"text_field": "a", "tokenizer": "bpe", "vocab_size": 270, "max_tokens": 1500}
    first = load(folder, **keys)
    expected, held_out = everything(first), list(first.validation_text())
    shutil.rmtree(tmp_path / "cache/v2/text")
    second = load(folder, **keys)
    assert everything(second) == expected and not any(tmp_path.glob("cache/v2/text/*"))
    assert list(second.validation_text()) == held_out


def batches(folder, cache, workers):
    config = DataConfig(
        "files", str(folder), text_field="a", tokenizer="bytes", seq_len=32, cache_dir=str(cache)
    )
    loader = CorpusDataModule(config, batch_size=64, workers=workers).train_dataloader()
    return lambda: torch.cat([batch["tokens"] for batch in loader])


@pytest.mark.parametrize("workers", [0, 2])
def test_damage_in_mid_training_stops_in_one_line_and_the_next_job_rebuilds(folder, tmp_path, workers):
    cache = tmp_path / "cache"
    read = batches(folder, cache, workers)
    expected = read()
    for path in cache.glob("v2/shards/*/000001.tokens"):
        zero(path)
    with pytest.raises(UserError, match=r"^\S+000001.tokens is damaged. Run the same command again[^\n]*$"):
        read()
    read = batches(folder, cache, workers)
    shutil.rmtree(folder)  # It was rebuilt before the first step.
    assert torch.equal(read(), expected)


def test_workers_end_only_when_their_parent_terminates_them(folder, tmp_path):
    config = DataConfig("files", str(folder), text_field="a", seq_len=32, cache_dir=str(tmp_path / "cache"))
    others = set(multiprocessing.active_children())
    loader = iter(CorpusDataModule(config, workers=1).train_dataloader())
    next(loader)
    (worker,) = set(multiprocessing.active_children()) - others
    subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}"], check=True)  # as a scheduler does
    worker.join(0.5)
    assert worker.is_alive()
    worker.terminate()  # as Python does when it exits, also after an error in a loader
    worker.join(10)
    assert worker.exitcode == 0


def test_damage_in_a_read_only_cache_is_named(load, folder, tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EROFS, "Read-only file system")

    corpus = load(folder, **PAIRS)
    for path in tmp_path.glob("cache/v2/shards/*/*.tokens"):
        zero(path)
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(UserError, match=r"tokens is damaged.*Read-only.*data\.cache_dir"):
        everything(corpus)


def test_changed_files_never_stand_in_for_removed_text(load, folder, tmp_path):
    load(folder, **PAIRS)
    shutil.rmtree(tmp_path / "cache/v2/text")
    corpus = load(folder, **PAIRS)
    for path in folder.iterdir():
        path.write_text(path.read_text().replace("cat", "bat"))
    with pytest.raises(UserError, match="no longer gives the same text"):
        list(corpus.validation_text())


def test_text_that_is_read_again_is_as_private_as_its_files(load, folder, tmp_path):
    folder.chmod(0o700)
    load(folder, **PAIRS)
    shutil.rmtree(tmp_path / "cache/v2/text")
    assert list(load(folder, **PAIRS).validation_text())
    assert {path.stat().st_mode & 0o77 for path in tmp_path.glob("cache/v2/text/*/*.bin")} == {0}


def stored(tmp_path, version, path, **keys):
    """Opens a copy of a stored cache. fixtures/cache_v1 is the release's, and both hold its plain.jsonl."""
    cache = shutil.copytree(FIXTURES / f"cache_v{version}", tmp_path / "stored")
    return DataConfig("files", str(FIXTURES / path), cache_dir=str(cache), **keys)


def never(*arguments):
    pytest.fail("the stored cache was not used")


@pytest.mark.parametrize("version", [1, 2])
def test_stored_caches_open_and_give_the_released_batches(tmp_path, monkeypatch, version):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", BLOCK_BYTES)
    released = json.loads((FIXTURES / "cache_v1/expected.json").read_text())
    config = stored(tmp_path, version, "cache_v1/plain.jsonl", vocab_size=260, seq_len=8)
    with monkeypatch.context() as patch:
        patch.setattr(shards.ShardTask, "run", never)
        patch.setattr("freetf.data.tokenizer.train_bpe", never)
        batches, fingerprint, _, prompt = everything(
            prepare(config, stored_fingerprint=released["fingerprint"])
        )
    assert {"batches": batches, "fingerprint": fingerprint, "sample_prompt": prompt} == released
    for path in (*tmp_path.glob("stored/*/shards/*/*.tokens"), *tmp_path.glob("stored/*/text/*/text.bin")):
        zero(path)
    resume = partial(prepare, config, stored_fingerprint=released["fingerprint"])
    assert until_whole(lambda: everything(resume()), 1 if version == 1 else 3)[0] == batches


def test_stored_conversations_open(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", BLOCK_BYTES)
    monkeypatch.setattr(shards.ShardTask, "run", never)
    config = stored(tmp_path, 2, "cache_v2/chats.jsonl", tokenizer="bytes", seq_len=64)
    expected = json.loads((FIXTURES / "cache_v2/chats_expected.json").read_text())
    corpus = prepare(config, stored_fingerprint=expected["fingerprint"])
    assert everything(corpus)[:2] == (expected["batches"], expected["fingerprint"])
