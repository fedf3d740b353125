"""A folder's chat template, in the files where transformers keeps it."""

from pathlib import Path
from typing import Any

from freetf.errors import UserError
from freetf.model.config import CHAT_FIELDS, FreeTransformerConfig
from freetf.storage import read_json, write_json, write_text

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
