"""Keeps the folders of this machine out of the pages and results that people pass on."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# From the start of a path that leaves the working directory to the text's last slash: names may hold spaces.
_FOLDERS = re.compile(r"(?<![\w<*/.-])(~[\w.-]*|\.\.?(/\.\.)*)?/(?=\S)(.*/)?")


def without_folders(value: Any) -> Any:
    """A setting or an override, with each such path cut down to its last name."""
    if isinstance(value, Mapping):
        return {key: without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(inner) for inner in value]
    return _FOLDERS.sub("…/", value) if isinstance(value, str) else value


def short_names(paths: Sequence[Path]) -> list[str]:
    """Each folder's name, behind as few of its parents' as tell it from the others."""
    parts = [Path(os.path.abspath(path)).parts[1:] for path in paths]  # noqa: PTH100, as a link keeps its name
    depth = 1
    while len({own[-depth:] for own in parts}) < len(set(parts)):
        depth += 1
    return [os.fsencode("/".join(own[-depth:])).decode(errors="replace") for own in parts]
