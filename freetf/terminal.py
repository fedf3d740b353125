"""Printing users' text so that a terminal shows it, and does not obey it."""

import re
import sys
from typing import IO

# All control characters but tabs and line ends, also as the undecodable bytes of a file's name.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\udc80-\udc9f]|\r(?!\n)")


def shown(text: str, file: IO[str] | None = None) -> str:
    """`text` for `file` (standard output): exact, unless that is a terminal, which gets \\x1b for an ESC."""
    if not (file or sys.stdout).isatty():
        return text
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def echo(*values: object, sep: str = " ", end: str = "\n", file: IO[str] | None = None) -> None:
    """The package's only `print`, which ruff enforces. It flushes."""
    print(shown(sep.join(map(str, values)), file), end=end, file=file, flush=True)
