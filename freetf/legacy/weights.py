"""The BOS marker of a model that was stored before configs recorded `bos_id`."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from freetf.io import parse_yaml, read_json
from freetf.model.config import FreeTransformerConfig
from freetf.weights.locating import RUN_CONFIG, find_run, read_config_json

log = logging.getLogger(__name__)


def folder_bos_id(folder: Path, config: FreeTransformerConfig, tokenizer_bos_id: int | None) -> int | None:
    """The marker that preceded the documents of a model folder or checkpoint in format 1 to 3."""
    imported = config.latent_init == "gated"
    start = tokenizer_bos_id if imported else None
    if run := find_run(folder):
        with suppress(OSError, ValueError, LookupError, TypeError):  # the model opens without its run
            fingerprint = read_json(run / "run.json")["fingerprint"]
            if "start" in fingerprint:
                return int(fingerprint["start"])
            mixture = parse_yaml((run / RUN_CONFIG).read_bytes())["data"]["source"] == "mixture"
            own_markers = not mixture and any(
                k in fingerprint for k in ("loader", "template", "parse_markers")
            )
            return start if own_markers else config.eos_id
    trained = not imported or read_config_json(folder).get("step")
    return config.eos_id if start is None and trained and config.chat_template is None else start


def lightning_bos_id(saved: dict[str, Any], config: FreeTransformerConfig) -> int | None:
    """The marker of the model in a Lightning checkpoint, which has no tokenizer that could tell it."""
    if config.latent_init == "gated":
        log.warning(
            "this checkpoint of an imported model does not record its start marker. "
            "If its tokenizer adds one, set model.config.bos_id to that id."
        )
        return None
    return config.eos_id if "CorpusDataModule" in saved and config.chat_template is None else None
