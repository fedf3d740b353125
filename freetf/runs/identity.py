"""What makes two commands the same run."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from freetf.runs.spec import RunSpec
from freetf.settings import RunConfig

# The data's other keys say where it lies, which may change; its fingerprint says what it is.
_DECISIVE = (
    "model.", "optimizer.", "seed", "init_from", "train.batch_size", "train.freeze_first_half",
    "train.final_free_bits", "data.seq_len", "data.mask_documents",
)  # fmt: skip
_FROM_DATA = ("model.vocab_size", "model.eos_id")

_FINGERPRINT_CAUSES = {
    "documents": "the documents' texts or their order",
    "tokenizer": "the tokenizer",
    "split": "the held-out split or the token budget",
    "windows": "the windows",
    "weights": "the mixture's weights",
}


def flatten(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{separator}{inner}": leaf for inner, leaf in flatten(value, separator).items()}
        else:
            flat[key] = value
    return flat


def resolved_settings(spec: RunSpec) -> dict[str, Any]:
    """What config.yaml holds: every key, and paths that work from any folder."""
    return asdict(spec.settings) | {
        "model": asdict(spec.model),
        "data": asdict(spec.settings.data.absolute()),
    }


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any], with_vocabulary: bool) -> list[str]:
    """The decisive keys that differ. A key that an older release did not store cannot."""
    changes = _changes(old, new)
    return [
        f"{key} ({before}, now {after})"
        for key, (before, after) in changes.items()
        if key.startswith(_DECISIVE) and (with_vocabulary or key not in _FROM_DATA)
    ]


def changed_data(
    old: Mapping[str, Any], new: Mapping[str, Any], stored: Mapping[str, str], fingerprint: Mapping[str, str]
) -> list[str]:
    causes = [_FINGERPRINT_CAUSES.get(key, key) for key in fingerprint if stored.get(key) != fingerprint[key]]
    keys = [key for key in _changes(old, new) if key.startswith("data.") and key != "data.cache_dir"]
    if not causes:
        return []
    return [f"data: {', '.join(causes)} changed" + (f" (see {', '.join(keys)})" if keys else "")]


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    def leaves(tree: Mapping[str, Any]) -> dict[str, Any]:
        sections = {name: part for name, part in tree.items() if isinstance(part, Mapping)}
        plain = {name: value for name, value in tree.items() if name not in sections}
        return plain | {
            f"{name}.{key}": value for name, part in sections.items() for key, value in part.items()
        }

    before, after = leaves(old), leaves(new)
    return {
        key: (before[key], value) for key, value in after.items() if key in before and before[key] != value
    }


def short_name(settings: RunConfig) -> str:
    """Six characters that differ between different runs, for a default folder."""
    flat = flatten(asdict(settings) | {"data": asdict(settings.data.absolute())})
    kept = (*_DECISIVE, "data.", "train.steps")
    decisive = {
        key: value
        for key, value in flat.items()
        if key.startswith(kept) and key != "data.cache_dir" and value is not None
    }
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:6]
