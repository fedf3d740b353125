"""Examples one by one, encoded as training encodes them: those of a user's rows, and those of a batch."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from freetf.data.cache import cache_root
from freetf.data.config import DataConfig
from freetf.data.encoding import Encoder, choose_encoding
from freetf.data.names import fold
from freetf.data.readers import read_files
from freetf.data.readers.conversations import is_reply
from freetf.data.readers.fields import LIST_NAMES, Fields, Row
from freetf.data.readers.files import find_files, without_other_splits
from freetf.data.readers.records import Document, Record, Skip, WholeRow, read_mappings
from freetf.data.tokenizer import find_eos
from freetf.data.windows import IGNORE, Batch, example_windows
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

log = logging.getLogger(__name__)

FIELD_KEYS = ("text_field", "prompt_field", "prompt_template", "completion_field")
READING_KEYS = (*FIELD_KEYS, "parse_markers", "encoding")
_PROMPT_NAMES = ("prompt", "question", "instruction", "input", "query", "problem")

RowSource = str | PathLike | Iterable[Row]  # a file, folder or glob, or the rows themselves


class Example(NamedTuple):
    """A pair, a conversation or a document, of T positions."""

    tokens: np.ndarray  # (T,)
    targets: np.ndarray  # (T,), already shifted; IGNORE where unscored

    @property
    def scoring(self) -> np.ndarray:
        """The positions that have a target."""
        return np.flatnonzero(self.targets != IGNORE)

    def windows(self, length: int) -> list["Example"]:
        """Overlapping parts of at most `length` positions, which score each target once."""
        parts = []
        for start, first, end in example_windows(0, self.scoring, length, max(1, length // 2)):
            targets = self.targets[start:end].copy()
            targets[: first - start] = IGNORE
            parts.append(Example(self.tokens[start:end], targets))
        return parts


def batch_examples(batch: Batch) -> Iterator[Example]:
    """The examples that a batch's windows hold, each up to its last target."""
    for row, (tokens, targets) in enumerate(zip(batch["tokens"], batch["targets"], strict=True)):
        documents = batch["documents"][row].numpy() if "documents" in batch else np.zeros(1)
        starts = np.flatnonzero(np.diff(documents)) + 1
        for parts in zip(np.split(tokens.numpy(), starts), np.split(targets.numpy(), starts), strict=True):
            if len(scoring := Example(*parts).scoring):
                yield Example(*(part[: scoring[-1] + 1] for part in parts))


class EncodedRow(NamedTuple):
    """A row with all of its fields, and an example for each of its replies."""

    place: str  # its file and line, for messages
    values: Row
    examples: list[Example | None]  # None for an empty one among several replies
    listed: bool  # whether the row holds a list of replies, even of one


class Rows:
    """A user's rows for a model. Each pass reads the files again, so they may be of any size.

    `keys` are those of READING_KEYS. Without `documents`, a plain text counts as a row that lacks its reply,
    unless `text_field` is set.
    """

    def __init__(
        self,
        source: RowSource,
        model: FreeTransformerConfig,
        tokenizer: Tokenizer,
        keys: Mapping[str, Any],
        documents: bool,
    ) -> None:
        if unknown := sorted(keys.keys() - set(READING_KEYS)):
            raise UserError(f"{unknown[0]} does not say how rows are read: use {', '.join(READING_KEYS)}.")
        path = fspath(source) if isinstance(source, str | PathLike) else None
        self._data = DataConfig(source="files", path=path or "the list", **keys)
        self._model, self._tokenizer, self._documents = model, tokenizer, documents
        self._encoders: dict[str, Encoder] = {}
        self._left_out: set[str] = set()
        self._rows = [] if isinstance(source, str | PathLike) else list(source)
        if not all(isinstance(row, Mapping) for row in self._rows):
            raise UserError('a row is a dictionary, such as {"prompt": "...", "completion": "..."}.')
        found = [] if path is None else find_files(path, cache_root(None))[0]
        self._files, splits = without_other_splits(found)
        if splits:
            raise UserError(f"{path} holds several splits of a dataset. Give the folder of one.")

    def __iter__(self) -> Iterator[EncodedRow]:
        """Every row, in order. One that has no reply is an error."""
        fields, count = None, 0
        for record in self._records():
            if isinstance(record, WholeRow):
                count += 1
                yield self._encode(record, fields)
                continue
            if fields:  # its file has ended
                fields.check_guess()
            fields = record
        if not count:
            raise UserError(f"{self._data.path} has no rows. Check the path and the fields.")

    def _records(self) -> Iterator[WholeRow | Fields | None]:
        """Each table's fields, its rows, and None. A text file is one row, with no fields."""
        given = read_mappings("the list", "row", enumerate(self._rows, 1), self._data, whole=True)
        alone = len(self._files) == 1
        readers: dict[str, Iterable[Record]] = {
            str(path): read_files([path], [], self._data, alone, whole=True) for path in self._files
        }
        for name, records in (readers or {"the list": given}).items():
            used, reason = False, "no rows"
            for record in records:
                if isinstance(record, Skip):  # a blank line or a title, or else the whole file
                    reason = record.reason
                    continue
                used = True
                yield _file_row(name, record) if isinstance(record, Document) else record
            yield None
            if not used and name not in self._left_out and self._files:
                self._left_out.add(name)
                log.warning(f"left out {name}: {reason}")

    def _encode(self, row: WholeRow, fields: Fields | None) -> EncodedRow:
        try:
            self._require_reply(fields)
            examples = [self._example(record) for record in row.records]
            if not any(examples):
                reason = row.records[0].reason if isinstance(row.records[0], Skip) else "empty text"
                raise UserError(f"there is no reply ({reason}). Add one, or remove the row.")
        except UserError as error:
            raise UserError(f"{row.place}: {error}") from error
        listed = len(examples) > 1
        if fields and fields.prompt:
            value = row.values.get(fields.text)
            listed |= fold(fields.text) in LIST_NAMES or (isinstance(value, list) and not is_reply(value))
        return EncodedRow(row.place, row.values, examples, listed)

    def _require_reply(self, fields: Fields | None) -> None:
        """Refuses a file of prompts alone, which the readers take for plain documents."""
        name = fields.text if fields else "text"
        if self._data.text_field or (fields and fields.kind != "text"):
            return
        if not self._documents or fold(name) in _PROMPT_NAMES:
            raise UserError(
                f"there is no reply, only {name!r}. Add the replies, or name their field with "
                "data.prompt_field and data.completion_field. For plain documents, set data.text_field."
            )

    def _example(self, record: Document | Skip) -> Example | None:
        if isinstance(record, Skip) or not (body := b"".join(record.chunks)):
            return None
        if record.kind not in self._encoders:
            model, tokenizer, name = self._model, self._tokenizer, self._data.source
            eos_id = find_eos(tokenizer, None) if model.eos_id is None else model.eos_id
            encoding = choose_encoding(self._data, {name: record.kind}, tokenizer, eos_id, model)
            self._encoders[record.kind] = encoding.encoders[name]
        ids, scored = self._encoders[record.kind].encode_alone(record.prompt, body)
        ids = ids.astype(np.int64)
        return Example(ids[:-1], np.where(scored[1:], ids[1:], IGNORE)) if scored[1:].any() else None


def _file_row(name: str, document: Document) -> WholeRow:
    """A text file as a row that says which file it was."""
    text = b"".join(document.chunks)
    return WholeRow(name, {"file": name, "text": text.decode()}, [Document([text])])
