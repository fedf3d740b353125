"""`prepare` turns a data config into a corpus of batches, by way of the cache."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from tokenizers import Tokenizer

from freetf.data.cache import cache_root, digest, read_note, recording_entries
from freetf.data.chat import ChatTemplate
from freetf.data.config import DataConfig, SourceConfig
from freetf.data.documents import NOUNS, FieldUse, TextStore, describe_skips, title_of
from freetf.data.encoding import Examples
from freetf.data.held_out import Sides, split_fingerprint, split_sources, whole_sources
from freetf.data.inventory import Lease, note_corpus, preparing
from freetf.data.order import SampleOrder, spread
from freetf.data.permissions import as_private_as, withhold
from freetf.data.readers.fields import listed
from freetf.data.shards import MANIFEST, Shards, TokenStream
from freetf.data.split import Part, has_prompts
from freetf.data.synthetic import SyntheticCorpus
from freetf.data.tokenizer import choose_tokenizer, find_eos, token_bytes, tokenizer_digest
from freetf.data.windows import (
    Batch,
    Collator,
    PackedWindows,
    PairWindows,
    WindowBatches,
    WindowIndex,
    Windows,
    longest_example,
    read_row,
)
from freetf.errors import UserError
from freetf.legacy.data import RULES_VERSION, began_earlier
from freetf.model.config import FreeTransformerConfig

_SAMPLE_TOKENS = 1 << 16
_SAMPLE_PARTS = 6
_END_CHARS = 48


def describe_fields(use: FieldUse, pairs: bool) -> list[str]:
    lines = [f"  fields: {used}" for used in use.used] or ["  fields: none, as each file is one document"]
    if unread := sum(use.unread.values()):
        share = unread / (unread + use.read)
        lines.append(f"  not read: {listed(use.unread)}, with {max(share, 0.01):.0%} of the text")
        lines[-1] += "; data.prompt_field may list several fields, with commas" if pairs else ""
    if use.unknown:
        lines.append("  unknown keys: " + ", ".join(repr(name[:40]) for name in use.unknown))
    return lines


def describe_tally(streams: Iterable[TokenStream]) -> list[str]:
    """What the chat template did to the conversations of these streams, as `ChatTemplate.tally` has it."""
    tallies = (Counter(read_note(stream.folder / MANIFEST).get("tally")) for stream in streams)
    return [f"  {what}: {count:,}" for what, count in sorted(sum(tallies, Counter[str]()).items())]


def first_document(stream: TokenStream) -> tuple[list[int], list[int]]:
    """Its ids, and the positions at which scoring goes on and off in turn."""
    stop = min(len(stream), _SAMPLE_TOKENS)
    ids, scored = stream.ids(0, stop), ~stream.is_prompt(0, stop)
    scored[0] = False
    ends = np.flatnonzero((stream.opens(0, stop) if stream.marked else ids == stream.eos_id)[1:])
    end = int(ends[0]) + (1 if stream.marked else 2) if len(ends) else stop
    return ids[:end].tolist(), np.flatnonzero(np.diff(scored[:end], prepend=False)).tolist()


def describe_sample(stream: TokenStream, tokenizer: Tokenizer) -> str:
    """The first document, decoded from the tokens that the model will see."""
    ids, edges = first_document(stream)
    cuts = [0, *edges, len(ids)][: _SAMPLE_PARTS + 1]
    texts = [tokenizer.decode(ids[:cut], skip_special_tokens=False) for cut in cuts]
    parts = [_excerpt(text[len(before) :]) for before, text in itertools.pairwise(texts)]
    parts = [f"scored: {part}" if i % 2 else part for i, part in enumerate(parts)]
    return "  sample: " + ", then ".join(parts + ["more"] * (cuts[-1] < len(ids)))


def describe_markers(stream: TokenStream, tokenizer: Tokenizer) -> list[str]:
    """A notice if the first documents have markers written out, as a rendered conversation has."""
    text = tokenizer.decode(stream.ids(0, min(len(stream), _SAMPLE_TOKENS)).tolist())
    special = (token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special)
    if not (found := [name for name in special if name in text]):
        return []
    return [f"  read as plain text: {listed(found)}; set data.parse_markers=true to read them as markers"]


def _excerpt(text: str) -> str:
    """Quoted, so that white space shows and control characters do nothing."""
    return repr(text) if len(text) <= 3 * _END_CHARS else f"{text[:_END_CHARS]!r} ... {text[-_END_CHARS:]!r}"


_LEAST_WINDOWS = 8  # of examples in a validation: fewer give no standard error, and each may hold just one
_WINDOW_STEP = 32  # A window that is fitted to the data grows in such steps.


class Corpus(Protocol):
    """Prepared data. It pickles without its tokens, for loader workers."""

    tokenizer: Tokenizer
    eos_id: int | None
    seq_len: int  # the config's, or more if `max_seq_len` let it grow
    chat: ChatTemplate | None  # that of its conversations, if it has any
    sample_prompt: str  # a short prompt that suits the data
    sample_ids: list[int] | None  # the prompt's ids as in training; None for plain text
    train_tokens: int | None  # in one pass over every source; None if endless
    train_windows: int | None  # likewise
    source_windows: dict[str, int]  # of each source that has an end
    weights: dict[str, float]  # of the sources, summing to 1
    fingerprint: dict[str, str]  # digests of all that decides the batches, but for the seed

    def describe(self) -> str:
        """A few lines for the user."""

    def kept_in(self, config: FreeTransformerConfig) -> FreeTransformerConfig:
        """The config of a model that is trained on this data, and so must be prompted as it is."""

    def require_batch(self, batch_size: int) -> None:
        """Raise a UserError if there are fewer than `batch_size` training windows."""

    def carry_on(self, shifts: Mapping[str, Sequence[int]]) -> None:
        """Lets the named sources go on from where another mixture left them; see `SampleOrder.shifts`."""

    def train_batch(self, indices: Sequence[int], seed: int) -> Batch:
        """The samples with these global indices; each depends on its index and the seed alone."""

    def validation(self, max_tokens: int | None = None, stride: int | None = None) -> dict[str, Windows]:
        """Each source's held-out windows, which score every target once.

        `max_tokens` keeps an evenly spread subset of each source's windows, at least one, or eight of
        examples. With a `stride` below seq_len the windows overlap, and the overlap is not scored again.
        """

    def validation_text(self) -> Iterator[str]:
        """The held-out documents, source by source; a pair is its prompt and completion joined."""


def prepare(
    config: DataConfig,
    *,
    tokenizer: Tokenizer | None = None,
    eos_id: int | None = None,
    split: str = "val",
    training: bool = True,
    model: FreeTransformerConfig | None = None,
    begun: Mapping[str, str] | None = None,
) -> Corpus:
    """Read, split and tokenize whatever the cache lacks. Any number of processes may call this at once.

    A given `tokenizer` replaces the config's. With split="all", everything is validation data.
    Without `training`, only the held-out part is tokenized. `begun` is the fingerprint of a run that has
    made steps on this data, and keeps the text, the split and the markers that it began with. The `model`
    to be fed brings the start marker and the chat template.
    """
    if split not in ("val", "all"):
        raise UserError(f"The split must be val or all, not {split}.")
    if config.source == "synthetic":
        return SyntheticCorpus(tokenizer, config.task, began_earlier(begun))
    root = cache_root(config.cache_dir)
    with preparing(root), recording_entries() as entries:
        with as_private_as(config) as withheld:
            parts = whole_sources(config) if split == "all" else split_sources(config, begun, training)
            corpus = _tokenize(config, parts, tokenizer, eos_id, training, model, begun)
        texts = [part.store.text for sides in parts.values() for part in sides if part]
        withhold((segment.folder for text in texts for segment in text.segments), withheld)
        withhold((root / f"{entry}{suffix}" for entry in entries for suffix in ("", ".json")), withheld)
        title = " + ".join(map(title_of, config.absolute().parts().values()))
        corpus.lease = note_corpus(root, title, corpus.fingerprint, entries)
    return corpus


def _tokenize(
    config: DataConfig,
    parts: Mapping[str, Sides],
    tokenizer: Tokenizer | None,
    eos_id: int | None,
    training: bool,
    model: FreeTransformerConfig | None,
    begun: Mapping[str, str] | None,
) -> "_TextCorpus":
    root, configs = cache_root(config.cache_dir), config.parts()
    total = sum(part.weight for part in config.sources.values())
    weights = {name: config.sources[name].weight / total if total else 1.0 for name in configs}
    if tokenizer is None:
        samples = [train or held_out for train, held_out in parts.values()]
        tokenizer = choose_tokenizer(config, samples, list(weights.values()), root, begun)
    if eos_id is None:
        eos_id = find_eos(tokenizer, config.eos_token)
    elif eos_id < 0 or tokenizer.id_to_token(eos_id) is None:
        raise UserError(f"The end-of-text id {eos_id} is not in the tokenizer's vocabulary.")

    model, earlier = model or FreeTransformerConfig(), began_earlier(begun)
    templated = {name for name, sides in parts.items() if sides.store.kind == "chat"}
    if (templated or model.chat_template) and not earlier:  # A chat model gets pairs as its turns.
        templated |= {n for n, s in parts.items() if s.store.kind == "pair" and not configs[n].parse_markers}
    chat = None
    if templated:
        ends = [eos_id, *model.end_ids]
        chat = ChatTemplate(
            tokenizer, model.chat_template, model.chat_variables, ends, model.start_id, checked=not earlier
        )
    start_id = model.start_id if not earlier or "start" in (begun or ()) else None
    start_id = None if start_id == eos_id else start_id  # Then it stands before each document anyway.
    shards = _ShardCache(
        root, tokenizer, eos_id, start_id, tokenizer_digest(tokenizer, eos_id), chat, earlier
    )
    plain = {name: sides.store.kind for name, sides in parts.items() if name not in templated}
    rendered_pairs = {name for name, kind in plain.items() if kind == "pair" and configs[name].parse_markers}
    # Prompts get the marker that stands between the other documents, so rendered pairs get it too.
    opened = (
        not earlier and start_id is None and {plain[n] for n in plain.keys() - rendered_pairs} - {"labelled"}
    )
    sources = {}
    for name, (train, held_out) in parts.items():
        source, template = configs[name], chat if name in templated else None
        cache = replace(shards, start_id=eos_id) if opened and name in rendered_pairs else shards
        load = partial(cache.load, rendered=bool(source.parse_markers), chat=template)
        stream = load(f"Tokenizing {name}", train, source.max_tokens) if train and training else None
        validation = load(f"Tokenizing {name}, held out", held_out, None if train else source.max_tokens)
        sources[name] = _Source(source, train, held_out, template, stream, validation)
    corpus = _TextCorpus(config, sources, weights, shards)
    corpus.fingerprint |= split_fingerprint(config, parts)
    if begun and "trained" in begun:
        corpus.fingerprint["trained"] = begun["trained"]
    return corpus


def _fitted_window(config: DataConfig, streams: Iterable[TokenStream | None]) -> int:
    """`seq_len`, or as much more as the longest example needs and `max_seq_len` allows."""
    if config.max_seq_len is None:
        return config.seq_len
    longest = max((longest_example(stream) for stream in streams if stream and stream.pairs), default=0)
    if longest <= config.seq_len:
        return config.seq_len
    return max(config.seq_len, min(-(-longest // _WINDOW_STEP) * _WINDOW_STEP, config.max_seq_len))


@dataclass
class _ShardCache:
    root: Path
    tokenizer: Tokenizer
    eos_id: int
    start_id: int | None
    digest: str
    chat: ChatTemplate | None
    earlier: bool

    def load(
        self, title: str, part: Part, budget: int | None, rendered: bool, chat: ChatTemplate | None
    ) -> TokenStream:
        kind = part.store.kind
        more: list[object] = [] if self.start_id is None else [self.start_id]
        if rendered or chat or kind not in ("text", "pair"):
            more += [kind, rendered, chat.digest if chat else None]
        if kind in ("pair", "chat") and not self.earlier:
            more.append(RULES_VERSION)
        folder = self.root / "shards" / digest(part.digest, self.digest, kind == "pair", budget, *more)
        shards = Shards(
            folder, part, self.tokenizer, self.eos_id, budget, self.start_id, chat, rendered, self.earlier
        )
        return shards.open(title)


def _windows(stream: TokenStream, seq_len: int, stride: int | None, pad: bool) -> WindowIndex:
    if stream.pairs:
        return PairWindows(stream, seq_len, stride or max(1, seq_len // 2))
    return PackedWindows(stream, seq_len, stride or seq_len, pad)


@dataclass
class _Source:
    config: SourceConfig
    kept: Part | None  # for training
    held_out: Part
    chat: ChatTemplate | None  # if its documents go through one
    stream: TokenStream | None  # for training
    validation: TokenStream
    train: WindowIndex | None = None

    @property
    def store(self) -> TextStore:
        return (self.kept or self.held_out).store

    def describe(self, seq_len: int, tokenizer: Tokenizer) -> str:
        store = self.store
        kind = NOUNS[store.kind]
        lines = [
            f"{store.documents:,} {kind}{'s' * (store.documents != 1)}, {store.size:,} bytes"
            + describe_skips(store.skips),
            *(describe_fields(store.fields, store.kind == "pair") if store.fields else ()),
        ]
        if store.revision:
            lines.append(f"  revision: {store.revision}")
        if self.train is not None:
            lines.append(f"  training: {len(self.train.stream) - 1:,} tokens in {len(self.train):,} windows")
            if self.config.max_tokens is not None:
                lines[-1] += f" (max_tokens is {self.config.max_tokens:,})"
        lines.append(f"  validation: {len(self.validation) - 1:,} tokens, {self.held_out.size:,} bytes")
        if (own := self.held_out.store) is not store:
            lines[-1] += f", from {self.config.val_path or self.config.val_split}{describe_skips(own.skips)}"
        held_out = len(self.held_out.held_out) if own is store else 0
        if self.kept and (copies := len(self.kept.held_out) - held_out):
            likeness = "a prompt or their text" if has_prompts(store) else "their text"
            lines.append(
                f"  left out of training: {copies:,} {kind}s that share {likeness} with held-out data"
            )
        sides = self.train, _windows(self.validation, seq_len, None, pad=True)
        if long := sum(windows.long_pairs for windows in sides if isinstance(windows, PairWindows)):
            part = "reply" if store.kind == "chat" else "completion"
            lines.append(
                f"  {kind}s longer than data.seq_len={seq_len}: {long:,}; "
                f"all of each {part} is scored, with as much before it as fits"
            )
        stream = self.validation if self.train is None else self.train.stream
        if self.chat:
            lines.append(f"  chat template: {self.chat.describe()}")
            lines += describe_tally(filter(None, [self.validation, self.stream]))
        elif store.kind in ("text", "pair") and not self.config.parse_markers:
            lines += describe_markers(stream, tokenizer)
        return "\n".join([*lines, describe_sample(stream, tokenizer)])

    def prompt_ids(self) -> list[int] | None:
        """What precedes the first reply that is held out, or else a few ids; None for plain text."""
        if self.store.kind == "text":
            return None
        ids, edges = first_document(self.validation)
        return ids[: edges[0] if edges and edges[0] > 1 else min(8, len(ids) - 1)]

    def prompt(self) -> str:
        """A held-out prompt, or the first words of a held-out document."""
        if self.config.source == "stdlib":
            return "def main("
        return self.held_out.opening() if self.validation.opening is None else self.validation.opening


class _TextCorpus:
    def __init__(
        self,
        config: DataConfig,
        sources: dict[str, _Source],
        weights: dict[str, float],
        shards: _ShardCache,
    ) -> None:
        earlier = shards.earlier
        streams = (stream for source in sources.values() for stream in (source.stream, source.validation))
        self.seq_len = config.seq_len if earlier else _fitted_window(config, streams)
        self._grown = self.seq_len > config.seq_len
        for source in sources.values():
            if source.stream is not None:
                source.train = _windows(source.stream, self.seq_len, None, pad=False)
        self.tokenizer = shards.tokenizer
        self.eos_id: int | None = shards.eos_id
        self.weights = weights
        self.chat = shards.chat
        largest = sources[max(weights, key=weights.__getitem__)]
        ids = self.sample_ids = largest.prompt_ids()
        plain_pairs = largest.store.kind == "pair" and not largest.validation.marked
        self.sample_prompt = (
            largest.prompt() if ids is None or plain_pairs else self.tokenizer.decode(ids, False)
        )
        self._sources = sources
        self.lease = Lease()
        self._train = [source.train for source in sources.values() if source.train is not None]
        self.train_tokens: int | None = sum(len(windows.stream) - 1 for windows in self._train)
        self.train_windows: int | None = sum(map(len, self._train))
        self.source_windows = {name: len(source.train) for name, source in sources.items() if source.train}
        sizes = np.array(token_bytes(self.tokenizer), dtype=np.int32)
        sizes[shards.eos_id] = 0
        self._collate = Collator(
            self.seq_len, sizes, shards.eos_id, config.mask_documents, shards.start_id, earlier
        )
        self._order = SampleOrder([len(s.train or ()) for s in sources.values()], list(weights.values()))
        self.fingerprint = {
            "tokenizer": shards.digest,
            "windows": digest(self.seq_len, config.mask_documents),
            "weights": digest([round(weight, 12) for weight in weights.values()]),
        }
        if not earlier:
            self.fingerprint["rules"] = RULES_VERSION
        if shards.start_id is not None:
            self.fingerprint["start"] = str(shards.start_id)
        if shards.chat is not None:
            self.fingerprint["template"] = shards.chat.digest
        if any(parsed := [bool(source.config.parse_markers) for source in sources.values()]):
            self.fingerprint["parse_markers"] = digest(parsed)

    def describe(self) -> str:
        lines = [
            f"{name}: {source.describe(self.seq_len, self.tokenizer)}"
            for name, source in self._sources.items()
        ]
        if len(lines) > 1:
            lines.append("mixture: " + ", ".join(f"{name} {w:.1%}" for name, w in self.weights.items()))
        if self._grown:
            lines.append(
                f"windows: {self.seq_len:,} tokens, for the longest example; data.seq_len sets others"
            )
        return "\n".join([*lines, f"vocabulary: {self.tokenizer.get_vocab_size():,} tokens"])

    def kept_in(self, config: FreeTransformerConfig) -> FreeTransformerConfig:
        sources, start_id = self._sources.values(), self._collate.start_id
        plain = [source for source in sources if source.chat is None]
        if any(not source.validation.marked for source in plain):
            config = replace(config, bos_id=self.eos_id if start_id is None else start_id, chat_prompts=False)
        elif any(source.store.kind == "pair" for source in plain):  # rendered, so with no marker in between
            config = replace(config, bos_id=start_id, chat_prompts=False)
        if any(source.chat and source.store.kind == "pair" for source in sources):
            config = replace(config, chat_prompts=True)
        return self.chat.kept_in(config) if self.chat else config

    def require_batch(self, batch_size: int) -> None:
        seq_len = self.seq_len
        count = sum(
            len(windows) if windows.stream.pairs or len(windows.stream) > seq_len else 0
            for windows in self._train
        )
        if count < batch_size:
            raise UserError(
                f"The data is too small for one batch: its {self.train_tokens:,} training tokens fill "
                f"{count:,} windows of {seq_len}, and a batch takes {batch_size:,}. "
                "Add data, or lower train.batch_size or data.seq_len."
            )

    def carry_on(self, shifts: Mapping[str, Sequence[int]]) -> None:
        self._order.shifts = [shifts.get(name, (number, 0)) for number, name in enumerate(self.weights)]

    def train_batch(self, indices: Sequence[int], seed: int) -> Batch:
        if not self._train:
            raise UserError("This corpus was prepared for validation only: it has no training data.")
        places = (self._order(int(index), seed) for index in indices)
        return self._collate([read_row(self._train[source], window) for source, window in places])

    def validation(self, max_tokens: int | None = None, stride: int | None = None) -> dict[str, Windows]:
        seq_len = self.seq_len
        if stride is not None and not 1 <= stride <= seq_len:
            raise UserError(f"The stride must be from 1 to data.seq_len={seq_len}, not {stride}.")
        batches: dict[str, Windows] = {}
        for name, source in self._sources.items():
            windows = _windows(source.validation, seq_len, stride, pad=True)
            chosen = None
            if max_tokens is not None and max_tokens < len(source.validation) - 1:
                step = seq_len if windows.stream.pairs else stride or seq_len
                least = _LEAST_WINDOWS if windows.stream.pairs and not self._collate.earlier else 1
                chosen = spread(len(windows), max(least, max_tokens // step))
            batches[name] = WindowBatches(windows, self._collate, chosen)
        return batches

    def validation_text(self) -> Iterator[str]:
        for source in self._sources.values():
            store = source.held_out.store
            examples = Examples(store.kind, self.tokenizer, self._collate.eos_id, None, source.chat)
            for span in source.held_out.spans():
                stored = store.text.read(span.start, span.end)
                if store.kind in ("text", "pair"):
                    yield stored.decode()
                else:
                    yield self.tokenizer.decode(examples.encode(stored)[0], store.kind == "ids")
