"""A source's documents as one UTF-8 text with an index.

Every later step reads this copy. So none can depend on file names or formats, a stream is fetched
once, and tokenizing can begin at any document.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from freetf.data.cache_folder import (
    build_once,
    cached_note,
    digest,
    find,
    read_note,
    write_note,
    writing_cache,
)
from freetf.data.checksums import DamageError
from freetf.data.config import SourceConfig
from freetf.data.readers import READERS_REVISION, Source, earlier_signature, open_source
from freetf.data.readers.fields import GuessError
from freetf.data.readers.hf_datasets import pin_revision
from freetf.data.readers.hub import has_commits
from freetf.data.reading import ChangedError, FieldUse, SegmentTask, one_kind, read_segments
from freetf.data.sharing import lock_of
from freetf.data.text import Segment, Text
from freetf.errors import UserError

log = logging.getLogger(__name__)

# Text is read before there is a tokenizer, so a token budget is first applied as a generous byte budget.
BYTES_PER_BUDGET_TOKEN = 8


@dataclass(frozen=True)
class TextStore:
    """Its facts come from a note, so they need none of its `text`."""

    text: Text
    digest: str  # of the documents' texts, in order
    documents: int
    size: int  # bytes
    skips: dict[str, int]
    fields: FieldUse | None  # None in a note of an earlier version
    kind: str = "text"  # of all its documents, as in Fields
    revision: str | None = None  # the commit of a dataset on the hub

    @property
    def whole(self) -> bool:
        """Whether a document must not be cut."""
        return self.kind != "text"


def load_store(name: str, config: SourceConfig, root: Path, lenient: bool = False) -> TextStore:
    """The source's store, read anew if its files have changed. `lenient` lets a plausible guess pass."""
    source, origin = open_source(config, root), _Origin.of(name, config, root)
    store = find(origin.note(source.signature), origin.load) or origin.read(source, lenient)
    if store.fields and store.fields.objection and not lenient:
        raise GuessError(store.fields.objection)
    return store


def cached_store(
    name: str, config: SourceConfig, root: Path, revision: int = READERS_REVISION
) -> TextStore | None:
    """What that revision of the readers made of the same files, if the cache has it."""
    origin = replace(_Origin.of(name, config, root), readers=revision)
    return find(origin.note(open_source(config, root, revision).signature), origin.load)


def earlier_store(name: str, config: SourceConfig, root: Path) -> TextStore | None:
    """What an earlier version's readers made of the same files, if the cache still has it."""
    if config.source == "stdlib":
        return None
    origin = _Origin.of(name, config, root)
    store = find(origin.note(earlier_signature(config, root)), origin.load)
    return store and replace(store, kind="pair" if config.pairs else "text")


def can_be_read_again(note: Path) -> bool:
    """Whether the files behind a source's note are there as they were. The hub is not asked."""
    if not (facts := read_note(note)):
        return False
    origin = _Origin(facts["title"], SourceConfig(**facts["config"]), note.parents[1])
    try:
        return origin.note(open_source(origin.config, origin.root).signature) == note
    except UserError:
        return False


