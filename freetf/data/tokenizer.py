"""Choosing, training, loading and applying tokenizers."""

import hashlib
import itertools
import json
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import IO

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from freetf.console import progress
from freetf.data.cache import cache_root, cached_note, digest
from freetf.data.config import DataConfig
from freetf.data.order import spread
from freetf.data.readers.conversations import plain_text
from freetf.data.split import Part
from freetf.errors import UserError
from freetf.hub import as_in_transformers, download_file

END_OF_TEXT = "<|endoftext|>"
_USUAL_MARKERS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
MIN_SAMPLE_BYTES = 16 << 20
SAMPLE_BYTES_PER_TOKEN = 1024  # Rare merges of a large vocabulary need more text.
_BLOCK_BYTES = 1 << 14


def choose_tokenizer(config: DataConfig, parts: Sequence[Part]) -> Tokenizer:
    """The config's tokenizer. A BPE learns from a bounded sample of each source's training part."""
    if config.tokenizer == "bytes":
        return byte_tokenizer()
    if config.tokenizer != "bpe":
        return load_tokenizer(config.tokenizer)
    if any(part.store.kind in ("ids", "labelled") for part in parts):
        raise UserError("The data is already tokenized. Set data.tokenizer to the one that made its ids.")
    total = max(MIN_SAMPLE_BYTES, SAMPLE_BYTES_PER_TOKEN * config.vocab_size)
    sizes = [round(total * weight) for weight in config.weights().values()]
    key = digest([part.digest for part in parts], sizes, config.vocab_size)

    def train() -> object:
        # Opened here, so that text which was removed is read again before the trainer's threads start.
        files = [part.store.text.open() for part in parts]
        with progress(f"Training a BPE of {config.vocab_size:,} tokens", announce=True):
            texts = itertools.chain(*map(_sample, parts, files, sizes))
            return json.loads(train_bpe(texts, config.vocab_size).to_str())

    withheld = reduce(operator.or_, (part.store.origin.withheld for part in parts))
    entry = cache_root(config.cache_dir) / "tokenizers" / f"{key}.json"
    return Tokenizer.from_str(json.dumps(cached_note(entry, withheld, train)))


