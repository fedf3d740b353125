"""A stored model's description: its config, tokenizer, chat template and sampling settings.

Model folders and checkpoints keep these in the files where transformers does. Importing this loads no torch.
"""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from freetf.errors import UserError
from freetf.io import read_json, write_json, write_text
from freetf.legacy.weights import folder_bos_id
from freetf.model.config import CHAT_FIELDS, FreeTransformerConfig
from freetf.weights import checkpoint
from freetf.weights.locating import CONFIG, RESTORE, read_config_json

# 2 added custom classes, 3 other architectures, and 4 how the model is prompted and sampled.
FORMAT_VERSION = 4
ARCHITECTURE = "FreetfForCausalLM"  # the class in freetf.hf
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TEMPLATE, _TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
GENERATION_CONFIG = "generation_config.json"
COMPANIONS = (TOKENIZER, TEMPLATE, TOKENIZER_CONFIG, GENERATION_CONFIG)  # of config.json, if there are any
_SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p")
_DEFAULT_TOP_K = 50  # transformers' own
# What else changes the tokens that transformers draws, each with the value at which it is off.
_UNSUPPORTED = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "typical_p": 1,
    "num_beams": 1,
}


def read_description(folder: Path) -> tuple[FreeTransformerConfig, Tokenizer]:
    """The config and the tokenizer of a model folder or checkpoint."""
    if (folder / checkpoint.MANIFEST).exists():
        checkpoint.verify(folder, skip=checkpoint.TENSORS)
    config = replace(_read_config(folder), **read_chat_fields(folder), sampling=read_sampling(folder))
    tokenizer = read_tokenizer(folder)
    if "bos_id" not in read_config_json(folder):
        config = replace(config, bos_id=folder_bos_id(folder, config, find_start(tokenizer)))
    return config, tokenizer


def write_description(
    folder: Path,
    config: FreeTransformerConfig,
    tokenizer: Tokenizer,
    step: int | None,
    model_class: str | None,
    keep_edits: bool = False,
) -> None:
    """Writes the files that `read_description` reads. config.json goes last, and marks the folder as whole.

    With `keep_edits`, the folder has a valid description, and gets only the step and what it lacks.
    """
    if not keep_edits:
        write_text(folder / TOKENIZER, tokenizer.to_str())
    if config.chat_template is not None and not (keep_edits and read_chat_fields(folder)):
        _write_chat_files(folder, config.chat_template, config.chat_variables or {})
    if config.sampling and not (keep_edits and (folder / GENERATION_CONFIG).exists()):
        write_sampling(folder, config.sampling)
    header: dict[str, Any] = {"format_version": FORMAT_VERSION, "model_type": "freetf", "step": step}
    if model_class is not None:
        header["model_class"] = model_class
    else:
        header["architectures"] = [ARCHITECTURE]
    stored = read_config_json(folder) if keep_edits else {}
    kept = {key: value for key, value in stored.items() if key not in (*header, "model_class")}
    write_json(folder / CONFIG, header | config_entries(config) | kept)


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


def _read_config(folder: Path) -> FreeTransformerConfig:
    """What config.json holds, which is all but the chat template and `sampling`."""
    if not is_ours(folder):
        raise UserError(
            f"{folder} is not a freetf model. For a model of transformers, train with init_from, "
            "or call freetf.from_pretrained."
        )
    stored = read_config_json(folder, FORMAT_VERSION)
    known = {field.name for field in fields(FreeTransformerConfig)}
    try:
        return FreeTransformerConfig(**{name: stored[name] for name in known & stored.keys()})
    except (TypeError, AttributeError) as error:
        raise UserError(f"{folder / CONFIG} has a value of the wrong type ({error}). {RESTORE}") from error


def read_tokenizer(folder: Path, cure: str = RESTORE) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # tokenizers raises a bare Exception
        raise UserError(f"cannot read {folder / TOKENIZER}: {error}. {cure}") from error


def find_start(tokenizer: Tokenizer) -> int | None:
    """The id of the BOS marker that the tokenizer puts before a text, if it has one."""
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


def read_chat_fields(folder: Path) -> dict[str, Any]:
    """The config's `chat_template` and `chat_variables`, if the folder has a template."""
    stored = read_optional_json(folder / "special_tokens_map.json")
    stored |= read_optional_json(folder / TOKENIZER_CONFIG)
    if not (template := _read_template(folder, stored.get("chat_template"))):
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


def _write_chat_files(folder: Path, template: str, variables: dict[str, Any]) -> None:
    """Writes the template and its variables. Other keys of tokenizer_config.json stay."""
    stored = read_optional_json(folder / TOKENIZER_CONFIG)
    kept = {name: value for name, value in stored.items() if not name.endswith(("_token", *CHAT_FIELDS))}
    tokens = {name: value for name, value in variables.items() if name.endswith("_token")}
    others = {name: value for name, value in variables.items() if name not in tokens}
    write_json(folder / TOKENIZER_CONFIG, kept | tokens | ({"chat_variables": others} if others else {}))
    write_text(folder / TEMPLATE, template)


def _read_template(folder: Path, inline: Any) -> str | None:
    """The chat template. Of several, it takes "tool_use" if there are tools, as transformers does."""
    try:
        named = (
            {t["name"]: t["template"] for t in inline} if isinstance(inline, list) else {"default": inline}
        )
        for name, file in (("default", TEMPLATE), ("tool_use", _TOOL_TEMPLATE)):
            if (folder / file).is_file():
                named[name] = (folder / file).read_text(encoding="utf-8-sig")
        if not (named.get("default") and named.get("tool_use")):
            return named.get("default")
        # Jinja drops a template's last line break, and the one after a tag.
        for_tools, default = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    except (OSError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"cannot read the chat template in {folder}: {error}. Restore it.") from error
    return "{% if tools is not none %}\n" + for_tools + "{%+ else %}\n" + default + "{%+ endif %}"


def read_sampling(folder: Path) -> dict[str, Any] | None:
    """The config's `sampling`, as transformers would apply the settings. None if the folder has none."""
    stored = _generation_settings(folder)
    if not stored.keys() & set(_SAMPLING_KEYS):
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
    stored = _generation_settings(folder)
    return [f"{key}={stored[key]}" for key, off in _UNSUPPORTED.items() if stored.get(key, off) != off]


def write_sampling(folder: Path, sampling: dict[str, Any]) -> None:
    """Writes the sampling settings as transformers names them. Other keys of the file stay."""
    path, settings = folder / GENERATION_CONFIG, {"do_sample": True, "top_k": 0} | sampling
    kept = {key: value for key, value in read_optional_json(path).items() if key not in _SAMPLING_KEYS}
    write_json(path, kept | ({"do_sample": False} if sampling.get("temperature") == 0 else settings))


def _generation_settings(folder: Path) -> dict[str, Any]:
    """The keys that generation_config.json sets or, as in transformers, config.json in its absence."""
    name = GENERATION_CONFIG if (folder / GENERATION_CONFIG).is_file() else CONFIG
    return {key: value for key, value in read_optional_json(folder / name).items() if value is not None}


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
