"""The lines of a source's summary that let the user see whether the right text was read."""

import itertools
from collections import Counter
from collections.abc import Iterable

import numpy as np
from tokenizers import Tokenizer

from freetf.data.cache_folder import read_note
from freetf.data.readers.fields import listed
from freetf.data.reading import FieldUse
from freetf.data.shards import MANIFEST, TokenStream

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