def encode_text(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """The ids of each text and nothing else: a special token's name in a text stays text."""
    if tokenizer.truncation or tokenizer.padding:
        tokenizer = plain_copy(tokenizer)
    # Setting the switch waits for every thread that is encoding, even when its value stays the same.
    if switched := not tokenizer.encode_special_tokens:
        tokenizer.encode_special_tokens = True
    try:
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    finally:
        if switched:
            tokenizer.encode_special_tokens = False


def split_at_join(
    tokenizer: Tokenizer, first: list[int], second: list[int], joined: list[int]
) -> tuple[int, list[int]]:
    """Where a token of `joined` spans two texts: how many of the first's ids stay, and the ids after them."""
    if tokenizer.decode(first + second) == tokenizer.decode(joined):
        return len(first), second
    # This tokenizer puts a space before any text, so the spanning token goes with the second.
    shared = next(n for n in range(len(first), -1, -1) if joined[:n] == first[:n])
    return shared, joined[shared:]


def plain_copy(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that `encode_text` has no need to change, so that threads can share it."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.no_truncation()
    copy.no_padding()
    copy.encode_special_tokens = True
    return copy


def parsing_markers(tokenizer: Tokenizer) -> Tokenizer:
    """A copy for text that is already rendered: even `encode_text` reads a marker's name as that marker."""
    spec = json.loads(plain_copy(tokenizer).to_str())
    added = [token | {"special": False} for token in spec["added_tokens"]]
    return Tokenizer.from_str(json.dumps(spec | {"added_tokens": added, "post_processor": None}))


def bos_processor(tokenizer: Tokenizer, bos_id: int | None) -> processors.PostProcessor:
    """The post-processor with which other programs mark a text as freetf does: by `bos_id`, if any, alone."""
    ids = [] if bos_id is None else [bos_id]
    bos = {"id": "bos", "ids": ids, "tokens": [tokenizer.id_to_token(i) for i in ids]}
    return processors.TemplateProcessing("bos $A", "bos $A $B:1", [bos])


def _byte_level(model: models.Model) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_tokenizer() -> Tokenizer:
    """Byte b has id b, and the end-of-text marker id 256."""
    # ByteLevel writes a printable byte as itself, and the others, in order, from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(char for char in alphabet if ord(char) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = _byte_level(models.BPE(vocab, []))
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A byte-level BPE of `vocab_size` tokens, or fewer if the texts run out of pairs to merge."""
    tokenizer = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer of a tokenizer.json, a folder that holds one, or a model on the hub."""
    tokenizer, origin = read_tokenizer_file(name)
    return tokenizer if origin is None else as_in_transformers(tokenizer, origin)


def read_tokenizer_file(name: str) -> tuple[Tokenizer, str | None]:
    """The file as it stands, and the name by which transformers would load it, if there is one."""
    path = Path(name).expanduser()
    if path.exists() or path.suffix == ".json":
        path = path / "tokenizer.json" if path.is_dir() else path
        described = path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file()
        origin = str(path.parent) if described else None
    else:
        cure = "Set data.tokenizer to bpe, bytes, a tokenizer.json or a model on the hub."
        path, origin = Path(download_file(name, "tokenizer.json", cure)), name
    try:
        return Tokenizer.from_file(str(path)), origin
    except Exception as error:  # tokenizers raises a bare Exception.
        raise UserError(f"Cannot load {path}: {error}. Set data.tokenizer to a tokenizer.json.") from error


def find_eos(tokenizer: Tokenizer, eos_token: str | None) -> int:
    """The id of `eos_token`, or of the special token with a usual name for the end of a text."""
    special = {token.content: i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    if eos_token is None:
        found = next((special[name] for name in _USUAL_MARKERS if name in special), None)
    else:
        found = tokenizer.token_to_id(eos_token)
    if found is None:
        raise UserError(
            f"The tokenizer has no {'known end-of-text token' if eos_token is None else repr(eos_token)}. "
            f"Set data.eos_token to one of its tokens (special: {', '.join(list(special)[:8]) or 'none'})."
        )
    return found


def splits_at_word_ends(tokenizer: Tokenizer) -> bool:
    """Whether the texts before and after any word's end are encoded apart, as with GPT-2's pattern."""
    splitter = tokenizer.pre_tokenizer
    return (
        isinstance(splitter, pre_tokenizers.ByteLevel)
        and splitter.use_regex
        and not splitter.add_prefix_space
        and tokenizer.normalizer is None
        and all(token.special for token in tokenizer.get_added_tokens_decoder().values())
    )


def tokenizer_digest(tokenizer: Tokenizer, eos_id: int | None) -> str:
    """A digest of all that decides which ids a text gets."""
    spec = json.loads(tokenizer.to_str())
    parts = [spec[key] for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
    return hashlib.sha256(json.dumps([parts, eos_id], sort_keys=True).encode()).hexdigest()[:16]


def token_bytes(tokenizer: Tokenizer) -> list[int]:
    """For each id, the UTF-8 bytes of text that it stands for; exact for byte-level tokenizers."""
    spec = json.loads(tokenizer.to_str())
    byte_level = '"ByteLevel"' in json.dumps(
        [spec[key] for key in ("normalizer", "pre_tokenizer", "decoder")]
    )
    inner_prefix = spec["model"].get("continuing_subword_prefix")
    end_suffix = spec["model"].get("end_of_word_suffix")

    def size(token: str) -> int:
        if end_suffix and token.endswith(end_suffix):
            token = token.removesuffix(end_suffix) + " "
        if byte_level:
            return len(token)
        if spec["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return 1
        if inner_prefix:
            token = token.removeprefix(inner_prefix) if token.startswith(inner_prefix) else " " + token
        return len(token.replace("\u2581", " ").encode())

    sizes = {i: size(token) for token, i in tokenizer.get_vocab(with_added_tokens=False).items()}
    for i, added in tokenizer.get_added_tokens_decoder().items():
        sizes[i] = 0 if added.special else len(added.content.encode())
    return [sizes.get(i, 0) for i in range(max(sizes) + 1)]


def _sample(part: Part, file: IO[bytes], size: int) -> Iterator[str]:
    """About `size` bytes of text, in blocks spread evenly over the part."""
    blocks = -(-part.store.size // _BLOCK_BYTES)
    count = -(-blocks * size // part.size)
    with file:
        for low in (spread(blocks, count) * _BLOCK_BYTES).tolist():
            high = low + _BLOCK_BYTES
            for span in part.spans(low):
                if span.start >= high:
                    break
                if part.store.kind == "chat":
                    if file.seek(span.start) >= low:
                        yield plain_text(file.read(span.end - span.start))
                    continue
                start = file.seek(max(low, span.start))
                # A block's edge may cut a character in two.
                yield file.read(min(high, span.end) - start).decode(errors="ignore")
