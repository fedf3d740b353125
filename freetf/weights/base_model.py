"""The name and the licence of an imported model, which its descendants' cards give."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from freetf import hub
from freetf.io import parse_yaml
from freetf.weights.locating import read_config_json

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_CACHED = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$")
# What is copied from another's card must be plain words, or a link that works from anywhere.
_WORDS = r"[\w .,+-]{1,100}"
_LICENSE_KEYS = {"license": _WORDS, "license_name": _WORDS, "license_link": r"https://[\w./%#?=&~+-]{1,300}"}


def describe_base_model(source: Path, name: str) -> dict[str, str]:
    """The config's `base_model` for the model of transformers that the user's `name` led to in `source`.

    A model on the hub has its name there. Any other has its folder's own name, and never a path.
    """
    card, local = source / "README.md", Path(name).expanduser().exists()
    if not local:
        if not card.exists():
            hub.try_download(name, card.name, source.name)  # the cache names a snapshot by its commit
    elif cached := _CACHED.search(source.resolve().as_posix()):
        name = "/".join(cached.groups())
    else:
        name = re.sub(r"[^\w .+-]", "_", source.resolve().name)
    return {"name": name, "family": read_config_json(source)["model_type"]} | _read_license(card)


def _read_license(card: Path) -> dict[str, str]:
    """The keys on the licence in a model card's metadata."""
    metadata: Any = None
    with suppress(OSError, ValueError):
        found = _FRONT_MATTER.match(card.read_text(encoding="utf-8-sig", errors="replace"))
        metadata = found and parse_yaml(found[1])
    keys = {}
    for key, pattern in _LICENSE_KEYS.items() if isinstance(metadata, dict) else ():
        values = value if isinstance(value := metadata.get(key), list) else [value]
        if re.fullmatch(pattern, text := ", ".join(v for v in values if isinstance(v, str))):
            keys[key] = text
    return keys
