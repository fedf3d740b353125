"""The lines of a source's summary that let the user see whether the right text was read."""

import numpy as np
from tokenizers import Tokenizer

from freetf.data.readers.fields import listed
from freetf.data.shards import TokenStream
from freetf.data.store import FieldUse

_SAMPLE_TOKENS = 1 << 16
_END_CHARS = 48


def describe_fields(use: FieldUse, pairs: bool) -> list[str]:
    lines = [f"  fields: {used}" for used in use.used] or ["  fields: none, as each file is one document"]
    if unread := sum(use.unread.values()):
        share = unread / (unread + use.read)
        lines.append(f"  not read: {listed(use.unread)}, with {max(share, 0.01):.0%} of the text")
        lines[-1] += "; data.prompt_field may list several fields, with commas" if pairs else ""
    return lines


def describe_sample(stream: TokenStream, tokenizer: Tokenizer) -> str:
    """The first document, decoded from the tokens that the model will see."""
    stop = min(len(stream), _SAMPLE_TOKENS)
    ids, is_prompt = stream.ids(0, stop), stream.is_prompt(0, stop)
    ends = np.flatnonzero((ids == stream.eos_id)[1:])
    end = int(ends[0]) + 2 if len(ends) else stop
    first = 1 + int(is_prompt[1:end].sum())
    context, whole = (tokenizer.decode(ids[:n].tolist(), skip_special_tokens=False) for n in (first, end))
    return f"  sample: {_excerpt(context)}, then scored: {_excerpt(whole[len(context) :])}"


def _excerpt(text: str) -> str:
    """Quoted, so that white space shows and control characters do nothing."""
    return repr(text) if len(text) <= 3 * _END_CHARS else f"{text[:_END_CHARS]!r} ... {text[-_END_CHARS:]!r}"
