"""Time and peak memory of `prepare` at two sizes, beside the bare tokenizer on the same cores.

    python -m benchmarks.prepare --small-mb 50 --large-mb 500

The text is the standard library's source, repeated, as one file and as many JSONL documents. Each
measurement runs in a fresh process with an empty cache and a tokenizer trained beforehand. It takes turns
with the bare tokenizer, so that a machine whose speed drifts treats both alike.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.processes import paused, peak_resident
from freetf.data.config import DataConfig, SourceConfig
from freetf.data.readers import open_source
from freetf.data.readers.records import Document
from freetf.data.tokenizer import train_bpe

DOCUMENT_CHARS = 4000
BARE_BATCH = 1000
TURN_SECONDS = 4


def documents(megabytes: int) -> Iterator[str]:
    with open_source(SourceConfig(source="stdlib"), Path()).sections(None) as (modules,):
        records = modules.read()
    text = b"".join(b"".join(r.chunks) for r in records if isinstance(r, Document)).decode()
    starts = itertools.cycle(range(0, len(text) - DOCUMENT_CHARS, DOCUMENT_CHARS))
    for number, start in zip(range(megabytes * 10**6 // DOCUMENT_CHARS), starts, strict=False):
        yield f"# {number}\n{text[start : start + DOCUMENT_CHARS]}"[:DOCUMENT_CHARS]


def write_input(path: Path, megabytes: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for text in documents(megabytes):
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text)


def run_prepare(tokenizer_path: str, path: Path) -> tuple[float, float, int]:
    """When it started and ended, and its peak resident bytes."""
    from freetf.data.corpus import prepare

    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        config = DataConfig(source="files", path=str(path), tokenizer=tokenizer_path, cache_dir=cache)
        start = time.monotonic()
        prepare(config)
        return start, time.monotonic(), peak_resident()


def compare(tokenizer_path: str, path: Path, megabytes: int) -> tuple[float, float, int]:
    """Seconds of `prepare`, MB/s of the bare tokenizer in the pauses between its turns, and peak bytes.

    The tokenizer gets its fastest batch call, on texts in memory, with the ids left unread.
    """
    tokenizer, texts = (
        Tokenizer.from_file(tokenizer_path),
        itertools.cycle(list(documents(min(megabytes, 50)))),
    )
    pauses: list[tuple[float, float]] = []
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        child = pool.submit(os.getpid).result()
        result = pool.submit(run_prepare, tokenizer_path, path)
        while not pauses or wait([result], TURN_SECONDS).not_done:
            batch, start = list(itertools.islice(texts, BARE_BATCH)), time.monotonic()
            with paused(child):
                tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            pauses.append((start, time.monotonic()))
        first, last, peak = result.result()
    seconds = last - first - sum(max(0, min(end, last) - max(start, first)) for start, end in pauses)
    bare = statistics.mean(end - start for start, end in pauses)
    return seconds, BARE_BATCH * DOCUMENT_CHARS / 1e6 / bare, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small-mb", type=int, default=50)
    parser.add_argument("--large-mb", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = str(Path(scratch, "tokenizer.json"))
        train_bpe(documents(4), 4096).save(tokenizer)
        print("| input | MB | seconds | MB/s | bare MB/s | of bare | peak MB |\n" + "|---" * 7 + "|")
        for title, name in {"many documents": "input.jsonl", "one file": "input.txt"}.items():
            path = Path(scratch, name)
            for size in (args.small_mb, args.large_mb):
                write_input(path, size)
                seconds, bare, peak = compare(tokenizer, path, size)
                path.unlink()
                speed = size / seconds
                print(
                    f"| {title} | {size} | {seconds:.0f} | {speed:.2f} | {bare:.2f} | {speed / bare:.0%} "
                    f"| {peak / 1e6:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
