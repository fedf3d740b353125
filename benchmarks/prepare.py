"""Time and peak memory of `prepare` at two sizes, beside the bare tokenizer on the same cores.

    python benchmarks/prepare.py --small-mb 50 --large-mb 500

The text is the standard library's source, repeated, as one file and as many JSONL documents. Each
measurement runs in a fresh process with an empty cache and a tokenizer trained beforehand.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from freetf.data.config import DataConfig, SourceConfig
from freetf.data.readers.documents import Document
from freetf.data.readers.sources import open_source
from freetf.data.tokenizer import train_bpe

DOCUMENT_CHARS = 4000
BARE_BATCH = 1000


def documents(megabytes: int) -> Iterator[str]:
    records = open_source(SourceConfig(source="stdlib"), Path()).read()
    text = b"".join(b"".join(r.chunks) for r in records if isinstance(r, Document)).decode()
    starts = itertools.cycle(range(0, len(text) - DOCUMENT_CHARS, DOCUMENT_CHARS))
    for number, start in zip(range(megabytes * 10**6 // DOCUMENT_CHARS), starts, strict=False):
        yield f"# {number}\n{text[start : start + DOCUMENT_CHARS]}"[:DOCUMENT_CHARS]


def write_input(path: Path, megabytes: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for text in documents(megabytes):
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text)


def write_tokenizer(path: str) -> None:
    train_bpe(documents(4), 4096).save(path)


def time_bare(tokenizer_path: str, megabytes: int) -> float:
    """Seconds for the tokenizer's fastest batch call, on texts in memory, with the ids left unread."""
    tokenizer, texts = Tokenizer.from_file(tokenizer_path), list(documents(megabytes))
    start = time.perf_counter()
    for i in range(0, len(texts), BARE_BATCH):
        tokenizer.encode_batch_fast(texts[i : i + BARE_BATCH], add_special_tokens=False)
    return time.perf_counter() - start


def time_prepare(tokenizer_path: str, path: Path) -> tuple[float, float, float]:
    """Seconds, peak resident MB, and then the tokens a second that `train_batch` supplies."""
    from freetf.data.corpus import prepare

    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        config = DataConfig(source="files", path=str(path), tokenizer=tokenizer_path, cache_dir=cache)
        start = time.perf_counter()
        corpus = prepare(config)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        start = time.perf_counter()
        tokens = sum(corpus.train_batch(range(i, i + 16), 0)["tokens"].numel() for i in range(0, 3200, 16))
        return seconds, peak / 1e6, tokens / (time.perf_counter() - start)


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """A child inherits its parent's peak memory, so all the work is done in children."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small-mb", type=int, default=50)
    parser.add_argument("--large-mb", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = str(Path(scratch, "tokenizer.json"))
        isolated(write_tokenizer, tokenizer)
        bare = args.small_mb / isolated(time_bare, tokenizer, args.small_mb)
        print(f"bare tokenizer: {bare:.2f} MB/s\n")
        print("| input | MB | seconds | MB/s | of bare | peak MB | batch tokens/s |\n" + "|---" * 7 + "|")
        for title, name in {"many documents": "input.jsonl", "one file": "input.txt"}.items():
            path = Path(scratch, name)
            for size in (args.small_mb, args.large_mb):
                isolated(write_input, path, size)
                seconds, peak, supply = isolated(time_prepare, tokenizer, path)
                path.unlink()
                speed = size / seconds
                print(
                    f"| {title} | {size} | {seconds:.1f} | {speed:.2f} | {speed / bare:.0%} "
                    f"| {peak:.0f} | {supply:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
