"""Reads the file that `--config` names."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from freetf.errors import UserError
from freetf.parsing import check_yaml
from freetf.runs.arguments import GROUPS
from freetf.runs.keys import list_keys
from freetf.settings import RunConfig

MAX_BYTES = 2**20


def read_recipe(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The presets that the file chooses, by group, and its keys as a tree. They may be nested or dotted."""
    tree, spelled = _load(path)
    groups = _defaults(path, tree.pop("defaults", None) or [])
    values: dict[str, Any] = {}
    types = {name: {key.type, *get_args(key.type)} for name, key in list_keys(RunConfig).items()}

    def put(key: str, value: Any, text: Any) -> None:
        *sections, name = key.split(".")
        if isinstance(value, dict) and not sections:
            for inner in value:
                put(f"{key}.{inner}", value[inner], text.get(inner) if isinstance(text, dict) else None)
            return
        # YAML reads a folder 1.10 as 1.1, a column `no` as false, and the seed 010 as 8.
        if isinstance(value, int | float) and isinstance(text, str):
            kinds = types.get(key, set()) & {str, int}
            value = text if kinds == {str} or (kinds == {int} and text.isdecimal()) else value
        part: Any = values
        for section in sections:
            part = part.setdefault(section, {}) if isinstance(part, dict) else None
        if not isinstance(part, dict) or name in part:
            raise UserError(f"{path} sets {key} twice: keep one.")
        part[name] = value

    for key, value in tree.items():
        if key in GROUPS and not isinstance(value, dict | None):
            if isinstance(value, list):
                raise UserError(f"{key} in {path} is a list: name one preset, or write keys without dashes.")
            groups[key] = str(spelled.get(key, value))
        elif value is not None or key in types:  # a section may be empty
            put(str(key), value, spelled.get(key))
    if not (groups or values):
        raise UserError(f"{path} sets nothing: write lines such as `train.steps: 1000`.")
    return groups, values


def _load(path: Path) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The file as Hydra reads YAML, and the same with each value as it is spelled."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError("it is larger than 1 MiB, so it is no file of settings")
        check_yaml(text)
        if not isinstance(spelled := yaml.load(text, yaml.BaseLoader) or {}, dict):
            raise ValueError("it must hold lines such as `train.steps: 1000`, with a space after the colon")
        tree: Any = OmegaConf.to_container(OmegaConf.load(io.BytesIO(text)))
    except OSError as error:
        cure = "Name a YAML file, such as a run's config.yaml."
        raise UserError(f"cannot read {path}: {error.strerror}. {cure}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cure = "Indent with spaces, give each key once, and quote a value that holds : or #."
        if any(error.problem == f"found duplicate key {group}" for group in GROUPS):
            cure = "Beside a preset such as `model: free_tiny`, write its keys dotted: `model.d_ff: 128`."
        raise UserError(f"cannot read {path}{line}: {error.problem}. {cure}") from error
    except yaml.YAMLError as error:
        raise UserError(f"cannot read {path}: it is not text in UTF-8. Save it as that.") from error
    except (ValueError, OmegaConfBaseException) as error:
        raise UserError(f"cannot read {path}: {str(error).splitlines()[0]}.") from error
    return tree, spelled


def _defaults(path: Path, entries: Any) -> dict[str, str]:
    """The presets in a defaults list, as an experiment's file has one."""
    with suppress(AttributeError, TypeError):
        pairs = [pair for entry in entries if entry != "_self_" for pair in entry.items()]
        groups = {group.removeprefix("override ").lstrip("/"): option for group, option in pairs}
        if all(group in GROUPS and isinstance(option, str) for group, option in groups.items()):
            return groups
    raise UserError(f"the defaults in {path} must each choose a preset, as `- model: free_tiny` does.")
