"""What earlier versions made of a user's files and conversations."""

import glob
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from freetf.data.chat import ChatTemplate, scored_replies
from freetf.data.config import SourceConfig
from freetf.data.readers import source_signature
from freetf.data.readers.arrow import looks_like_glob
from freetf.data.readers.files import TABLE_FORMATS, files_within, find_files, format_suffix, split_pattern
from freetf.data.rendering import Messages, Rendering


class UncheckedChatTemplate(ChatTemplate):
    """A chat template whose text is taken as it comes, whatever it loses, as in runs of version 2."""

    _drops_tools = False

    def encode(
        self,
        messages: Messages,
        tools: Any = None,
        first: int = 0,
        variables: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], np.ndarray]:
        render, messages = self._bind(messages, tools, variables)
        replies = scored_replies(messages, first)
        return self._encode_whole(Rendering(render, messages, False), replies)


def earlier_signature(config: SourceConfig, cache: Path) -> object:
    """The signature that revision 2 of the readers gave to these files or this dataset."""
    files, hidden = _files_with_repeats(config.path, cache) if config.path else ([], 0)
    signature = source_signature(config, files, hidden)
    return [2, *signature] if config.source == "files" else signature


def changes_in_reading(config: SourceConfig, cache: Path) -> list[str]:
    """What revision 2 of the readers did otherwise with these files, their fields aside."""
    if not config.path:
        return []
    if config.source == "hf":
        return ["The dataset's path is no longer taken for a glob."] if looks_like_glob(config.path) else []
    files, repeated = find_files(config.path, cache)[0], _files_with_repeats(config.path, cache)[0]
    suffixes = set(map(format_suffix, files))
    notebooks = not config.pairs and ".ipynb" in suffixes
    applies = {
        "A file that links lead to more than once is now read once.": len(repeated) > len(files),
        "A notebook is now read as the text of its cells, and not as JSON.": notebooks,
        "An Arrow file is now read, and no longer skipped.": "arrow" in map(TABLE_FORMATS.get, suffixes),
    }
    return [change for change, found in applies.items() if found]


def _files_with_repeats(pattern: str, cache: Path) -> tuple[list[Path], int]:
    """The files as revision 2 of the readers found them: once for each way that links lead to a file."""
    base, rest = split_pattern(pattern)
    if not rest.parts:
        return files_within([base], cache)
    names = glob.iglob(str(rest), root_dir=base, recursive=True)  # noqa: PTH207
    most = 256 + 64 * len(find_files(pattern, cache)[0])  # Two loops of links give names without end.
    return files_within((base / name for name in itertools.islice(names, most)), cache)
