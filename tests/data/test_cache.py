import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from freetf.data import encoding, readers, shards
from freetf.data.shards import TokenStream
from freetf.errors import UserError
from freetf.io import replacing

FIXTURE = Path(__file__).parents[1] / "fixtures" / "shards_v1"


def tokens(corpus):
    return corpus.train_batch(range(600), seed=0)["tokens"]


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1000)
    monkeypatch.setattr(encoding, "BATCH_BYTES_PER_CORE", 1)
    monkeypatch.setattr(encoding, "PIECE_BYTES", 100)


@pytest.mark.parametrize("hashed_bytes", [0, readers.HASHED_BYTES])
def test_edit_of_equal_size_and_time_is_noticed(load, jsonl, texts, monkeypatch, hashed_bytes):
    monkeypatch.setattr(readers, "HASHED_BYTES", hashed_bytes)
    path = jsonl(texts)
    before, stat = load(path, "all"), path.stat()
    path.write_bytes(path.read_bytes().replace(b"cat", b"bat", 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load(path, "all")
    assert "bat" in "".join(after.validation_text())
    assert after.fingerprint["documents"] != before.fingerprint["documents"]


def test_other_tokenizer_gets_its_own_shards(load, jsonl, texts):
    a, b = load(jsonl(texts)), load(jsonl(texts), tokenizer="bpe")
    assert [key for key in a.fingerprint if a.fingerprint[key] != b.fingerprint[key]] == ["tokenizer"]
    assert b.train_tokens < a.train_tokens


def test_cached_corpus_is_silent_and_writes_nothing(load, jsonl, texts, tmp_path, capsys):
    def state():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*")}

    load(jsonl(texts), tokenizer="bpe")
    assert "Tokenizing" in capsys.readouterr().err
    before = state()
    load(jsonl(texts), tokenizer="bpe")
    assert state() == before and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("one_document", [False, True])
def test_interrupted_prepare_continues(load, jsonl, texts, tmp_path, monkeypatch, small_shards, one_document):
    path = jsonl(["".join(texts)] if one_document else texts)
    starts, stop, run = [], 6000, shards.ShardTask.run

    def interrupted(task, *rest):
        if task.end > stop:
            raise KeyboardInterrupt
        starts.extend([] if task.part.is_validation else [task.start])
        return run(task, *rest)

    expected = load(path, cache_dir=str(tmp_path / "other"))
    monkeypatch.setattr(shards.ShardTask, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        load(path)
    starts, stop = [], 10**9
    resumed = load(path)
    assert min(starts) > 4000
    assert torch.equal(tokens(resumed), tokens(expected)) and resumed.describe() == expected.describe()


@pytest.mark.parametrize("pattern", ["shards/*/000003.tokens", "splits/*.json"])
def test_truncated_cache_file_is_rebuilt(load, jsonl, texts, tmp_path, small_shards, pattern):
    expected = tokens(load(jsonl(texts)))
    (path,) = (tmp_path / "cache" / "v2").glob(pattern)
    whole = path.read_bytes()
    path.write_bytes(whole[:10])
    assert torch.equal(tokens(load(jsonl(texts))), expected) and path.read_bytes() == whole


def test_simultaneous_callers_do_the_work_once(load, jsonl, texts, monkeypatch):
    calls, path, run = [], jsonl(texts), shards.ShardTask.run
    monkeypatch.setattr(shards.ShardTask, "run", lambda *args: calls.append(args) or run(*args))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: tokens(load(path, tokenizer="bpe")), range(3)))
    assert len(calls) == 2 and all(torch.equal(result, results[0]) for result in results)


def test_unwritable_cache_is_named(load, jsonl):
    path = jsonl(["a", "b"])
    with pytest.raises(UserError, match=r"data\.cache_dir"):
        load(path, cache_dir=str(path))


def test_a_killed_writers_leftover_is_reused(load, jsonl, texts, tmp_path):
    load(jsonl(texts))
    for shard in list((tmp_path / "cache").rglob("*.tokens")):
        with replacing(shard, locked=True) as partial:
            partial.touch()
        shard.rename(partial)
    load(jsonl(texts))
    assert not list((tmp_path / "cache").rglob("*.partial"))


def test_a_full_disk_names_the_cache(load, jsonl, texts, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("freetf.io.sync", full)
    with pytest.raises(UserError, match=r"data cache at .*: No space left on device\. Set data\.cache_dir"):
        load(jsonl(texts))


def test_stored_shards_are_read_and_written_alike(load, jsonl, tmp_path):
    stream = TokenStream(FIXTURE)
    assert stream.ids(0, len(stream)).tolist() == [256, *b"2+2=4", 256, *"é?oui".encode(), 256]
    assert stream.unscored(0, len(stream)).nonzero()[0].tolist() == [1, 2, 3, 4, 7, 8, 9]
    load(
        jsonl([{"q": "2+2=", "a": "4"}, {"q": "é?", "a": "oui"}]),
        "all",
        prompt_field="q",
        completion_field="a",
    )
    for stored in FIXTURE.glob("0*"):
        (written,) = (tmp_path / "cache" / "v2" / "shards").glob(f"*/{stored.name}")
        assert written.read_bytes() == stored.read_bytes()


def test_unknown_format_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "shards")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format_version": 3}))
    with pytest.raises(UserError, match="format 1"):
        TokenStream(folder)


def test_a_note_leaves_the_key_alone_that_earlier_releases_read_otherwise(load, jsonl, texts, tmp_path):
    load(jsonl(texts))
    (note,) = (tmp_path / "cache").glob("v2/sources/*.json")
    content = json.loads(note.read_text())["content"]
    assert content["field_use"]["used"] and "fields" not in content
