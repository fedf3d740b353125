"""Which corpora, running jobs and runs need which entries of the cache."""

import fcntl
import os
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from freetf.data.cache_folder import build_once, cache_root, digest, read_note, write_note
from freetf.errors import UserError


class Lease:
    """A shared lock, held until `release`, or while the object lives. A read-only cache may grant none."""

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
def preparing(root: Path) -> Iterator[None]:
    """Nothing is removed from the cache during this block."""
    lease = Lease(root / "uses" / "preparing.lease")
    try:
        yield
    finally:
        lease.release()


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
    # NFS grants an exclusive lock only on a file that is open for writing.
    with path.open("rb" if path.exists() and not os.access(path, os.W_OK) else "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
        else:
            yield True


def note_corpus(root: Path, title: str, fingerprint: Mapping[str, str], entries: Collection[str]) -> Lease:
    """Records what a corpus is made of. While the lease lives, those entries count as in use."""
    path = root / "uses" / f"{digest(fingerprint, sorted(entries))}.json"
    _note(path, {"title": title, "fingerprint": dict(fingerprint), "entries": sorted(entries)}, once=True)
    return Lease(path.with_suffix(".lease"))


def note_run(cache_dir: str | None, run: Path, fingerprint: Mapping[str, str]) -> None:
    """Records that a run trains on a corpus of this cache, which is then kept while the run exists."""
    root, run = cache_root(cache_dir).resolve(), run.resolve()
    if root.exists():
        # From the cache too, since the two may move together.
        places = [str(run), os.path.relpath(run, root)]
        _note(
            root / "runs" / f"{digest(str(run))}.json",
            {"places": places, "fingerprint": dict(fingerprint)},
            once=False,
        )


def _note(path: Path, content: object, once: bool) -> None:
    def done() -> bool:
        return (found := read_note(path)) == content or (once and found is not None)

    with suppress(UserError):  # A finished cache may be read-only.
        build_once(path, done, lambda: write_note(path, content, work=False))


class Use(NamedTuple):
    title: str
    entries: list[str]  # as KIND/KEY
    running: bool
    runs: list[Path]


def _may_hold_run(folder: Path) -> bool:
    try:
        return (folder / "run.json").exists()
    except OSError:  # It may be another user's.
        return True


def read_uses(root: Path) -> list[Use]:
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
