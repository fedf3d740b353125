"""The keys between the presets and the command line: a stored run's, and above them those of a file."""

import io
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from freetf.config.arguments import GROUPS, escaped
from freetf.config.identity import code_in, repeat_error
from freetf.config.moved import relocated
from freetf.config.schema import NO_KEYS, TARGET, RunConfig, flatten, list_keys
from freetf.data.config import DataConfig, SourceConfig
from freetf.errors import UserError
from freetf.io import check_yaml
from freetf.runs.folder import RECORD, RunFolder
from freetf.runs.fork import Parent, cooldown_settings, forked_checkpoint, run_around
from freetf.weights.checkpoint import list_checkpoints
from freetf.weights.locating import RUN_CONFIG

MAX_BYTES = 2**20


def read_recipe(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The presets that the file chooses, by group, and its keys as a tree. They may be nested or dotted."""
    tree, spelled = _load(path)
    groups = _defaults(path, tree.pop("defaults", None) or [])
    values: dict[str, Any] = {}
    types = {key: {entry.type, *get_args(entry.type)} for key, _, entry in list_keys(RunConfig)}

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


STARTING_KEYS = ("resume", "fork", "cooldown", "run_dir")  # which decide where the settings come from
_SOURCE = [f"data.{part.name}" for part in fields(SourceConfig)] + ["data.sources"]
_TOKENIZER = ("data.tokenizer", "data.vocab_size")
_SHAPE = [
    f"model.{name}"
    for name in (
        "vocab_size", "d_model", "n_layers", "n_heads", "n_kv_heads", "head_dim", "d_ff", "embedding_rank",
        "tie_embeddings", "qkv_bias", "norm_eps", "rope_theta", "latent_groups",
    )
]  # fmt: skip

Tree = dict[str, Any]


@dataclass
class Recipe:
    name: str | None = None  # for a default folder
    groups: dict[str, str] = field(default_factory=dict)  # the presets that the file chooses
    values: Tree = field(default_factory=dict)
    typed: list[str] = field(default_factory=list)  # the keys that the file sets
    sources: list[Path] = field(default_factory=list)  # the files that `values` come from
    ignored_run_dir: str | None = None
    rate_for: str | None = None  # the `way_to_train` that its rate suits, if the file is a run's config.yaml


def way_to_train(optimizer: str, lora_rank: int | None) -> str:
    """What a learning rate is chosen for, in words. The rate of one way ruins a run of another."""
    return optimizer if lora_rank is None else f"{optimizer} with LoRA"


def make_recipe(
    file: Path | None,
    starting: Mapping[str, Any],
    keys: Collection[str],
    groups: Mapping[str, str],
    preset_values: Callable[[Mapping[str, str]], Tree],
) -> Recipe:
    """For a command line that sets `keys`, chooses `groups`, and gives these of the STARTING_KEYS.

    `preset_values` gives the keys that some presets set.
    """
    recipe = Recipe()
    if file is not None:
        recipe = Recipe(file.stem, *read_recipe(file), sources=[file])
        if "eos_id" in recipe.values.get("model", ()):  # which only a run's config.yaml has
            recipe.ignored_run_dir = None if "run_dir" in starting else recipe.values.get("run_dir")
            if optimizer := (flat := flatten(recipe.values)).get("optimizer.name"):
                recipe.rate_for = way_to_train(optimizer, flat.get("train.lora_rank"))
            _start_again(recipe.values, file.parent, starting, keys)
            recipe.values = escaped(recipe.values)
        else:
            starting = {key: recipe.values.get(key) for key in STARTING_KEYS} | dict(starting)
        if groups:
            _give_way(recipe.values, groups, preset_values(groups))
    recipe.typed = list(flatten(recipe.values))
    if not (starting.get("resume") or starting.get("fork")):
        if starting.get("cooldown") is not None:
            raise UserError("cooldown is the length of a fork: give fork=CHECKPOINT too.")
        return recipe

    run, stored = _stored_run(starting, [*recipe.typed, *keys])
    if chosen := recipe.groups | dict(groups):
        tokenizer = {key: stored["data"][key] for key in ("tokenizer", "vocab_size") if key in stored["data"]}
        _give_way(stored, chosen, preset_values(chosen))
        stored["data"] |= tokenizer  # the weights know no other
    recipe.name, recipe.values = f"{run.absolute().name}-fork", _merged(escaped(stored), recipe.values)
    recipe.sources.append(run / RUN_CONFIG)
    return recipe


def _start_again(values: Tree, run: Path, starting: Mapping[str, Any], keys: Collection[str]) -> None:
    """Makes the config.yaml in `run` a recipe."""
    _make_input(values)
    if {"data", *_TOKENIZER} & set(keys):
        _drop(values, "model.vocab_size")
    elsewhere = Path(str(starting.get("run_dir"))).expanduser().resolve() != run.resolve()
    if starting.get("resume") or starting.get("fork"):
        _drop(values, "fork", "cooldown")
    elif elsewhere and (began := forked_checkpoint(run, values.get("fork"))):
        values["fork"] = began


def _stored_run(starting: Mapping[str, Any], keys: list[str]) -> tuple[Path, Tree]:
    """The folder whose settings `resume` or `fork` starts from, and those settings."""
    resume, fork, run_dir = (
        starting.get(key) and Path(str(starting[key])).expanduser() for key in ("resume", "fork", "run_dir")
    )
    if resume:
        if fork or starting.get("cooldown") is not None:
            raise UserError("resume goes on in a run's own folder, and fork in a new one: give one of them.")
        if not (resume / RECORD).is_file():
            fault = "is not a run folder" if resume.exists() else "does not exist"
            cure = "fork= starts from a checkpoint" if run_around(resume) else "`freetf runs` lists the runs"
            raise UserError(f"resume={resume} {fault}: {cure}.")
        return resume, _inherited(resume, keys) | {"run_dir": str(resume)}
    assert fork
    # The same command resumes a fork that has begun, whatever has become of its parent.
    begun = run_dir and list_checkpoints(run_dir) and RunFolder(run_dir).settings().get("fork")
    if run_dir and begun == str(fork.absolute()):
        return run_dir, _inherited(run_dir, keys)
    cooldown = starting.get("cooldown")
    parent = Parent.at(fork) if cooldown is not None or not run_around(fork) else None
    run = parent.folder.path if parent else run_around(fork)
    assert run
    stored = _inherited(run, keys)
    _drop(stored, "fork", "cooldown", "logger.run_name", "logger.notes")
    if parent and cooldown is not None:
        if clash := {"train.steps", "train.epochs", "train.tokens"} & set(keys):
            raise UserError(f"cooldown decides when the fork ends: leave out {min(clash)}.")
        stored = _merged(stored, cooldown_settings(parent, cooldown))
    return run, stored


def _inherited(run: Path, keys: list[str]) -> Tree:
    """A run's settings without any that name code, which a folder is never trusted with."""
    stored = RunFolder(run).settings()
    values, code = deepcopy(stored), code_in(stored)
    sections = {key.partition(".")[0] for key in code}
    # The model and the module are checked later, as freetf.train may be handed them.
    if lacking := sorted(sections - {"model", "module"} - {key.partition(".")[0] for key in keys}):
        without = " ".join("tasks.names=[]" if name == "tasks" else f"{name}={{}}" for name in lacking)
        raise UserError(f"{repeat_error(run, stored)}\nTo do without them, give: {without}")
    _drop(values, *code, *sections - {"model", "tasks"})
    _make_input(values, custom="model" in sections)
    try:
        values["data"] = asdict(relocated(DataConfig(**values["data"]), run))
    except TypeError as error:
        raise UserError(f"{run / RUN_CONFIG} has data keys that this freetf lacks: upgrade it.") from error
    return values


def _make_input(values: Tree, custom: bool = False) -> None:
    """Takes from a stored config what held for one job only, and what the run worked out for itself."""
    _drop(
        values,
        "run_dir",
        "resume",
        "train.stop_at",
        "trainer.profiler",
        *(f"model.{name}" for name in NO_KEYS),
    )
    model, data = values.get("model"), values.get("data")
    if not (isinstance(model, dict) and isinstance(data, dict)):
        return
    if custom or TARGET in model:  # arguments that were bound to the class in Python
        _drop(
            values,
            *{f"model.{name}" for name in model}
            - {f"model.{TARGET}", *(key for key, _, _ in list_keys(RunConfig))},
        )
    if not values.get("init_from") and model.get("max_seq_len") == data.get("seq_len"):
        _drop(values, "model.max_seq_len")


def _give_way(values: Tree, groups: Mapping[str, str], preset: Tree) -> None:
    """Makes room for presets that were chosen above `values`. A model's preset leaves the optimizer be."""
    if "experiment" not in groups:
        preset = {section: part for section, part in preset.items() if section in groups}
    old, new = values.get("data"), preset.get("data", {})
    sources = [part.get("source") for part in (old, new) if isinstance(part, dict) and "source" in part]
    if len(sources) == 2 and sources != ["files", "files"]:
        _drop(values, *_SOURCE)
    if "model" in groups or "d_model" in preset.get("model", ()):
        _drop(values, *_SHAPE)
    _drop(values, *flatten(preset))


def _drop(tree: Tree, *keys: str) -> None:
    for key in keys:
        *sections, name = key.split(".")
        part: Any = tree
        for section in sections:
            part = part.get(section) if isinstance(part, dict) else None
        if isinstance(part, dict):
            part.pop(name, None)


def _merged(below: Tree, above: Tree) -> Tree:
    both = {key for key in above if isinstance(below.get(key), dict) and isinstance(above[key], dict)}
    return below | above | {key: _merged(below[key], above[key]) for key in both}
