"""The cache's entries, the jobs and runs that use them, and their removal.

A job holds a lease on `uses/preparing.lease` while it prepares data, and on its corpus while that lives.
"""

import fcntl
import os
import re
import shutil
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from freetf.data.cache import (
    FORMAT_VERSION,
    build_once,
    cache_root,
    digest,
    read_note,
    recording_entries,
    write_note,
)
from freetf.data.config import DataConfig
from freetf.data.documents import TextStore, can_be_read_again
from freetf.data.permissions import restrict
from freetf.errors import UserError
from freetf.legacy.cache import read_v1_note

CONTENTS = {"sources": "text", "shards": "tokens", "tokenizers": "tokenizer", "splits": "split"}
_KEY = re.compile(r"[0-9a-f]{16}(?=\.|$)")


class Lease:
    """A shared lock, held until `release`, or while the object lives. A read-only cache may grant none.

    It is no `FileLock`, since many jobs hold it at once, and some of them may not write to the cache.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.release = weakref.finalize(self, _close, descriptors := list[int]())
        if path is not None:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                descriptors.append(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666))
                fcntl.flock(descriptors[0], fcntl.LOCK_SH)

    def __reduce__(self) -> tuple:
        return Lease, ()  # A loader worker is covered by its parent's.


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


@contextmanager
def using_cache(config: DataConfig) -> Iterator[Callable[[Mapping[str, str], Sequence[TextStore]], Lease]]:
    """A block that prepares data. Nothing is removed during it.

    It yields a function that records the corpus with a fingerprint and stores as the user of all entries
    that the block has opened, and returns the lease that keeps them.
    """
    root = cache_root(config.cache_dir)
    title = " + ".join(source.title for source in config.absolute().parts().values())

    def record(fingerprint: Mapping[str, str], stores: Sequence[TextStore]) -> Lease:
        for store in stores:
            restrict((segment.folder for segment in store.segments), store.origin.withheld)
        path = root / "uses" / f"{digest(fingerprint, sorted(entries))}.json"
        _record(
            path, {"title": title, "fingerprint": dict(fingerprint), "entries": sorted(entries)}, once=True
        )
        return Lease(path.with_suffix(".lease"))

    preparing = Lease(root / "uses" / "preparing.lease")
    try:
        with recording_entries() as entries:
            yield record
    finally:
        preparing.release()


@contextmanager
def excluding_jobs(root: Path) -> Iterator[None]:
    """A job that starts during this block waits for its end."""
    (root / "uses").mkdir(parents=True, exist_ok=True)
    with _exclusive(root / "uses" / "preparing.lease") as alone:
        if not alone:
            raise UserError(f"a job is preparing data in {root.parent}. Try again when it has done that.")
        yield


@contextmanager
def _exclusive(path: Path) -> Iterator[bool]:
    """Yields whether nobody holds this lease, and if so keeps it that way during the block."""
    # NFS grants an exclusive lock only on a file that is open for writing.
    with path.open("rb" if path.exists() and not os.access(path, os.W_OK) else "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
        else:
            yield True


def record_run(cache_dir: str | None, run: Path, fingerprint: Mapping[str, str]) -> None:
    """Records that a run trains on a corpus of this cache, which is then kept while the run exists."""
    root, run = cache_root(cache_dir).resolve(), run.resolve()
    if root.exists():
        # From the cache too, since the two may move together.
        places = [str(run), os.path.relpath(run, root)]
        content = {"places": places, "fingerprint": dict(fingerprint)}
        _record(root / "runs" / f"{digest(str(run))}.json", content, once=False)


def _record(path: Path, content: object, once: bool) -> None:
    """Writes a note of bookkeeping. With `once`, a note that is there stays as it is."""

    def done() -> bool:
        return (found := read_note(path)) == content or (once and found is not None)

    with suppress(UserError):  # A finished cache may be read-only.
        build_once(path, done, lambda: write_note(path, content, is_progress=False))


class Use(NamedTuple):
    """A corpus that was prepared here, and who needs it."""

    title: str
    entries: list[str]  # as KIND/KEY
    running: bool
    runs: list[Path]


def _may_hold_run(folder: Path) -> bool:
    try:
        return (folder / "run.json").exists()
    except OSError:  # It may be another user's.
        return True


def _read_uses(root: Path) -> list[Use]:
    runs: dict[Path, dict[str, str]] = {}
    for note in sorted(root.glob("runs/*.json")):
        if facts := read_note(note):
            places = ((root / place).resolve() for place in facts["places"])
            runs |= {place: facts["fingerprint"] for place in places if _may_hold_run(place)}
    uses = []
    for note in sorted(root.glob("uses/*.json")):
        if facts := read_note(note):
            own = [run for run, stored in runs.items() if facts["fingerprint"].items() <= stored.items()]
            uses.append(Use(facts["title"], facts["entries"], _is_held(note.with_suffix(".lease")), own))
    return uses


def _is_held(lease: Path) -> bool:
    if not lease.exists():
        return False
    with _exclusive(lease) as alone:
        return not alone


@dataclass
class Entry:
    """One line of the listing."""

    name: str  # VERSION/KIND/KEY
    content: str
    paths: list[Path]
    text: list[Path] = field(default_factory=list)  # a source's segments, which others may share
    title: str = ""
    uses: list[Use] = field(default_factory=list)

    @property
    def key(self) -> str:
        """KIND/KEY, as a use names it in any version."""
        return self.name.partition("/")[2]

    @property
    def kind(self) -> str:
        return self.key.partition("/")[0]

    @property
    def running(self) -> bool:
        return any(use.running for use in self.uses)

    @property
    def runs(self) -> list[Path]:
        return sorted({run for use in self.uses for run in use.runs})

    @property
    def is_v1(self) -> bool:
        """Version 1 kept no record of its jobs and runs, so this entry may have others."""
        return not self.name.startswith(f"v{FORMAT_VERSION}/")

    @property
    def unused(self) -> bool:
        return not (self.running or self.runs or self.is_v1)


class Inventory:
    """The entries of `root`, and of the earlier versions' folders beside it."""

    def __init__(self, root: Path) -> None:
        self._root, self._uses = root, _read_uses(root)
        self.entries = [entry for n in range(FORMAT_VERSION, 0, -1) for entry in self._list(f"v{n}")]

    def _list(self, version: str) -> list[Entry]:
        folder, entries = self._root.with_name(version), []
        segments = _by_key(folder / "text")
        orphans = dict(segments)
        for kind, content in CONTENTS.items():
            for key, paths in _by_key(folder / kind).items():
                uses = [use for use in self._uses if f"{kind}/{key}" in use.entries]
                entry = Entry(f"{version}/{kind}/{key}", content, paths, uses=uses)
                entry.title = uses[0].title if uses else ""
                read = read_v1_note if entry.is_v1 else read_note
                if kind == "sources" and (facts := read(folder / kind / f"{key}.json")):
                    own = [segment["key"] for segment in facts.get("segments", [{"key": facts["digest"]}])]
                    entry.text = [path for name in dict.fromkeys(own) for path in segments.get(name, ())]
                    entry.title = facts.get("title", entry.title)
                    for name in own:
                        orphans.pop(name, None)
                if kind == "sources" and not entry.text:
                    entry.content = "notes on a source"
                entries.append(entry)
        if orphans:
            paths = [path for paths in orphans.values() for path in paths]
            entries.append(Entry(f"{version}/text/unfinished", "text of an unfinished reading", paths))
        return entries

    def is_only_copy(self, entry: Entry) -> bool:
        """Whether the entry comes from a source that may no longer give the same text."""
        used = {name for use in entry.uses for name in use.entries}
        sources = [other for other in self.entries if other.kind == "sources" and other.key in used]
        sources = [entry] if entry.kind == "sources" else sources
        notes = (self._root.parent / f"{source.name}.json" for source in sources)
        return any(one.is_v1 for one in (entry, *sources)) or not all(map(can_be_read_again, notes))

    def is_tokenized(self, source: Entry) -> bool:
        present = {entry.key for entry in self.entries}
        needs = ({name for name in use.entries if name.startswith("shards/")} for use in source.uses)
        return any(shards <= present for shards in needs)

    def remove(self, entries: Sequence[Entry], only_text: bool = False) -> int:
        """Removes the entries, and returns the bytes freed. Text that another source shares stays."""
        users = Counter(path for entry in self.entries for path in entry.text)
        users.subtract(path for entry in entries for path in entry.text)
        paths = {path for entry in entries for path in entry.text if not users[path]}
        paths |= set() if only_text else {path for entry in entries for path in entry.paths}
        freed = size_of(paths)
        for path in paths:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        return freed


def _by_key(folder: Path) -> dict[str, list[Path]]:
    """An entry's file or folder, with its lock and its leftovers. Files of other names are not ours."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*")):
        if key := _KEY.match(path.name.lstrip(".")):
            found.setdefault(key[0], []).append(path)
    return found


def size_of(paths: Iterable[Path]) -> int:
    size = 0
    for path in set(paths):
        for file in path.glob("*") if path.is_dir() else [path]:
            with suppress(FileNotFoundError):  # A job may be at work.
                size += file.stat().st_size
    return size
