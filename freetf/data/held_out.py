"""The former home of these names."""

from freetf.data.corpus import split_sources
from freetf.data.split import Sides, format_keys, parse_keys, split_fingerprint, trained_keys

__all__ = ["Sides", "format_keys", "parse_keys", "split_fingerprint", "split_sources", "trained_keys"]
