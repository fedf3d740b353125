"""The model card of a model folder."""

import logging
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from freetf.model.config import FreeTransformerConfig
from freetf.storage import write_text, writing

log = logging.getLogger(__name__)

CARD = "README.md"
_SEAL = b"\n<!-- freetf_crc32 "  # begins the last line, which has the checksum of the others
MEANINGS = {
    "nll": "nats per token; exact without a latent, else a loose upper bound",
    "iw_nll": "the importance-weighted bound, tighter than `nll`",
    "pf_nll": "the particle filter's tighter bound: compare models by it",
    "bits_per_byte": "`nll` per byte of text, in bits",
    "pf_bits_per_byte": "`pf_nll` per byte of text, in bits",
    "ce": "with posterior latents; no likelihood",
    "kl_bits": "KL in bits per token",
    "prior_ce": "with latents from the prior",
    "latent_gain": "`prior_ce` - `ce`; 0: latent ignored",
    "scored_tokens": "held-out tokens behind these figures",
    "step": "optimizer steps",
    "tokens": "tokens trained on",
}

_TEMPLATE = """\
---
library_name: freetf
pipeline_tag: text-generation
---

# {kind}, {parameters:,} parameters

```python
import freetf

model, tokenizer = freetf.load("FOLDER_OR_HUB_NAME"{ending}
print(freetf.generate(model, tokenizer, "Once")[0].text)
```

## Held-out metrics

{metrics}

## Config

| field | value |
|---|---|
{config}
"""


def model_card(
    config: FreeTransformerConfig, parameters: int, metrics: Mapping[str, Any], model_class: str | None
) -> str:
    return _TEMPLATE.format(
        kind="Free Transformer (arXiv:2510.17558)" if config.latent_bits else "Llama-style decoder",
        parameters=parameters,
        ending=f", model_class=...)  # {model_class}" if model_class else ")",
        metrics=_table(metrics),
        config="\n".join(f"| `{name}` | {value} |" for name, value in config.without_chat().items()),
    )


def replace_card(folder: Path, text: str) -> None:
    """A card that is not as freetf wrote it may hold the user's words, so it is kept under another name."""
    with writing(folder / CARD) as path:
        if path.is_file() and path.read_bytes() != _sealed(path.read_bytes().rpartition(_SEAL)[0]):
            kept = path.rename(path.with_stem(f"{path.stem}.{uuid.uuid4().hex[:8]}"))
            log.warning(f"{path} is written anew. The earlier one may have been edited, and is now {kept}.")
    write_text(path, _sealed(text.encode()).decode())


def _sealed(text: bytes) -> bytes:
    return text + _SEAL + f"{zlib.crc32(text):08x} -->\n".encode()


def _table(metrics: Mapping[str, Any]) -> str:
    def cell(name: str) -> str:
        value, error = metrics[name], metrics.get("stderr", {}).get(name)
        text = f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
        return text if error is None else f"{text} ± {error:.4f}"

    rows = [f"| `{k}` | {cell(k)} | {text} |" for k, text in MEANINGS.items() if metrics.get(k) is not None]
    return "\n".join(["| metric | value | meaning |", "|---|---|---|", *rows]) if rows else "None recorded."
