"""`prepare` turns a data config into a corpus of batches, by way of the cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from tokenizers import Tokenizer

from freetf.data.batch import Batch, Collator, Windows
from freetf.data.cache_folder import cache_root, digest, recording_entries
from freetf.data.chat import ChatTemplate
from freetf.data.config import DataConfig, SourceConfig
from freetf.data.examples import Examples
from freetf.data.order import SampleOrder, spread
from freetf.data.reading import NOUNS
from freetf.data.resuming import documents_digest, stores_of_run
from freetf.data.shards import TokenStream
from freetf.data.split import Part, load_split
from freetf.data.store import TextStore, describe_skips, load_store, title_of
from freetf.data.summary import describe_fields, describe_markers, describe_sample, first_document
from freetf.data.synthetic import SyntheticCorpus
from freetf.data.tokenizer import choose_tokenizer, find_eos, token_bytes, tokenizer_digest
from freetf.data.tokenizing import Shards
from freetf.data.uses import Lease, note_corpus, preparing
from freetf.data.validation import load_validation
from freetf.data.windows import PackedWindows, PairWindows, WindowBatches, WindowIndex, read_row
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig


class Corpus(Protocol):
    """Prepared data. It pickles without its tokens, for loader workers."""

    tokenizer: Tokenizer
    eos_id: int | None
    chat: ChatTemplate | None  # that of its conversations, if it has any
    sample_prompt: str  # a short prompt that suits the data
    sample_ids: list[int] | None  # the prompt's, if it has markers that its text would not give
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

        `max_tokens` keeps an evenly spread subset of each source's windows, at least one. With a
        `stride` below seq_len the windows overlap, and the overlap is not scored again.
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
    made steps on this data, and keeps the text and the markers that it began with. The `model` to be fed
    brings the chat template, and decides `start_marker` unless that is given: whether documents begin
    with the marker that the tokenizer adds, if it has one.
    """
    if split not in ("val", "all"):
        raise UserError(f"The split must be val or all, not {split}.")
    if config.source == "synthetic":
        return SyntheticCorpus(tokenizer, config.task)
    root = cache_root(config.cache_dir)
    with preparing(root), recording_entries() as entries:
        corpus = _prepare(config, root, tokenizer, eos_id, split, training, model, begun)
        title = " + ".join(map(title_of, config.absolute().sources.values() or [config.absolute()]))
        corpus.lease = note_corpus(root, title, corpus.fingerprint, entries)
    return corpus


def _prepare(
    config: DataConfig,
    root: Path,
    tokenizer: Tokenizer | None,
    eos_id: int | None,
    split: str,
    training: bool,
    model: FreeTransformerConfig | None,
    begun: Mapping[str, str] | None,
) -> "_TextCorpus":
    # Sorted, since a config file may come back from storage with its keys in another order.
    configs: dict[str, SourceConfig] = dict(sorted(config.sources.items())) or {config.source: config}
    total = sum(part.weight for part in config.sources.values())
    weights = {name: config.sources[name].weight / total if total else 1.0 for name in configs}

    if begun and "documents" in begun:
        stores = stores_of_run(configs, root, begun["documents"], required=training)
    else:
        stores = {name: load_store(name, source, root) for name, source in configs.items()}
    parts: dict[str, tuple[Part | None, Part]] = {}
    for name, store in stores.items():
        source = configs[name]
        if split == "all":
            parts[name] = None, Part(store, [[0, store.size]], is_validation=True)
        elif source.val_path or source.val_split:
            parts[name] = load_validation(name, source, store, root)
        else:
            parts[name] = load_split(store, source.val_fraction, root)
    if tokenizer is None:
        samples = [train or held_out for train, held_out in parts.values()]
        tokenizer = choose_tokenizer(config, samples, list(weights.values()), root)
    if eos_id is None:
        eos_id = find_eos(tokenizer, config.eos_token)
    elif eos_id < 0 or tokenizer.id_to_token(eos_id) is None:
        raise UserError(f"The end-of-text id {eos_id} is not in the tokenizer's vocabulary.")

    model = model or FreeTransformerConfig()
    chat = None
    if any(store.kind == "chat" for store in stores.values()):
        ends = [eos_id, *model.end_ids]
        chat = ChatTemplate(tokenizer, model.chat_template, model.chat_variables, ends, model.start_id)
    start_id = model.start_id if (not begun or "start" in begun) else None
    start_id = None if start_id == eos_id else start_id  # Then it stands before each document anyway.
    shards = _ShardCache(root, tokenizer, eos_id, start_id, tokenizer_digest(tokenizer, eos_id), chat)
    sources = {}
    for name, (train, held_out) in parts.items():
        rendered, budget = bool(configs[name].parse_markers), configs[name].max_tokens
        windows = None
        if train is not None and training:
            stream = shards.load(f"Tokenizing {name}", train, rendered, budget)
            windows = _windows(stream, config.seq_len, None, pad=False)
        stream = shards.load(f"Tokenizing {name}, held out", held_out, rendered, None if train else budget)
        sources[name] = _Source(configs[name], train, held_out, windows, stream)
    return _TextCorpus(config, sources, weights, shards)


