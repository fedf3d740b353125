"""From a data config to batches. `prepare` runs the stages, each of which keeps its result in the cache:

readers/      finds a source's files, and turns their rows into documents
documents.py  stores each source's documents as one text with an index
split.py      chooses the documents that are held out
tokenizer.py  loads or trains the tokenizer
encoding.py   adds the markers, the chat template (chat.py) and the loss mask
shards.py     stores each side of each source as a stream of token ids
windows.py    cuts a stream into windows, and stacks windows into a batch
order.py      says which window of which source is sample i

The cache itself is cache.py (entries), sharing.py (work across processes) and inventory.py (their users).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from tokenizers import Tokenizer

from freetf.data.cache import cache_root, digest
from freetf.data.chat import ChatTemplate
from freetf.data.config import DataConfig, SourceConfig
from freetf.data.documents import load_store
from freetf.data.encoding import RULES_VERSION, Encoder, Encoding, choose_encoding
from freetf.data.inventory import Lease, using_cache
from freetf.data.order import SampleOrder, spread
from freetf.data.shards import TokenStream, load_stream
from freetf.data.split import (
    SourceSplit,
    documents_digest,
    parse_keys,
    split_corpus,
    split_fingerprint,
    whole_sources,
)
from freetf.data.summary import describe_source
from freetf.data.synthetic import SyntheticCorpus
from freetf.data.tokenizer import choose_tokenizer, find_eos, token_bytes, tokenizer_digest
from freetf.data.windows import (
    Batch,
    Collator,
    WindowBatches,
    Windows,
    cut_windows,
    longest_example,
    read_row,
)
from freetf.errors import UserError
from freetf.legacy import data as legacy
from freetf.model.config import FreeTransformerConfig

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
        """A summary of a few lines for the user."""

    def apply_to_config(self, config: FreeTransformerConfig) -> FreeTransformerConfig:
        """The model's config with this data's markers and chat template, which its prompts need too."""

    def require_batch(self, batch_size: int) -> None:
        """Raises a UserError if there are fewer than `batch_size` training windows."""

    def set_source_offsets(self, shifts: Mapping[str, Sequence[int]]) -> None:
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
    stored_fingerprint: Mapping[str, str] | None = None,
) -> Corpus:
    """Reads, splits and tokenizes whatever the cache lacks. Any number of processes may call this at once.

    Args:
        tokenizer, eos_id: take the place of the config's.
        split: "all" makes everything validation data.
        training: if False, only the held-out part is tokenized.
        model: the model to be fed, which brings its BOS and its chat template. Modes mask documents.
        stored_fingerprint: that of a run with steps, which keeps the text, split and markers it began with.
    """
    if split not in ("val", "all"):
        raise UserError(f"The split must be val or all, not {split}.")
    stored, model = stored_fingerprint or {}, model or FreeTransformerConfig()
    if model.latent_posterior == "exact":  # their baseline too, which must read the same batches
        config = replace(config, mask_documents=True)
    is_v2 = legacy.has_v2_rules(stored)
    if config.source == "synthetic":
        return SyntheticCorpus(tokenizer, config.task, is_v2)
    with using_cache(config) as record_corpus:
        splits = whole_sources(config) if split == "all" else split_sources(config, stored, training)

        if tokenizer is None and is_v2:
            tokenizer = legacy.stored_tokenizer(config, stored)
        if tokenizer is None:
            tokenizer = choose_tokenizer(config, [train or held_out for train, held_out in splits.values()])
        if eos_id is None:
            eos_id = find_eos(tokenizer, config.eos_token)
        elif eos_id < 0 or tokenizer.id_to_token(eos_id) is None:
            raise UserError(f"The end-of-text id {eos_id} is not in the tokenizer's vocabulary.")

        kinds = {name: sides.store.kind for name, sides in splits.items()}
        if is_v2:
            encoding = legacy.choose_encoding(config, kinds, tokenizer, eos_id, model, stored)
        else:
            encoding = choose_encoding(config, kinds, tokenizer, eos_id, model)
        if model.latent_posterior == "exact":
            _require_whole_conversations(encoding, model.chat_template or "")
        tokenizer_key = tokenizer_digest(tokenizer, eos_id)
        sources = {
            name: _tokenize(name, source, splits[name], encoding.encoders[name], tokenizer_key, training)
            for name, source in config.parts().items()
        }

        corpus = (_V2Corpus if is_v2 else TextCorpus)(config, sources, encoding, tokenizer_key)
        if "trained" in stored:
            corpus.fingerprint["trained"] = stored["trained"]
        stores = [part.store for sides in splits.values() for part in sides if part]
        corpus.lease = record_corpus(corpus.fingerprint, stores)
    return corpus


def _require_whole_conversations(encoding: Encoding, template: str) -> None:
    """Refuses rendered text that document masks would cut at each turn, hiding a reply's prompt."""
    eos = str(encoding.tokenizer.id_to_token(encoding.eos_id))
    if encoding.start_id is not None or not (eos in template or "eos_token" in template):
        return
    for name, encoder in encoding.encoders.items():
        if encoder.kind == "ids" or (encoder.kind == "text" and encoder.rendered):
            raise UserError(
                f"This model ends each turn with {eos}, so modes would take each turn in {name} for an "
                "example of its own. Give conversations, prompts with completions, or ids with labels."
            )


