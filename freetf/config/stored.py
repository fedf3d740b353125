"""Settings that are stored in YAML: a file of the user's for `--config`, or a run's config.yaml."""

import glob
import io
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from freetf.config.compose import GROUPS
from freetf.config.keys import Role, Tree, drop, flatten
from freetf.config.schema import NO_KEYS, TARGET, RunConfig, has_role, list_keys
from freetf.data.config import BUILT_IN_TOKENIZERS, DataConfig, SourceConfig
from freetf.errors import UserError

_TYPES = {key: {entry.type, *get_args(entry.type)} for key, _, entry in list_keys(RunConfig)}
_SOURCE = [f"data.{entry.name}" for entry in fields(SourceConfig)] + ["data.sources"]


def read_config_file(path: Path) -> tuple[dict[str, str], Tree]:
    """The presets that the file chooses, by group, and its keys, which may be nested or dotted."""
    tree, spelled = _load(path)
    presets = _defaults(path, tree.pop("defaults", None) or [])
    values: Tree = {}

    def put(key: str, value: Any) -> None:
        *sections, name = key.split(".")
        # YAML reads a folder 1.10 as 1.1, a column `no` as false, and the seed 010 as 8.
        if isinstance(value, int | float) and isinstance(text := spelled.get(key), str):
            kinds = _TYPES.get(key, set()) & {str, int}
            value = text if kinds == {str} or (kinds == {int} and text.isdecimal()) else value
        part: Any = values
        for section in sections:
            part = part.setdefault(section, {}) if isinstance(part, dict) else None
        if not isinstance(part, dict) or name in part:
            raise UserError(f"{path} sets {key} twice: keep one.")
        part[name] = value

    for key, value in tree.items():
        if isinstance(value, dict) and "." not in str(key):
            for name, inner in value.items():
                put(f"{key}.{name}", inner)
        elif key in GROUPS and isinstance(value, list):
            raise UserError(f"{key} in {path} is a list: name one preset, or write keys without dashes.")
        elif key in GROUPS and value is not None:
            presets[key] = str(spelled.get(key, value))
        elif value is not None or key in _TYPES:  # a section may be empty
            put(str(key), value)
    if not (presets or values):
        raise UserError(f"{path} sets nothing: write lines such as `train.steps: 1000`.")
    return presets, values


def _load(path: Path) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The file as Hydra reads YAML, and the spelling of each value by its dotted key."""
    try:
        text = path.read_bytes()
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
    except (ValueError, OmegaConfBaseException, RecursionError) as error:
        raise UserError(f"cannot read {path}: {str(error).splitlines()[0]}.") from error
    return tree, flatten(spelled)


def _defaults(path: Path, entries: Any) -> dict[str, str]:
    """The presets in a defaults list, as an experiment's file has one."""
    with suppress(AttributeError, TypeError):
        pairs = [pair for entry in entries if entry != "_self_" for pair in entry.items()]
        presets = {group.removeprefix("override ").lstrip("/"): option for group, option in pairs}
        if all(group in GROUPS and isinstance(option, str) for group, option in presets.items()):
            return presets
    raise UserError(f"the defaults in {path} must each choose a preset, as `- model: free_tiny` does.")


def is_run_config(values: Tree) -> bool:
    """Whether a run wrote these settings: no user can give `model.eos_id`."""
    return "model.eos_id" in flatten(values)


def add_newer_keys(values: Tree) -> None:
    """Gives a run's config the default of each key that its release lacked, which a preset would else set."""
    for key, _, entry in list_keys(RunConfig):
        section = key.partition(".")[0]
        own_model = section == "model" and has_role(key, Role.RESULT) and not values.get("init_from")
        if (own_model or section in ("train", "optimizer")) and isinstance(values.get(section), dict):
            values[section].setdefault(entry.name, entry.default)


def drop_derived(values: Tree, custom_model: bool = False) -> None:
    """Takes from a run's config what held for one job only, and what the run worked out for itself."""
    drop(values, *(key for key in _TYPES if has_role(key, Role.ONE_JOB)))
    drop(values, *(f"model.{name}" for name in NO_KEYS))
    model, data = values.get("model"), values.get("data")
    if not (isinstance(model, dict) and isinstance(data, dict)):
        return
    if custom_model or TARGET in model:  # arguments that were bound to the class in Python
        drop(model, *(name for name in list(model) if name != TARGET and f"model.{name}" not in _TYPES))
    if not values.get("init_from") and model.get("max_seq_len") == data.get("seq_len"):
        drop(model, "max_seq_len")


def drop_replaced(values: Tree, groups: Collection[str], preset: Tree) -> None:
    """Takes from `values` what the presets of these `groups`, which set the keys in `preset`, replace.

    Only an experiment reaches beyond its own section: a model's preset leaves the optimizer as it is.
    """
    if "experiment" not in groups:
        preset = {section: part for section, part in preset.items() if section in groups}
    sources = [source for tree in (values, preset) if (source := flatten(tree).get("data.source"))]
    if len(sources) == 2 and sources != ["files", "files"]:
        drop(values, *_SOURCE)
    if "model" in groups or "d_model" in preset.get("model", ()):
        drop(values, *(key for key in _TYPES if has_role(key, Role.SHAPE)))
    drop(values, *flatten(preset))


def relocated(data: DataConfig, run: Path) -> DataConfig:
    """A run's stored `data`, with each path that is gone replaced by its match near the run folder.

    That finds the data of a project that has moved; the run's fingerprint must confirm the guess.
    A cache whose place is gone gives way to the default one.
    """

    def found(path: str | None) -> str | None:
        return path and (_find(path, run) or path)

    def source(config: SourceConfig) -> Any:
        return replace(config, path=found(config.path), val_path=found(config.val_path))

    # Told by its folders for each version, since much else is called "cache".
    versions = data.cache_dir and _find(f"{data.cache_dir}/v[0-9]", run)
    cache = str(Path(versions).parent) if versions else data.cache_dir
    local = data.tokenizer not in BUILT_IN_TOKENIZERS and Path(data.tokenizer).is_absolute()
    return replace(
        source(data),
        sources={name: source(part) for name, part in data.sources.items()},
        tokenizer=str(found(data.tokenizer)) if local else data.tokenizer,
        cache_dir=cache if cache and Path(cache).parent.exists() else None,
    )


def _find(stored: str, run: Path) -> str | None:
    """The path if it exists, or else its longest end that does in a folder above the run."""
    path = Path(stored)
    ends = [path.relative_to(folder) for folder in reversed(path.parents)]
    above = dict.fromkeys([*run.absolute().parents[:-1], *run.resolve().parents[:-1]])
    moved = (folder / end for end in ends for folder in above)
    return next((str(found) for found in (path, *moved) if exists(found)), None)


def exists(path: Path) -> bool:
    """Whether the path exists, or as a glob matches anything."""
    base = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    return base == path or any(glob.iglob(str(path.relative_to(base)), root_dir=base, recursive=True))  # noqa: PTH207