@dataclass
class _ShardCache:
    root: Path
    tokenizer: Tokenizer
    eos_id: int
    start_id: int | None
    digest: str
    chat: ChatTemplate | None

    def load(self, title: str, part: Part, rendered: bool, budget: int | None) -> TokenStream:
        kind = part.store.kind
        more: list[object] = [] if self.start_id is None else [self.start_id]
        if rendered or kind not in ("text", "pair"):
            more += [kind, rendered, self.chat.digest if self.chat and kind == "chat" else None]
        folder = self.root / "shards" / digest(part.digest, self.digest, kind == "pair", budget, *more)
        shards = Shards(folder, part, self.tokenizer, self.eos_id, budget, self.start_id, self.chat, rendered)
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
    train: WindowIndex | None
    validation: TokenStream

    @property
    def store(self) -> TextStore:
        return (self.kept or self.held_out).store

    @property
    def split(self) -> list[object]:
        """What decides which text is held out, and which is trained on."""
        separate = [] if self.held_out.store is self.store else [self.held_out.store.digest]
        return [self.held_out.held_out, self.config.max_tokens, *separate]

    def describe(self, seq_len: int, tokenizer: Tokenizer, chat: ChatTemplate | None) -> str:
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
        if self.kept and (own := self.held_out.store) is not store:
            lines[-1] += f", from {self.config.val_path or self.config.val_split}{describe_skips(own.skips)}"
            if copies := len(self.kept.held_out):
                lines.append(f"  left out of training: {copies:,} copies of its {kind}s")
        sides = self.train, _windows(self.validation, seq_len, None, pad=True)
        if long := sum(windows.long_pairs for windows in sides if isinstance(windows, PairWindows)):
            part = "reply" if store.kind == "chat" else "completion"
            lines.append(
                f"  {kind}s longer than data.seq_len={seq_len}: {long:,}; "
                f"all of each {part} is scored, with as much before it as fits"
            )
        stream = self.validation if self.train is None else self.train.stream
        if chat and store.kind == "chat":
            lines.append(f"  chat template: {chat.describe(bool(store.fields and store.fields.tools))}")
        elif store.kind in ("text", "pair") and not self.config.parse_markers:
            lines += describe_markers(stream, tokenizer)
        return "\n".join([*lines, describe_sample(stream, tokenizer)])

    def prompt_ids(self) -> list[int] | None:
        """What precedes the first reply that is held out, or else a few ids; None for plain text."""
        if not self.validation.marked and self.held_out.store.kind != "ids":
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
        self, config: DataConfig, sources: dict[str, _Source], weights: dict[str, float], shards: _ShardCache
    ) -> None:
        self.tokenizer = shards.tokenizer
        self.eos_id: int | None = shards.eos_id
        self.weights = weights
        self.chat = shards.chat
        largest = sources[max(weights, key=weights.__getitem__)]
        ids = self.sample_ids = largest.prompt_ids()
        self.sample_prompt = largest.prompt() if ids is None else self.tokenizer.decode(ids, False)
        self._sources = sources
        self.lease = Lease()
        self._train = [source.train for source in sources.values() if source.train is not None]
        self.train_tokens: int | None = sum(len(windows.stream) - 1 for windows in self._train)
        self.train_windows: int | None = sum(map(len, self._train))
        self.source_windows = {name: len(source.train) for name, source in sources.items() if source.train}
        sizes = np.array(token_bytes(self.tokenizer), dtype=np.int32)
        sizes[shards.eos_id] = 0
        self._collate = Collator(config.seq_len, sizes, shards.eos_id, config.mask_documents, shards.start_id)
        self._order = SampleOrder([len(s.train or ()) for s in sources.values()], list(weights.values()))
        self.fingerprint = {
            "documents": documents_digest(s.store for s in sources.values()),
            "tokenizer": shards.digest,
            "split": digest([source.split for source in sources.values()]),
            "windows": digest(config.seq_len, config.mask_documents),
            "weights": digest([round(weight, 12) for weight in weights.values()]),
        }
        if shards.start_id is not None:
            self.fingerprint["start"] = str(shards.start_id)
        if shards.chat is not None:
            self.fingerprint["template"] = shards.chat.digest
        if any(parsed := [bool(source.config.parse_markers) for source in sources.values()]):
            self.fingerprint["parse_markers"] = digest(parsed)

    def describe(self) -> str:
        lines = [
            f"{name}: {source.describe(self._collate.seq_len, self.tokenizer, self.chat)}"
            for name, source in self._sources.items()
        ]
        if len(lines) > 1:
            lines.append("mixture: " + ", ".join(f"{name} {w:.1%}" for name, w in self.weights.items()))
        return "\n".join([*lines, f"vocabulary: {self.tokenizer.get_vocab_size():,} tokens"])

    def kept_in(self, config: FreeTransformerConfig) -> FreeTransformerConfig:
        if any(not source.validation.marked for source in self._sources.values()):
            start_id = self._collate.start_id
            config = replace(config, bos_id=self.eos_id if start_id is None else start_id)
        return self.chat.kept_in(config) if self.chat else config

    def require_batch(self, batch_size: int) -> None:
        seq_len = self._collate.seq_len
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
        seq_len = self._collate.seq_len
        if stride is not None and not 1 <= stride <= seq_len:
            raise UserError(f"The stride must be from 1 to data.seq_len={seq_len}, not {stride}.")
        batches: dict[str, Windows] = {}
        for name, source in self._sources.items():
            windows = _windows(source.validation, seq_len, stride, pad=True)
            chosen = None
            if max_tokens is not None and max_tokens < len(source.validation) - 1:
                step = seq_len if windows.stream.pairs else stride or seq_len
                chosen = spread(len(windows), max(1, max_tokens // step))
            batches[name] = WindowBatches(windows, self._collate, chosen)
        return batches

    def validation_text(self) -> Iterator[str]:
        for source in self._sources.values():
            store = source.held_out.store
            examples = Examples(store.kind, self.tokenizer, self._collate.eos_id, None, self.chat)
            for span in source.held_out.spans():
                stored = store.text.read(span.start, span.end)
                if store.kind in ("text", "pair"):
                    yield stored.decode()
                else:
                    yield self.tokenizer.decode(examples.encode(stored)[0], store.kind == "ids")
