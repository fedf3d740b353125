"""Chooses a corpus's tokenizer, and trains it if need be."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer

from freetf.data.cache_folder import atomic_write, build_once, digest, read_json
from freetf.data.config import DataConfig
from freetf.data.order import spread
from freetf.data.split import Part
from freetf.data.tokenizer import byte_tokenizer, load_tokenizer, train_bpe
from freetf.progress import progress

MIN_SAMPLE_BYTES = 16 << 20
SAMPLE_BYTES_PER_TOKEN = 1024  # Rare merges of a large vocabulary need more text.
_BLOCK_BYTES = 1 << 14


def choose_tokenizer(
    config: DataConfig, parts: Sequence[Part], weights: Sequence[float], root: Path
) -> Tokenizer:
    """A BPE learns from a bounded sample of the training `parts`, shared out by `weights`."""
    if config.tokenizer == "bytes":
        return byte_tokenizer()
    if config.tokenizer != "bpe":
        return load_tokenizer(config.tokenizer)
    total = max(MIN_SAMPLE_BYTES, SAMPLE_BYTES_PER_TOKEN * config.vocab_size)
    sizes = [round(total * weight) for weight in weights]
    path = root / "tokenizers" / f"{digest([part.digest for part in parts], sizes, config.vocab_size)}.json"

    def build() -> None:
        with progress(f"Training a BPE of {config.vocab_size:,} tokens", announce=True):
            tokenizer = train_bpe(itertools.chain(*map(_sample, parts, sizes)), config.vocab_size)
        with atomic_write(path) as file:
            file.write(tokenizer.to_str().encode())

    build_once(path, lambda: read_json(path) is not None, build)
    return load_tokenizer(str(path))


def _sample(part: Part, size: int) -> Iterator[str]:
    """About `size` bytes, in blocks spread evenly over the part."""
    blocks = -(-part.store.size // _BLOCK_BYTES)
    count = -(-blocks * size // part.size)
    with part.store.text_path.open("rb") as file:
        for low in (spread(blocks, count) * _BLOCK_BYTES).tolist():
            high = low + _BLOCK_BYTES
            for span in part.spans(low):
                if span.start >= high:
                    break
                start = file.seek(max(low, span.start))
                # A block's edge may cut a character in two.
                yield file.read(min(high, span.end) - start).decode(errors="ignore")
