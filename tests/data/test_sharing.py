"""However many processes prepare the data, and however often they are killed, the shards are the same."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from freetf.data import documents, readers, shards, sharing
from freetf.data.cache import read_note
from freetf.errors import UserError
from tests.jobs import PATIENCE, launch


def small_pieces(patch=setattr):
    patch(shards, "SHARD_BYTES", 1500)
    patch(readers, "SECTION_BYTES", 1)


@pytest.fixture
def folder(jsonl, texts, tmp_path):
    (tmp_path / "files").mkdir()
    for n in range(5):
        jsonl([*texts[n * 30 : n * 30 + 30], ""], f"files/{n}.jsonl")
    (tmp_path / "files/3.txt").write_text(" ".join(texts[100:]))
    (tmp_path / "files/4.png").write_bytes(b"\x89PNG")
    return tmp_path / "files"


def shard_files(cache):
    names = ("*.tokens", "*.crc", "manifest.json")
    return {p.relative_to(cache): p.read_bytes() for name in names for p in cache.glob(f"v2/shards/*/{name}")}


def summary(corpus):
    tokens = corpus.train_batch(range(corpus.train_windows), seed=0)["tokens"]
    return corpus.fingerprint, corpus.describe(), tokens.tolist()


@pytest.mark.parametrize("max_tokens", [None, 700, 4000])
def test_pieces_and_their_order_change_nothing(load, folder, tmp_path, monkeypatch, max_tokens):
    def prepared(cache):
        keys = {"tokenizer": "bpe", "vocab_size": 280, "max_tokens": max_tokens}
        return summary(load(folder, cache_dir=str(tmp_path / cache), **keys))

    whole = prepared("whole")
    small_pieces(monkeypatch.setattr)
    assert prepared("one") == whole
    finish = sharing._finish

    def backwards(*task, in_turn, wait):  # as if another process held each piece until the last moment
        return finish(*task, in_turn, wait) if wait or not in_turn else None

    monkeypatch.setattr(sharing, "_finish", backwards)
    assert prepared("ahead") == whole
    monkeypatch.setattr(sharing, "_finish", finish)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(prepared, ["three"] * 3)) == [whole] * 3
    assert shard_files(tmp_path / "one") == shard_files(tmp_path / "ahead") == shard_files(tmp_path / "three")


def test_a_bad_file_beyond_the_budget_is_no_error(load, folder, monkeypatch):
    small_pieces(monkeypatch.setattr)
    (folder / "2.jsonl").write_text("{")
    finish = sharing._finish
    monkeypatch.setattr(
        sharing, "_finish", lambda *a, **k: None if k["in_turn"] > k["wait"] else finish(*a, **k)
    )
    assert load(folder, max_tokens=300).train_tokens == 300


def test_finished_files_are_kept_when_a_later_one_is_mended(load, folder, monkeypatch):
    small_pieces(monkeypatch.setattr)
    good = (folder / "3.jsonl").read_bytes()
    (folder / "3.jsonl").write_text("{")
    with pytest.raises(UserError, match=r"3\.jsonl"):
        load(folder)
    (folder / "3.jsonl").write_bytes(good)
    names, read = [], readers.read_files
    monkeypatch.setattr(readers, "read_files", lambda f, *a: names.append(f[0].name) or read(f, *a))
    load(folder)
    assert names == ["3.jsonl", "3.txt", "4.jsonl", "4.png"]


def test_a_helper_process_reads_what_its_parent_leaves(load, folder, tmp_path, monkeypatch):
    expected = summary(load(folder, cache_dir=str(tmp_path / "alone")))
    small_pieces(monkeypatch.setattr)
    monkeypatch.setattr(documents, "own_cores", lambda: 2)
    monkeypatch.setattr(documents, "BYTES_PER_PROCESS", 1)

    in_order = sharing._notes_in_order

    def idle(tasks, *rest):
        deadline = time.monotonic() + PATIENCE
        while isinstance(tasks[0], documents.SegmentTask) and not all(read_note(task.note) for task in tasks):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return in_order(tasks, *rest)

    monkeypatch.setattr(sharing, "_notes_in_order", idle)  # A helper is not patched.
    assert summary(load(folder)) == expected


def meet_in_each_stage(folder):
    """A task ends its first piece of a stage only when the other has begun one too."""
    from freetf.distributed import launched_rank

    def meeting(stage, run):
        def wrapped(*arguments):
            (folder / f"{stage}-{launched_rank()}").touch()
            while len(list(folder.glob(f"{stage}-*"))) < 2:
                time.sleep(0.01)
            return run(*arguments)

        return wrapped

    small_pieces()
    documents.SegmentTask.run = meeting("reading", documents.SegmentTask.run)
    shards.ShardTask.run = meeting("tokenizing", shards.ShardTask.run)


def test_the_tasks_of_a_job_share_both_stages(load, folder, tmp_path, monkeypatch):
    small_pieces(monkeypatch.setattr)
    load(folder)
    keys = ["data=files", f"data.path={folder}", "data.tokenizer=bytes", f"data.cache_dir={tmp_path}/job"]
    output = launch(keys, 2, [partial(meet_in_each_stage, tmp_path)], "prepare").succeeded()
    assert output.count("vocabulary:") == output.count("Reading files") == 1
    assert shard_files(tmp_path / "job") == shard_files(tmp_path / "cache")