def split_sources(
    config: DataConfig, stored: Mapping[str, str], required: bool = True
) -> dict[str, SourceSplit]:
    """Each source's split, as the run with the `stored` fingerprint has it; {} stands for a new run.

    If that run's documents are `required`, and today's readers no longer give them, that is an error.
    """
    trained = parse_keys(stored.get("trained", ""))
    if legacy.has_v2_rules(stored):
        return legacy.split_corpus(config, trained, stored["documents"], required)
    return split_corpus(config, trained)


def has_documents(config: DataConfig, stored: Mapping[str, str]) -> bool:
    """Whether these are the documents of a stored fingerprint, wherever their files now lie."""
    root = cache_root(config.cache_dir)
    if legacy.has_v2_rules(stored):
        stores = legacy.stores_of_run(config, stored["documents"], required=False)
    else:
        stores = [load_store(name, source, root) for name, source in config.parts().items()]
    return documents_digest(stores) == stored["documents"]


class _Source(NamedTuple):
    """A source whose two sides are tokenized."""

    config: SourceConfig
    sides: SourceSplit
    encoder: Encoder
    train: TokenStream | None
    validation: TokenStream


def _tokenize(
    name: str, config: SourceConfig, sides: SourceSplit, encoder: Encoder, tokenizer_key: str, training: bool
) -> _Source:
    train = None
    if sides.train and training:
        train = load_stream(sides.train, encoder, tokenizer_key, config.max_tokens, f"Tokenizing {name}")
    budget = None if sides.train else config.max_tokens
    validation = load_stream(sides.validation, encoder, tokenizer_key, budget, f"Tokenizing {name}, held out")
    return _Source(config, sides, encoder, train, validation)


