"""How fast many files are read by one process and by two, and what a kill loses. Needs Linux and two cores.

    python -m benchmarks.reading --mb 400 --files 40

The text is the standard library's source, repeated, as gzipped JSONL. Each measurement is a fresh process
with an empty cache, which may use one core or two. The two cases take turns, and their medians are compared.
The time covers reading, hashing and writing the text, and starting the second process, but no tokenizing.
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.prepare import DOCUMENT_CHARS, documents

_READ = """
import os, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[3])])
from freetf.data.cache import cache_root
from freetf.data.config import SourceConfig
from freetf.data.documents import load_store
start = time.monotonic()
store = load_store("files", SourceConfig(path=sys.argv[1]), cache_root(sys.argv[2]))
print(time.monotonic() - start, store.digest)
"""


def write_files(folder: Path, megabytes: int, files: int) -> None:
    texts = documents(megabytes)
    for number in range(files):
        with gzip.open(folder / f"{number:04d}.jsonl.gz", "wt", compresslevel=1) as file:
            for _ in range(megabytes * 10**6 // DOCUMENT_CHARS // files):
                file.write(json.dumps({"text": next(texts)}) + "\n")


def start(folder: Path, cache: str, cores: int) -> subprocess.Popen:
    command = [sys.executable, "-c", _READ, str(folder), cache, str(cores)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def read(folder: Path, cache: str, cores: int) -> tuple[float, str]:
    """The seconds, and the digest of the documents."""
    seconds, digest = start(folder, cache, cores).communicate()[0].split()
    return float(seconds), digest


def kill_halfway(folder: Path, cache: str, total: int) -> tuple[int, int, str]:
    """The segments begun at the kill, those of them that were read again, and the digest in the end."""

    def finished() -> dict[str, int]:
        return {note.stem: note.stat().st_mtime_ns for note in Path(cache).glob("*/text/*.json")}

    with start(folder, cache, 2) as job:
        while len(finished()) < total // 2 and job.poll() is None:
            time.sleep(0.01)
        job.kill()
    time.sleep(1)  # for the second process to notice
    begun, before = sum(path.is_dir() for path in Path(cache).glob("*/text/*")), finished()
    digest = read(folder, cache, 2)[1]
    return begun, begun - len(before.items() & finished().items()), digest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mb", type=int, default=400)
    parser.add_argument("--files", type=int, default=40)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("this needs two cores")
    times: dict[int, list[float]] = {1: [], 2: []}
    digests = set()
    with tempfile.TemporaryDirectory() as scratch:
        write_files(folder := Path(scratch), args.mb, args.files)
        for cores in [1, 2] * args.turns:
            with tempfile.TemporaryDirectory() as cache:
                seconds, digest = read(folder, cache, cores)
                total = len(list(Path(cache).glob("*/text/*.json")))
            times[cores].append(seconds)
            digests.add(digest)
        with tempfile.TemporaryDirectory() as cache:
            begun, lost, digest = kill_halfway(folder, cache, total)
    print("| processes | seconds | MB/s | speed-up | turns |\n" + "|---" * 5 + "|")
    for cores, found in times.items():
        seconds, turns = statistics.median(found), ", ".join(f"{one:.1f}" for one in found)
        speed_up = statistics.median(times[1]) / seconds
        print(f"| {cores} | {seconds:.1f} | {args.mb / seconds:.0f} | {speed_up:.2f} | {turns} |")
    print(f"\nKilled with {begun} of {total} segments begun, two processes read {lost} of those again.")
    print("The documents were", "the same each time." if digests == {digest} else "NOT the same each time.")


if __name__ == "__main__":
    main()
