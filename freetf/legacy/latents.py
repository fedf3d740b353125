"""Latents files of formats 1 and 2, in which only an imported model's prompt begins with BOS.

Their codes stand one position earlier than today's, so a replay must encode its prompt as they did.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from freetf.model.config import FreeTransformerConfig
from freetf.weights.description import find_start

LAST_VERSION = 2


class LegacyCodes(list):
    """A row of such a file, or codes that were made from one."""


def has_legacy_codes(rows: Any) -> bool:
    return isinstance(rows, Sequence) and any(isinstance(row, LegacyCodes) for row in rows)


def inherit_format(codes: list, sources: Any) -> list:
    """`codes`, as LegacyCodes if any of the rows that they were made from is."""
    return LegacyCodes(codes) if has_legacy_codes(sources) else codes


def replay_config(config: FreeTransformerConfig, tokenizer: Tokenizer, rows: Any) -> FreeTransformerConfig:
    """The config by which a prompt has the positions that the `rows` of codes were drawn for."""
    if not has_legacy_codes(rows):
        return config
    return replace(config, bos_id=find_start(tokenizer) if config.latent_init == "gated" else None)
