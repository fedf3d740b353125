"""The data of runs of version 2 or earlier, which keep the text and the rules that they began with.

Their split joins only exact copies, they read a folder's test files, their pairs skip the chat template and
see each other, a token may span the end of a prompt, and their prompts get free bits.
"""

import hashlib
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from freetf.data.cache import cache_root, digest, read_note, using_entry
from freetf.data.config import BUILT_IN_TOKENIZERS, DataConfig, SourceConfig
from freetf.data.documents import (
    CHANGED,
    INDEX,
    NOUNS,
    Origin,
    Segment,
    TextStore,
    cached_store,
    load_store,
    with_all_splits,
)
from freetf.data.encoding import Encoder, Encoding, Piece
from freetf.data.readers import open_source
from freetf.data.readers.fields import GuessError
from freetf.data.split import (
    SourceSplit,
    cached_ranges,
    documents_digest,
    find_keys,
    leave_out,
    split_source,
    without_trained,
)
from freetf.data.tokenizer import encode_text, find_eos, read_tokenizer_file, split_at_join, tokenizer_digest
from freetf.data.windows import IGNORE, Batch, Collator, Row
from freetf.errors import UserError
from freetf.legacy.cache import V1File, read_v1_note, v1_path
from freetf.legacy.readers import UncheckedChatTemplate, changes_in_reading, earlier_signature
from freetf.model.config import FreeTransformerConfig

log = logging.getLogger(__name__)

_V2_READERS = 4  # the revision of the readers in version 2
_PROBE_TOKENS = 1 << 14
_NEW_RUN = "choose another run_dir; init_from starts a new run from this one's weights."


def has_v2_rules(stored: Mapping[str, str]) -> bool:
    """Whether a fingerprint is that of a run of version 2 or earlier."""
    return "documents" in stored and "rules" not in stored


def split_corpus(
    config: DataConfig, trained: Collection[int], documents: str, required: bool
) -> dict[str, SourceSplit]:
    """Each source's split, which leaves out of training only that source's exact copies of held-out text."""

    def load_validation(name: str, source: SourceConfig, root: Path) -> TextStore:
        return _v2_store(name, source, root) or load_store(name, source, root)

    sources = {}
    stores = stores_of_run(config, documents, required)
    for (name, source), store in zip(config.parts().items(), stores, strict=True):
        sides = without_trained(name, split_source(name, source, store, False, load_validation), trained)
        sources[name] = leave_out(name, sides, _exact_copies(sides))
    return sources


def _exact_copies(sides: SourceSplit) -> list[list[int]]:
    store, other = sides.store, sides.validation.store
    if other is store:
        return sides.validation.held_out

    def ranges() -> list[list[int]]:
        keys = {key for rows in other.text.index() for key in rows["hash"].tolist()}
        return [[start, end] for start, end, _ in find_keys(store, keys)]

    return cached_ranges(store, digest("copies", store.digest, other.digest), ranges)


def stored_tokenizer(config: DataConfig, stored: Mapping[str, str]) -> Tokenizer | None:
    """The tokenizer.json as it stands, without transformers' changes, if the run began with that."""
    if config.tokenizer in BUILT_IN_TOKENIZERS:
        return None
    tokenizer = read_tokenizer_file(config.tokenizer)[0]
    same = tokenizer_digest(tokenizer, find_eos(tokenizer, config.eos_token)) == stored.get("tokenizer")
    return tokenizer if same else None


def choose_encoding(
    config: DataConfig,
    kinds: Mapping[str, str],
    tokenizer: Tokenizer,
    eos_id: int,
    model: FreeTransformerConfig,
    stored: Mapping[str, str],
) -> Encoding:
    """The encoding in which only conversations get the template, and only a run that had a BOS gets one."""
    chat = None
    if "chat" in kinds.values():
        ends = [eos_id, *model.end_ids]
        chat = UncheckedChatTemplate(
            tokenizer, model.chat_template, model.chat_variables, ends, model.start_id
        )
    start_id = model.start_id if "start" in stored and model.start_id != eos_id else None
    encoders = {}
    for name, source in config.parts().items():
        template = chat if kinds[name] == "chat" else None
        encoders[name] = _V2Encoder(
            kinds[name], tokenizer, eos_id, start_id, template, bool(source.parse_markers)
        )
    return Encoding(tokenizer, eos_id, start_id, chat, encoders)


class _V2Encoder(Encoder):
    """An encoder in which a token may span a prompt's end, and then counts as the completion's."""

    def settings(self) -> list[object]:
        found = super().settings()
        return found[:-1] if self.kind in ("pair", "chat") else found  # without the rules' version

    def _ids_after_join(self, piece: Piece, prompt: list[int]) -> list[int]:
        texts = [piece.context, piece.text, piece.context + piece.text]
        context, apart, joined = encode_text(self._text_tokenizer, texts)
        kept, ids = split_at_join(self._text_tokenizer, context, apart, joined)
        if not (spanned := context[kept:]) or prompt[-len(spanned) :] != spanned:
            return apart
        del prompt[-len(spanned) :]
        return ids

    def _pair_ids(self, prompt: str, completion: str) -> tuple[list[int], int]:
        encoding = self._text_tokenizer.encode(prompt + completion, add_special_tokens=False)
        return encoding.ids, sum(end <= len(prompt) for _, end in encoding.offsets)


class V2Collator(Collator):
    """A collator that lets examples see each other, and gives plain prompts free bits."""

    def __call__(self, rows: Sequence[Row]) -> Batch:
        batch = super().__call__([row._replace(examples=False) for row in rows])
        scored = batch["targets"] != IGNORE
        batch["budgeted"] = scored | scored.new_tensor([[row.opens is None] for row in rows])
        return batch


