"""What every reader yields."""

from collections.abc import Iterable
from typing import NamedTuple

# Of one JSON value or table cell, which has to be held in memory. A text file is streamed, and has no limit.
MAX_RECORD_CHARS = 1 << 27


class Document(NamedTuple):
    """A text in consecutive chunks, after a prompt that is read but not scored."""

    chunks: Iterable[bytes]  # UTF-8
    prompt: bytes = b""


class Skip(NamedTuple):
    """Something that gave no document, to be counted and reported."""

    reason: str


Record = Document | Skip
