"""A model's config, tokenizer, chat template and sampling settings on disk. Importing this loads no torch."""

import logging
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from freetf.errors import UserError
from freetf.io import parse_yaml, read_json, write_json, write_text
from freetf.model.config import CHAT_FIELDS, FreeTransformerConfig
from freetf.weights import checkpoint
from freetf.weights.locating import CONFIG, RESTORE, RUN_CONFIG, find_run, read_config_json

log = logging.getLogger(__name__)

TEMPLATE, TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"
_FOR_TOOLS = "additional_chat_templates/tool_use.jinja"


def read_chat_fields(folder: Path) -> dict[str, Any]:
    """The config's `chat_template` and `chat_variables`, if the folder has a template."""
    stored: dict[str, Any] = {}
    for name in ("special_tokens_map.json", TOKENIZER_CONFIG):
        stored |= read_json(folder / name) if (folder / name).is_file() else {}
    if not (template := _template(folder, stored.get("chat_template"))):
        return {}
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in stored.items()
        if name.endswith("_token")
    }
    variables = {name: token for name, token in tokens.items() if isinstance(token, str)}
    if not isinstance(template, str) or not isinstance(others := stored.get("chat_variables", {}), dict):
        raise UserError(f"{folder / TOKENIZER_CONFIG} has a value of the wrong type. Restore it.")
    return {"chat_template": template, "chat_variables": variables | others}


def write_chat_files(folder: Path, config: FreeTransformerConfig) -> None:
    """Other settings in the folder's tokenizer_config.json stay."""
    if config.chat_template is None:
        return
    stored = read_json(folder / TOKENIZER_CONFIG) if (folder / TOKENIZER_CONFIG).is_file() else {}
    kept = {name: value for name, value in stored.items() if not name.endswith(("_token", *CHAT_FIELDS))}
    variables = config.chat_variables or {}
    tokens = {name: value for name, value in variables.items() if name.endswith("_token")}
    others = {name: value for name, value in variables.items() if name not in tokens}
    write_json(folder / TOKENIZER_CONFIG, kept | tokens | ({"chat_variables": others} if others else {}))
    write_text(folder / TEMPLATE, config.chat_template)


def _template(folder: Path, inline: Any) -> str | None:
    """Of several named templates, transformers takes "tool_use" if there are tools, and else "default"."""
    try:
        named = (
            {t["name"]: t["template"] for t in inline} if isinstance(inline, list) else {"default": inline}
        )
        for name, file in (("default", TEMPLATE), ("tool_use", _FOR_TOOLS)):
            if (folder / file).is_file():
                named[name] = (folder / file).read_text(encoding="utf-8-sig")
        if not (named.get("default") and named.get("tool_use")):
            return named.get("default")
        # Jinja drops a template's last line break, and the one after a tag.
        for_tools, default = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    except (OSError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"cannot read the chat template in {folder}: {error}. Restore it.") from error
    return "{% if tools is not none %}\n" + for_tools + "{%+ else %}\n" + default + "{%+ endif %}"


GENERATION_CONFIG = "generation_config.json"
_KEYS = ("do_sample", "temperature", "top_k", "top_p")
_DEFAULT_TOP_K = 50  # transformers' own
# What else changes the tokens that transformers draws, each with the value at which it is off.
_OTHERS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_p": 0, "typical_p": 1, "num_beams": 1}


def read_sampling(folder: Path) -> dict[str, Any] | None:
    """The config's `sampling`, as transformers would apply the settings. None if the folder has none."""
    stored = _stored(folder)
    if not stored.keys() & set(_KEYS):
        return None
    if not stored.get("do_sample"):
        return {"temperature": 0.0}
    temperature, top_p = stored.get("temperature", 1.0), stored.get("top_p", 1.0)
    top_k = stored.get("top_k", _DEFAULT_TOP_K)
    if type(top_k) is not int or not all(type(value) in (int, float) for value in (temperature, top_p)):
        raise UserError(f"the temperature, top_k or top_p in {folder} is not a number: correct it.")
    sampling = {"temperature": temperature}
    if top_k > 0:
        sampling["top_k"] = top_k
    if top_p < 1:
        sampling["top_p"] = top_p
    return sampling


def unsupported_settings(folder: Path) -> list[str]:
    """The folder's settings for generation that freetf cannot apply, as key=value."""
    stored = _stored(folder)
    return [f"{key}={stored[key]}" for key, off in _OTHERS.items() if stored.get(key, off) != off]


def write_sampling(folder: Path, sampling: dict[str, Any] | None) -> None:
    """The file's other keys stay."""
    if not sampling:
        return
    path, settings = folder / GENERATION_CONFIG, {"do_sample": True, "top_k": 0} | sampling
    kept = {key: value for key, value in read_json(path).items() if key not in _KEYS} if path.exists() else {}
    write_json(path, kept | ({"do_sample": False} if sampling.get("temperature") == 0 else settings))


def _stored(folder: Path) -> dict[str, Any]:
    """The keys that are set. Like transformers, it reads config.json if there is no other file."""
    path = next((folder / name for name in (GENERATION_CONFIG, CONFIG) if (folder / name).is_file()), None)
    return {key: value for key, value in read_json(path).items() if value is not None} if path else {}


# 2 added custom classes, 3 other architectures, and 4 how the model is prompted and sampled.
FORMAT_VERSION = 4
TOKENIZER = "tokenizer.json"
COMPANIONS = (TOKENIZER, TEMPLATE, TOKENIZER_CONFIG, GENERATION_CONFIG)  # of config.json, if there are any


def is_ours(folder: Path) -> bool:
    """Whether freetf wrote the folder's config.json."""
    stored = read_config_json(folder)
    return "format_version" in stored and stored.get("model_type") == "freetf"


def stored_class(folder: Path) -> str | None:
    """The name of the custom class of the model in a model folder or checkpoint; None for the stock model."""
    return read_config_json(folder).get("model_class")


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