@dataclass(frozen=True)
class _Origin:
    """Where a store's text comes from."""

    name: str
    config: SourceConfig
    root: Path
    revision: str | None = None
    digest: str | None = None  # of the store, once it has been read
    readers: int = READERS_REVISION  # the revision that named its segments

    @classmethod
    def of(cls, name: str, config: SourceConfig, root: Path) -> "_Origin":
        return cls(name, source_keys(config).absolute(), root)

    @property
    def limit(self) -> int | None:
        return self.config.max_tokens and self.config.max_tokens * BYTES_PER_BUDGET_TOKEN

    def note(self, signature: object) -> Path:
        return self.root / "sources" / f"{digest(signature, self.limit)}.json"

    def load(self, note: Path) -> TextStore | None:
        if not (facts := read_note(note)):
            return None
        whole = {"key": facts["digest"], "checked": False} | {k: facts[k] for k in _SEGMENT_FACTS}
        folder = note.parents[1] / "text"
        segments = [Segment(folder / found.pop("key"), **found) for found in facts.get("segments", [whole])]
        origin = replace(self, revision=facts.get("revision"), digest=facts["digest"])
        facts["fields"] = FieldUse.from_note(facts["fields"]) if facts.get("fields") else None
        known = {key.name: facts[key.name] for key in fields(TextStore) if key.name in facts}
        return TextStore(Text(segments, origin.restore), **known)

    def read(self, source: Source, lenient: bool) -> TextStore:
        note, origin = self.note(source.signature), self
        if has_commits(self.config.hub_name):
            revision = cached_note(note.with_suffix(".revision"), lambda: pin_revision(self.config))
            origin = replace(self, revision=revision)
        with origin.tasks(source, lenient) as tasks:
            notes = read_segments(self.name, tasks, self.limit, source.size)
        segments = [task.segment(facts) for task, facts in zip(tasks, notes, strict=False)]
        build_once(
            note, lambda: read_note(note) is not None, lambda: write_note(note, origin.join(segments, notes))
        )
        if (store := self.load(note)) is None:
            raise UserError(f"The data cache at {self.root} was changed while in use. Run the command again.")
        return store

    @contextmanager
    def tasks(self, source: Source, lenient: bool) -> Iterator[list[SegmentTask]]:
        # Where a limit ends a segment depends on all that comes before it.
        context = self.limit and digest(source.signature, self.limit)
        with source.sections(self.revision) as sections:
            keys = [digest(one.signature, context and [context, n]) for n, one in enumerate(sections)]
            folders = [self.root / "text" / key for key in keys]
            yield [SegmentTask(self.name, *pair, lenient) for pair in zip(sections, folders, strict=True)]

    def join(self, segments: Sequence[Segment], notes: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The source's note, from those of its segments."""
        use, skips, kind = FieldUse(), Counter[str](), ""
        for facts in notes:
            use.join(FieldUse.from_note(facts["fields"]))
            skips.update(facts["skips"])
            kind = one_kind(self.name, kind, facts["kind"])
        if not (documents := sum(segment.documents for segment in segments)):
            raise UserError(
                f"There is no text in {self.name}{describe_skips(skips)}. Check the path and the field."
            )
        return {
            "title": title_of(self.config),
            "config": asdict(self.config),
            "revision": self.revision,
            "digest": Text(segments, self.restore).digest(),
            "documents": documents,
            "size": sum(segment.size for segment in segments),
            "skips": dict(skips),
            "fields": asdict(use),
            "kind": kind,
            "segments": [
                {"key": s.folder.name} | {k: getattr(s, k) for k in _SEGMENT_FACTS} for s in segments
            ],
        }

    def restore(self, segments: Sequence[Segment], numbers: range, error: DamageError) -> Sequence[Segment]:
        try:
            source = open_source(self.config, self.root, self.readers)
            if not segments[0].checked:
                log.warning(f"{error} Reading {self.name} again.")
                if (store := self.read(source, lenient=True)).digest != self.digest:
                    raise ChangedError
                return store.text.segments
            with self.tasks(source, lenient=True) as every:
                if any(n >= len(every) or every[n].folder != segments[n].folder for n in numbers):
                    raise ChangedError
                tasks = [replace(every[n], expected=segments[n].digest) for n in numbers]
                if len(numbers) == 1:  # Otherwise they are missing, which needs no search.
                    _discard_if_damaged(tasks[0], segments[numbers[0]], error)
                room = self.limit and self.limit - sum(segment.size for segment in segments[: numbers[0]])
                read_segments(self.name, tasks, room, source.size)
            return segments
        except UserError as cause:
            raise DamageError(f"{error} It cannot be read again: {cause}") from cause


_SEGMENT_FACTS = ("documents", "size", "digest")


def _discard_if_damaged(task: SegmentTask, segment: Segment, error: DamageError) -> None:
    with writing_cache(task.note.parent), lock_of(task):
        if segment.exists() and not segment.is_sound():  # Another process may just have read it again.
            log.warning(f"{error} Reading that part of {task.name} again.")
            task.note.unlink(missing_ok=True)


def source_keys(config: SourceConfig) -> SourceConfig:
    """Without those of a mixture or a corpus."""
    return SourceConfig(**{key.name: getattr(config, key.name) for key in fields(SourceConfig)})


def with_all_splits(config: SourceConfig) -> SourceConfig:
    """The source with a folder's test and validation files too."""
    return replace(source_keys(config), all_splits=True)


def title_of(config: SourceConfig) -> str:
    """What a list calls the source."""
    return " ".join(filter(None, [config.path or config.hub_name or config.source, config.hub_split]))


def describe_skips(skips: dict[str, int]) -> str:
    counts = ", ".join(f"{count:,} {reason}" for reason, count in sorted(skips.items()))
    return f"; skipped {sum(skips.values()):,} ({counts})" if skips else ""