def stores_of_run(config: DataConfig, documents: str, required: bool) -> list[TextStore]:
    """The stores with the digest `documents`, or else today's.

    If those documents are `required`, and a change in the readers may be why they are gone, that is an error.
    """
    root = cache_root(config.cache_dir)
    configs = {name: with_all_splits(source) for name, source in config.parts().items()}
    cached = [store for name, source in configs.items() if (store := _v2_store(name, source, root))]
    if documents_digest(cached) == documents:
        return cached
    choices, changes = [], []
    for name, source in configs.items():
        stores, change = _readings(name, source, root)
        choices.append(stores)
        changes += changes_in_reading(source, root) + ([change] if change else [])
    told = " ".join(dict.fromkeys(changes))
    for found in itertools.product(*choices):
        if documents_digest(found) == documents:
            old = [store for store in found if isinstance(store, _V1Store)]
            if told and any(store.origin.config.source != "stdlib" for store in old):
                log.warning(
                    f"this run began on text that an earlier version of freetf misread, and goes on with "
                    f"that text from the cache. {told} To read the files rightly, {_NEW_RUN}"
                )
            return list(found)
    if told and required:
        raise UserError(
            f"The data does not give the documents that this run began with. If it is unchanged, the cause "
            f"is that freetf now reads it differently, and {root} no longer holds the earlier text. {told} "
            f"Restore that cache, or {_NEW_RUN}"
        )
    return [load_store(name, source, root) for name, source in configs.items()]


def _readings(name: str, config: SourceConfig, root: Path) -> tuple[list[TextStore], str | None]:
    """The source's stores, today's first, and why today's may not be what earlier readers gave."""
    cached: list[TextStore] = [old] if (old := _v1_store(name, config, root)) else []
    if cached and config.source == "stdlib":  # Its reader has not changed.
        return cached, None
    # A hub dataset is fetched once, so only its first rows are looked at again.
    probing = bool(cached and config.hub_name and not cached_store(name, config, root))
    try:
        store = _load_with_usual_field(
            name, replace(config, max_tokens=_PROBE_TOKENS) if probing else config, root
        )
    except GuessError as error:
        return cached, f"A field is no longer taken for the text while other text goes unread: {error}"
    except UserError as error:
        if changes_in_reading(config, root):
            return cached, str(error)
        if not cached:
            raise
        log.warning(f"the text of {name} that an earlier version cached could not be checked: {error}")
        return cached, None
    stores = cached if probing else [store, *(old for old in cached if old.digest != store.digest)]
    if store.kind != ("pair" if config.pairs else "text"):
        return (
            stores,
            f"Earlier versions took a field of {NOUNS[store.kind]}s for text, or missed their flags.",
        )
    used = " ".join(store.fields.used).casefold() if store.fields else ""
    if (config.prompt_field or "").casefold() == "instruction" and "'input'" in used:
        return stores, "The field 'input' was left out, and is now part of the prompt."
    return stores, None


def _load_with_usual_field(name: str, config: SourceConfig, root: Path) -> TextStore:
    """Today's store. A field such as `text` is taken even if others hold more, as it then was."""
    try:
        return load_store(name, config, root)
    except GuessError as error:
        if not error.usual_name:
            raise
        return load_store(name, replace(config, text_field=error.usual_name), root)


def _v2_store(name: str, config: SourceConfig, root: Path) -> TextStore | None:
    """What the readers of version 2 made of the same files, if the cache has it."""
    origin = Origin.of(name, config, root)
    note = origin.note(open_source(config, root, _V2_READERS).signature)
    with using_entry(note, origin.withheld):
        return (facts := read_note(note)) and _V2Store.from_note(origin, facts)


def _v1_store(name: str, config: SourceConfig, root: Path) -> TextStore | None:
    """What the readers of version 1 made of the same files, if the cache has it."""
    origin, stdlib = Origin.of(name, config, root), config.source == "stdlib"
    signature = open_source(config, root).signature if stdlib else earlier_signature(config, root)
    with using_entry(note := origin.note(signature), origin.withheld):
        if not (facts := read_v1_note(v1_path(note))):
            return None
    whole = _V1Segment.from_note(v1_path(root / "text" / facts["digest"]), facts)
    kind = "pair" if config.pairs else "text"
    return _V1Store(origin, [whole], whole.digest, whole.documents, whole.size, facts["skips"], kind=kind)


class _V2Store(TextStore):
    """A store whose segments have keys that today's readers do not give."""

    def _read_again(self) -> Sequence[Segment]:
        name, config, root = self.origin.name, self.origin.config, self.origin.root
        store = _load_with_usual_field(
            name, replace(config, hub_revision=self.revision or config.hub_revision), root
        )
        if store.digest != self.digest:
            raise UserError(CHANGED)
        return store.text.segments


class _V1Store(_V2Store):
    """A store of one segment without checksums."""

    def _is_whole(self) -> bool:
        """Reads all of the text, since damage would pass unseen into what is built from it."""
        text, index = self.segments[0].file("text"), self.segments[0].file("index")
        if not (text.exists() and index.exists()):
            return False
        everything = hashlib.sha256()
        with text.path.open("rb") as texts, index.path.open("rb") as rows:
            while row := rows.read(INDEX.itemsize):
                content, end = hashlib.sha256(), np.frombuffer(row, INDEX)["end"].item()
                while chunk := texts.read(max(0, min(end - texts.tell(), 1 << 20))):
                    content.update(chunk)
                everything.update(row + content.digest())
        return everything.hexdigest()[:16] == self.digest


class _V1Segment(Segment):
    def file(self, name: str) -> V1File:
        return V1File(*super().file(name))