class TextCorpus:
    """The `Corpus` of tokenized sources: it cuts their streams into windows, and those into batches."""

    rules_version: str | None = RULES_VERSION
    collator = Collator
    min_example_windows = 8  # in a validation: fewer give no standard error, and each may hold one example

    def __init__(
        self, config: DataConfig, sources: dict[str, _Source], encoding: Encoding, tokenizer_key: str
    ) -> None:
        self._config, self._sources = config, sources
        self.tokenizer, self.chat, self.weights = encoding.tokenizer, encoding.chat, config.weights()
        self.eos_id: int | None = encoding.eos_id
        self.lease = Lease()  # keeps `freetf cache` from removing the entries while the corpus lives
        self.seq_len = self._window_length()

        streams = {name: source.train for name, source in sources.items() if source.train is not None}
        self._train = [cut_windows(stream, self.seq_len, pad=False) for stream in streams.values()]
        self.source_windows = dict(zip(streams, map(len, self._train), strict=True))
        self.train_windows: int | None = sum(self.source_windows.values())
        self.train_tokens: int | None = sum(len(stream) - 1 for stream in streams.values())
        counts = [self.source_windows.get(name, 0) for name in sources]
        self._order = SampleOrder(counts, list(self.weights.values()))

        sizes = np.array(token_bytes(self.tokenizer), dtype=np.int32)
        sizes[encoding.eos_id] = 0
        self._collate = self.collator(
            self.seq_len, sizes, encoding.eos_id, config.mask_documents, encoding.start_id
        )
        largest = max(self.weights, key=self.weights.__getitem__)
        self.sample_prompt, self.sample_ids = _sample_prompt(sources[largest])
        self.fingerprint = self._fingerprint(tokenizer_key, encoding.start_id)

    def _window_length(self) -> int:
        """`seq_len`, or as much more as the longest example needs and `max_seq_len` allows."""
        least, most = self._config.seq_len, self._config.max_seq_len
        if most is None:
            return least
        streams = [one for source in self._sources.values() for one in (source.train, source.validation)]
        longest = max(
            (longest_example(stream) for stream in streams if stream and stream.has_loss_mask), default=0
        )
        if longest <= least:
            return least
        return max(least, min(-(-longest // _WINDOW_STEP) * _WINDOW_STEP, most))

    def _fingerprint(self, tokenizer_key: str, start_id: int | None) -> dict[str, str]:
        rendered = [source.encoder.rendered for source in self._sources.values()]
        parts = {
            "tokenizer": tokenizer_key,
            "windows": digest(self.seq_len, self._config.mask_documents),
            "weights": digest([round(weight, 12) for weight in self.weights.values()]),
            "rules": self.rules_version,
            "start": None if start_id is None else str(start_id),
            "template": self.chat.digest if self.chat else None,
            "parse_markers": digest(rendered) if any(rendered) else None,
            **split_fingerprint(self._config, {name: one.sides for name, one in self._sources.items()}),
        }
        return {key: value for key, value in parts.items() if value is not None}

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
            windows = cut_windows(source.validation, seq_len, stride)
            chosen = None
            if max_tokens is not None and max_tokens < len(source.validation) - 1:
                step = seq_len if windows.stream.has_loss_mask else stride or seq_len
                least = self.min_example_windows if windows.stream.has_loss_mask else 1
                chosen = spread(len(windows), max(least, max_tokens // step))
            batches[name] = WindowBatches(windows, self._collate, chosen)
        return batches

    def validation_documents(self) -> Iterator[tuple[Encoder, str, str]]:
        """Each held-out document's encoder, its prompt, and the rest of it as it is stored."""
        for source in self._sources.values():
            part, encoder = source.sides.validation, replace(source.encoder, start_id=None)
            for span in part.spans():
                stored, cut = part.store.text.read(span.start, span.end), span.body - span.start
                yield encoder, stored[:cut].decode(), stored[cut:].decode()

    def validation_text(self) -> Iterator[str]:
        for encoder, prompt, body in self.validation_documents():
            if encoder.kind in ("text", "pair"):
                yield prompt + body
            else:
                yield self.tokenizer.decode(encoder.encode_example(body.encode())[0], encoder.kind == "ids")

    def require_batch(self, batch_size: int) -> None:
        seq_len = self.seq_len
        count = sum(
            len(windows) if windows.stream.has_loss_mask or len(windows.stream) > seq_len else 0
            for windows in self._train
        )
        if count < batch_size:
            raise UserError(
                f"The data is too small for one batch: its {self.train_tokens:,} training tokens fill "
                f"{count:,} windows of {seq_len}, and a batch takes {batch_size:,}. "
                "Add data, or lower train.batch_size or data.seq_len."
            )

    def set_source_offsets(self, shifts: Mapping[str, Sequence[int]]) -> None:
        self._order.shifts = [shifts.get(name, (number, 0)) for number, name in enumerate(self.weights)]

    def apply_to_config(self, config: FreeTransformerConfig) -> FreeTransformerConfig:
        encoders, start_id = [source.encoder for source in self._sources.values()], self._collate.start_id
        plain = [encoder for encoder in encoders if encoder.chat is None]
        if any(not encoder.marked for encoder in plain):
            config = replace(config, bos_id=self.eos_id if start_id is None else start_id, chat_prompts=False)
        elif any(encoder.kind == "pair" for encoder in plain):  # rendered, so with no marker in between
            config = replace(config, bos_id=start_id, chat_prompts=False)
        if any(encoder.chat and encoder.kind == "pair" for encoder in encoders):
            config = replace(config, chat_prompts=True)
        return self.chat.apply_to_config(config) if self.chat else config

    def describe(self) -> str:
        lines, train = [], dict(zip(self.source_windows, self._train, strict=True))
        for name, source in self._sources.items():
            windows = train.get(name), cut_windows(source.validation, self.seq_len)
            summary = describe_source(source.config, source.sides, source.encoder, *windows, self.seq_len)
            lines.append(f"{name}: {summary}")
        if len(lines) > 1:
            lines.append("mixture: " + ", ".join(f"{name} {w:.1%}" for name, w in self.weights.items()))
        if self.seq_len > self._config.seq_len:
            lines.append(
                f"windows: {self.seq_len:,} tokens, for the longest example; data.seq_len sets others"
            )
        return "\n".join([*lines, f"vocabulary: {self.tokenizer.get_vocab_size():,} tokens"])


class _V2Corpus(TextCorpus):
    """The corpus of a run of version 2 or earlier."""

    rules_version = None
    collator = legacy.V2Collator
    min_example_windows = 1

    def _window_length(self) -> int:
        return self._config.seq_len


def _sample_prompt(source: _Source) -> tuple[str, list[int] | None]:
    """A held-out prompt or a document's first words, and for an example its ids as in training."""
    encoder, ids = source.encoder, None
    if encoder.kind != "text":
        ids, edges = source.validation.first_document()
        ids = ids[: edges[0] if edges and edges[0] > 1 else min(8, len(ids) - 1)]
        if encoder.marked or encoder.kind == "ids":
            return encoder.tokenizer.decode(ids, False), ids
    if source.config.source == "stdlib":
        return "def main(", ids
    opening = source.validation.opening
    return source.sides.validation.opening() if opening is None else opening, ids
