"""The lines that tell the user what became of a source: its counts, its fields, and a decoded sample."""

import itertools
from collections import Counter

from tokenizers import Tokenizer

from freetf.data.config import SourceConfig
from freetf.data.documents import NOUNS, FieldUse, describe_skips
from freetf.data.encoding import Encoder
from freetf.data.readers.fields import listed
from freetf.data.shards import TokenStream
from freetf.data.split import SourceSplit, has_prompts
from freetf.data.windows import ExampleWindows, WindowIndex

_SEARCHED_TOKENS = 1 << 16
_SAMPLE_PARTS = 6
_END_CHARS = 48


def describe_source(
    config: SourceConfig,
    sides: SourceSplit,
    encoder: Encoder,
    train: WindowIndex | None,
    validation: WindowIndex,
    seq_len: int,
) -> str:
    store, noun = sides.store, NOUNS[sides.store.kind]
    plural = "" if store.documents == 1 else "s"
    lines = [f"{store.documents:,} {noun}{plural}, {store.size:,} bytes{describe_skips(store.skips)}"]
    if store.fields:
        lines += _describe_fields(store.fields, store.kind == "pair")
    if store.revision:
        lines.append(f"revision: {store.revision}")
    if train is not None:
        budget = "" if config.max_tokens is None else f" (max_tokens is {config.max_tokens:,})"
        lines.append(f"training: {len(train.stream) - 1:,} tokens in {len(train):,} windows{budget}")
    lines.append(f"validation: {len(validation.stream) - 1:,} tokens, {sides.validation.size:,} bytes")
    if (own := sides.validation.store) is not store:
        lines[-1] += f", from {config.val_path or config.val_split}{describe_skips(own.skips)}"
    held_out = len(sides.validation.held_out) if own is store else 0
    if sides.train and (copies := len(sides.train.held_out) - held_out):
        likeness = "a prompt or their text" if has_prompts(store) else "their text"
        lines.append(f"left out of training: {copies:,} {noun}s that share {likeness} with held-out data")
    both = [validation] if train is None else [train, validation]
    if long := sum(windows.long_examples for windows in both if isinstance(windows, ExampleWindows)):
        part = "reply" if store.kind == "chat" else "completion"
        lines.append(
            f"{noun}s longer than data.seq_len={seq_len}: {long:,}; "
            f"all of each {part} is scored, with as much before it as fits"
        )
    if encoder.chat:
        lines.append(f"chat template: {encoder.chat.describe()}")
        tally = sum((windows.stream.tally for windows in both), Counter[str]())
        lines += [f"{what}: {count:,}" for what, count in sorted(tally.items())]
    elif store.kind in ("text", "pair") and not config.parse_markers:
        lines += _describe_markers(both[0].stream, encoder.tokenizer)
    return "\n  ".join([*lines, _describe_sample(both[0].stream, encoder.tokenizer)])


def _describe_fields(use: FieldUse, pairs: bool) -> list[str]:
    lines = [f"fields: {used}" for used in use.used] or ["fields: none, as each file is one document"]
    if use.unread:
        hint = "; data.prompt_field may list several fields, with commas" if pairs else ""
        lines.append(f"not read: {listed(use.unread)}{hint}")
    if use.unknown:
        lines.append("unknown keys: " + ", ".join(repr(name[:40]) for name in use.unknown))
    return lines


def _describe_sample(stream: TokenStream, tokenizer: Tokenizer) -> str:
    """The first document, decoded from the tokens that the model will see."""
    ids, edges = stream.first_document()
    cuts = [0, *edges, len(ids)][: _SAMPLE_PARTS + 1]
    texts = [tokenizer.decode(ids[:cut], skip_special_tokens=False) for cut in cuts]
    parts = [_excerpt(text[len(before) :]) for before, text in itertools.pairwise(texts)]
    parts = [f"scored: {part}" if i % 2 else part for i, part in enumerate(parts)]
    if cuts[-1] < len(ids):
        parts.append("more")
    return "sample: " + ", then ".join(parts)


def _describe_markers(stream: TokenStream, tokenizer: Tokenizer) -> list[str]:
    """A notice if the first documents have markers written out, as a rendered conversation has."""
    text = tokenizer.decode(stream.ids(0, min(len(stream), _SEARCHED_TOKENS)).tolist())
    special = (token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special)
    if not (found := [name for name in special if name in text]):
        return []
    return [f"read as plain text: {listed(found)}; set data.parse_markers=true to read them as markers"]


def _excerpt(text: str) -> str:
    """The text or its two ends, quoted so that white space shows and control characters do nothing."""
    return repr(text) if len(text) <= 3 * _END_CHARS else f"{text[:_END_CHARS]!r} ... {text[-_END_CHARS:]!r}"
