"""Examples one by one, encoded as training encodes them: those of a user's rows, and those of a batch."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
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
_LIST = "the list"  # in messages, for rows that come from no file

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
    unless `text_field` is set. By default a model has documents if it has no chat template.
    """

    def __init__(
        self,
        source: RowSource,
        model: FreeTransformerConfig,
        tokenizer: Tokenizer,
        keys: Mapping[str, Any],
        documents: bool | None = None,
    ) -> None:
        if unknown := sorted(keys.keys() - set(READING_KEYS)):
            raise UserError(f"{unknown[0]} does not say how rows are read: use {', '.join(READING_KEYS)}.")
        path = fspath(source) if isinstance(source, str | PathLike) else _LIST
        self._data = DataConfig(source="files", path=path, **keys)
        self._model, self._tokenizer = model, tokenizer
        self._documents = not model.chat_template if documents is None else documents
        self._encoders: dict[str, Encoder] = {}
        self._readers = _readers(source, self._data)

    def __iter__(self) -> Iterator[EncodedRow]:
        """Every row, in order. One that has no reply is an error."""
        for name, read in list(self._readers.items()):
            fields, used, reason = None, False, "only a header"
            for found in read():
                record = _file_row(name, found) if isinstance(found, Document) else found
                if isinstance(record, Fields):
                    fields = record
                elif isinstance(record, Skip):  # a blank line or a title, or else the whole file
                    reason = record.reason
                else:
                    used = True
                    yield self._encode(record, fields)
            if fields:
                fields.check_guess()
            if not used:
                if len(self._readers) == 1:
                    raise UserError(
                        f"{self._data.path} has no rows ({reason}). Check the path and the fields."
                    )
                del self._readers[name]  # A later pass might find its own output in this file.
                log.warning(f"left out {name}: {reason}")

    def _encode(self, row: WholeRow, fields: Fields | None) -> EncodedRow:
        try:
            self._require_reply(fields)
            examples = [self._example(record) for record in row.records]
            if not any(examples):
                reason = row.records[0].reason if isinstance(row.records[0], Skip) else "empty text"
                raise UserError(f"there is no reply to score ({reason}). Complete or remove the row.")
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
        ids, scored = self._encoder(record.kind).encode_alone(record.prompt, body)
        ids = ids.astype(np.int64)
        return Example(ids[:-1], np.where(scored[1:], ids[1:], IGNORE)) if scored[1:].any() else None

    def _encoder(self, kind: str) -> Encoder:
        if kind not in self._encoders:
            model, tokenizer, name = self._model, self._tokenizer, self._data.source
            eos_id = find_eos(tokenizer, None) if model.eos_id is None else model.eos_id
            encoder = choose_encoding(self._data, {name: kind}, tokenizer, eos_id, model).encoders[name]
            if (
                kind == "pair" and encoder.rendered
            ):  # In training, the other sources decided its first marker.
                encoder = replace(encoder, start_id=model.bos_id)
            self._encoders[kind] = encoder
        return self._encoders[kind]


def _readers(source: RowSource, data: DataConfig) -> dict[str, Callable[[], Iterator[Record]]]:
    """For each file, or for the list of rows, its name and the function that reads its records."""
    if isinstance(source, str | PathLike):
        files, splits = without_other_splits(find_files(fspath(source), cache_root(None))[0])
        if splits:
            raise UserError(f"{source} holds several splits of a dataset. Give the folder of one.")
        return {str(file): partial(read_files, [file], [], data, len(files) == 1, True) for file in files}
    rows = list(source)
    if not all(isinstance(row, Mapping) for row in rows):
        raise UserError('give a list of dictionaries, such as [{"prompt": "...", "completion": "..."}].')
    return {_LIST: lambda: read_mappings(_LIST, "row", enumerate(rows, 1), data, whole=True)}


def _file_row(name: str, document: Document) -> WholeRow | Skip:
    """A text file as a row that says which file it was."""
    if not (text := b"".join(document.chunks)):
        return Skip("empty file")
    return WholeRow(name, {"file": name, "text": text.decode()}, [Document([text])])
