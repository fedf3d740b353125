"""The flags that commands take beside Hydra's overrides."""

import re
from collections.abc import Iterable
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from freetf.errors import UserError
from freetf.io import check_yaml

CONFIG_FLAG, SEARCH_PATH = "--config=", "hydra.searchpath="
GROUPS = ("experiment", "model", "data", "optimizer", "trainer", "logger")


def without_dashes(argument: str) -> str:
    """`--key=value` as `key=value`. A wandb agent writes its arguments so, and null as Python does."""
    match = re.fullmatch(r"--(\+*[\w.]+)=(.*)", argument, re.DOTALL)
    return f"{match[1]}={'null' if match[2] == 'None' else match[2]}" if match else argument


def plain_arguments(arguments: Iterable[str]) -> list[str]:
    """Hydra's overrides, and `--config=FILE` if a file is given. A second call changes nothing."""
    words, plain = iter(arguments), []
    files: list[str] = []
    folders: list[str] = []
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in ("--config", "--config-dir", "-cd"):
            if not (value := value if equals else next(words, "")):
                raise UserError(f"{flag} needs a path after it.")
            (files if flag == "--config" else folders).append(value)
        elif flag in ("--config-path", "-cp", "--config-name", "-cn", "--cfg"):
            raise UserError(
                f"there is no {flag}: --config FILE reads keys, --config-dir FOLDER adds presets, "
                "and --help shows the settings."
            )
        else:
            plain.append(without_dashes(word))
    if len(files) > 1:
        raise UserError("give --config once. Settings that several files share can go into a preset.")
    if folders and any(word.startswith(SEARCH_PATH) for word in plain):
        raise UserError("--config-dir sets hydra.searchpath: give only one of the two.")
    search = [f"{SEARCH_PATH}[{','.join(quoted(f'file://{_presets(name)}') for name in folders)}]"]
    return [CONFIG_FLAG + name for name in files] + search * bool(folders) + plain


def quoted(text: str) -> str:
    """As a string in Hydra's grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def escaped(value: Any) -> Any:
    """A copy of settings in which OmegaConf takes each `${` as text, and not as an interpolation."""
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **escaped(vars(value)))
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def _presets(name: str) -> Path:
    folder = Path(name).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"--config-dir {name} is no folder: give one that holds experiment/NAME.yaml.")
    for path in (path for group in GROUPS for path in folder.glob(f"{group}/*.yaml")):
        try:
            check_yaml(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {path}: {error}.") from error
    return folder
