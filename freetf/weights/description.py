"""Reads the config and the tokenizer of a model folder or checkpoint. Importing this does not load torch."""

from dataclasses import fields, replace
from pathlib import Path

from tokenizers import Tokenizer

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.weights import checkpoint
from freetf.weights.chat_files import TEMPLATE, TOKENIZER_CONFIG, read_chat_fields
from freetf.weights.locating import CONFIG, RESTORE, read_config_json

FORMAT_VERSION = 1
# Only for a folder that names a class, which a reader of version 1 would open as the stock model.
CUSTOM_VERSION = 2
# Only for a model that sets one of these fields, which an earlier reader would not heed.
ARCHITECTURE_VERSION = 3
TOKENIZER = "tokenizer.json"


def is_ours(folder: Path) -> bool:
    """Whether freetf wrote the folder's config.json."""
    return "format_version" in read_config_json(folder)


def read_description(folder: Path) -> tuple[FreeTransformerConfig, Tokenizer]:
    if (folder / checkpoint.MANIFEST).exists():
        checkpoint.verify(folder, (CONFIG, TOKENIZER, TEMPLATE, TOKENIZER_CONFIG))
    config, tokenizer = replace(read_config(folder), **read_chat_fields(folder)), read_tokenizer(folder)
    if "bos_id" not in read_config_json(folder):
        imported = config.latent_init == "gated"
        config.bos_id = find_start(tokenizer) if imported else config.eos_id
    return config, tokenizer


def read_config(folder: Path) -> FreeTransformerConfig:
    """What config.json holds, which is all but the chat template."""
    if not is_ours(folder):
        raise UserError(
            f"{folder} is not a freetf model. For a model of transformers, train with init_from, "
            "or call freetf.from_pretrained."
        )
    stored = read_config_json(folder, ARCHITECTURE_VERSION)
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
