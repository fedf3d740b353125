"""Reads the config and the tokenizer of a model folder or checkpoint. Importing this does not load torch."""

import logging
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.parsing import parse_yaml
from freetf.storage import read_json
from freetf.weights import checkpoint
from freetf.weights.chat_files import TEMPLATE, TOKENIZER_CONFIG, read_chat_fields
from freetf.weights.locating import CONFIG, RESTORE, RUN_CONFIG, find_run, read_config_json
from freetf.weights.sampling_file import GENERATION_CONFIG, read_sampling

log = logging.getLogger(__name__)

# 2 added custom classes, 3 other architectures, and 4 how the model is prompted and sampled.
FORMAT_VERSION = 4
TOKENIZER = "tokenizer.json"
COMPANIONS = (TOKENIZER, TEMPLATE, TOKENIZER_CONFIG, GENERATION_CONFIG)  # of config.json, if there are any


def is_ours(folder: Path) -> bool:
    """Whether freetf wrote the folder's config.json."""
    stored = read_config_json(folder)
    return "format_version" in stored and stored.get("model_type") == "freetf"


def config_entries(config: FreeTransformerConfig) -> dict[str, Any]:
    """The fields that config.json holds. The template and `sampling` go where transformers finds them."""
    return {name: value for name, value in config.without_chat().items() if name != "sampling"}


def read_description(folder: Path) -> tuple[FreeTransformerConfig, Tokenizer]:
    if (folder / checkpoint.MANIFEST).exists():
        checkpoint.verify(folder, (CONFIG, *COMPANIONS))
    config = replace(read_config(folder), **read_chat_fields(folder), sampling=read_sampling(folder))
    tokenizer = read_tokenizer(folder)
    if "bos_id" not in read_config_json(folder):
        config = replace(config, bos_id=_infer_bos_id(folder, config, tokenizer))
    return config, tokenizer


def _infer_bos_id(folder: Path, config: FreeTransformerConfig, tokenizer: Tokenizer) -> int | None:
    """The marker that preceded the documents of a model in format 1 to 3, which does not record it."""
    imported = config.latent_init == "gated"
    start = find_start(tokenizer) if imported else None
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


def stored_bos_id(saved: dict[str, Any], config: FreeTransformerConfig) -> int | None:
    """The `bos_id` of the model in a Lightning checkpoint, which has no tokenizer that could tell it."""
    if "bos_id" in saved["freetf"]:
        return saved["freetf"]["bos_id"]
    if config.latent_init == "gated":
        log.warning(
            "this checkpoint of an imported model does not record its start marker. "
            "If its tokenizer adds one, set model.config.bos_id to that id."
        )
        return None
    return config.eos_id if "CorpusDataModule" in saved and config.chat_template is None else None


def read_config(folder: Path) -> FreeTransformerConfig:
    """What config.json holds, which is all but the chat template and `sampling`."""
    if not is_ours(folder):
        raise UserError(
            f"{folder} is not a freetf model. For a model of transformers, train with init_from, "
            "or call freetf.from_pretrained."
        )
    stored = read_config_json(folder, FORMAT_VERSION)
    try:
        return FreeTransformerConfig(
            **{
                field.name: stored[field.name]
                for field in fields(FreeTransformerConfig)
                if field.name in stored
            }
        )
    except (TypeError, AttributeError) as error:
        raise UserError(f"{folder / CONFIG} has a value of the wrong type ({error}). {RESTORE}") from error


def read_tokenizer(folder: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # tokenizers raises a bare Exception
        raise UserError(f"cannot read {folder / TOKENIZER}: {error}. {RESTORE}") from error


def find_start(tokenizer: Tokenizer) -> int | None:
    """The id of the marker that the tokenizer puts before a text, if it has one."""
    if tokenizer.post_processor is None:
        return None
    if tokenizer.truncation or tokenizer.padding:
        tokenizer = Tokenizer.from_str(tokenizer.to_str())
        tokenizer.no_truncation()
        tokenizer.no_padding()
    # Some text is needed, or a marker that follows the text would come first.
    try:
        marked = tokenizer.encode("a")
    except Exception:  # a tokenizer for some other alphabet; tokenizers raises a bare Exception
        marked = tokenizer.encode("")
    return marked.ids[0] if marked.special_tokens_mask[:1] == [1] else None
