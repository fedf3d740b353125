"""The model card of a model folder."""

from collections.abc import Mapping
from typing import Any

from freetf.model.config import FreeTransformerConfig

MEANINGS = {
    "nll": "nats per token; an upper bound",
    "iw_nll": "the importance-weighted bound, tighter than `nll`",
    "pf_nll": "the particle filter's bound, the tightest",
    "bits_per_byte": "`nll` per byte of text, in bits",
    "pf_bits_per_byte": "`pf_nll` per byte of text, in bits",
    "ce": "with posterior latents; no likelihood",
    "kl_bits": "KL in bits per token",
    "prior_ce": "with latents from the prior",
    "latent_gain": "`prior_ce` - `ce`; 0: latent ignored",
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
    tables = _table(metrics)
    if filtered := metrics.get("filtered"):
        # Its windows are fewer, so `pf_nll` stands only beside the `nll` of the same ones.
        title = f"With {filtered['particles']} particles, on {filtered['scored_tokens']:,} tokens:"
        tables = "\n\n".join([_table({**metrics, "pf_nll": None}), title, _table(filtered)])
    return _TEMPLATE.format(
        kind="Free Transformer (arXiv:2510.17558)" if config.latent_bits else "Llama-style decoder",
        parameters=parameters,
        ending=f", model_class=...)  # {model_class}" if model_class else ")",
        metrics=tables,
        config="\n".join(f"| `{name}` | {value} |" for name, value in config.without_chat().items()),
    )


def _table(metrics: Mapping[str, Any]) -> str:
    rows = [
        f"| `{name}` | {value:{',' if isinstance(value, int) else '.4f'}} | {meaning} |"
        for name, meaning in MEANINGS.items()
        if (value := metrics.get(name)) is not None
    ]
    return "\n".join(["| metric | value | meaning |", "|---|---|---|", *rows]) if rows else "None recorded."
