"""From Hydra overrides to typed settings."""

import difflib
import logging
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, fields, make_dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from freetf.config.arguments import CONFIG_FLAG, GROUPS, SEARCH_PATH, escaped, key_of, plain_arguments, quoted
from freetf.config.schema import NO_KEYS, TARGET, RunConfig, flatten
from freetf.config.stored import STARTING_KEYS, Recipe, make_recipe, way_to_train
from freetf.config.targets import find_class as find_class
from freetf.config.targets import instantiate as instantiate
from freetf.data.config import VALIDATION_KEYS
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.runs.folder import RunFolder, resume_argument
from freetf.runs.naming import run_dir_of, unfinished_runs

log = logging.getLogger(__name__)

# Keys that say one thing in different units. Where a later one of them is set, it replaces the first.
_ALTERNATIVES = (
    ("train", ("steps", "epochs", "tokens")),
    ("optimizer", ("warmup", "warmup_steps")),
    ("optimizer", ("decay", "decay_steps")),
)
_PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_MAPPINGS = ("rope_scaling", "chat_variables")  # Hydra can add a key only to a mapping that exists
# The model's keys with no values, so that those which were set can be told from the rest.
_ModelKeys = make_dataclass(
    "model",
    [
        (f.name, f.type, field(default_factory=dict) if f.name in _MAPPINGS else field(default=MISSING))
        for f in fields(FreeTransformerConfig)
        if f.name not in NO_KEYS
    ]
    + [(TARGET, str, field(default=MISSING))],
)
TrainKeys = make_dataclass(
    "train", [("model", _ModelKeys, field(default_factory=_ModelKeys))], bases=(RunConfig,)
)

# Their values are paths or names, which are taken as typed: Hydra's grammar rejects or retypes many.
_LITERAL = re.compile(
    r"(run_dir|init_from|resume|fork|checkpoint|output|(?:tasks\.)?task_dir"
    r"|data\.(?:cache_dir|tokenizer|eos_token)"
    r"|\+*data\.(?:sources\.[\w-]+\.)?(?:path|\w+_field|prompt_template))=(.*)",
    re.DOTALL,
)


def _rate(usual: float | None, others: Mapping[str, float], *, _root_: DictConfig) -> float | None:
    """A preset's `${rate:USUAL,{CASE:OTHER}}`, in which a case is `lora` or an optimizer's name.

    A rate that suits one of them ruins a run of another. No case holds once the user gives `optimizer.lr`.
    """
    if not OmegaConf.is_interpolation(_root_.optimizer, "lr"):
        return usual
    if _root_.train.lora_rank is not None and "lora" in others:
        return others["lora"]
    return others.get(_root_.optimizer.name, usual)


OmegaConf.register_new_resolver("rate", _rate, replace=True)


def quote_literals(overrides: list[str], sweep: bool = False) -> list[str]:
    """Quotes paths for Hydra, unless the user did, or they interpolate or, in a sweep, list several."""
    found = []
    for override in overrides:
        match = _LITERAL.fullmatch(override)
        if match and match[2] != "null" and not re.search(r"^['\"]|\$\{" + "|," * sweep, match[2]):
            override = f"{match[1]}={quoted(match[2])}"
        if re.match(rf"\+?model\.({'|'.join(_MAPPINGS)})[.=]", override):
            override = f"++{override.lstrip('+')}"
        found.append(override)
    return found


def chooses(overrides: list[str], group: str) -> bool:
    return any(override.startswith(f"{group}=") for override in overrides)


def register(name: str, schema: Any) -> DictConfig:
    return _train_schema() if schema is TrainKeys else _register(name, schema)


@cache
def _train_schema() -> DictConfig:
    """Building it takes a third of the time that reading the settings does."""
    return _register("train", TrainKeys)


def _register(name: str, schema: Any) -> DictConfig:
    node = OmegaConf.structured(escaped(schema))
    ConfigStore.instance().store(f"{name}_schema", node)
    return node


def compose_settings(
    name: str, schema: Any, overrides: list[str], values: Mapping[str, Any] | None = None
) -> tuple[DictConfig, dict[str, Any]]:
    """conf/`name`.yaml over `schema`, then the overrides and `values`; and each group's option."""
    base = register(name, schema)
    if stray := [override for override in overrides if "=" not in override and not override.startswith("~")]:
        raise UserError(
            f"cannot read {stray[0]!r}: arguments take the form key=value. --help lists the keys."
        )
    with _explaining(base):
        composed = _compose(name, overrides, return_hydra_config=True)
        for key, value in (values or {}).items():
            OmegaConf.update(composed, key, value, force_add=True)
        choices = dict(composed.hydra.runtime.choices)
        plain: Any = OmegaConf.to_container(
            OmegaConf.masked_copy(composed, [str(k) for k in composed if k != "hydra"])
        )
        # Merging once more catches the unknown keys that a leading + gets past Hydra.
        settings = OmegaConf.merge(base, plain)
        assert isinstance(settings, DictConfig)
        _keep_prices(settings.data, plain["data"])
        _choose_validation(settings, [*map(key_of, overrides), *(values or ())])
        # Only a check. Resolved in place, an escaped ${ would be interpolated when it is next read.
        OmegaConf.to_container(settings, resolve=True)
    return settings, choices


def _keep_prices(source: DictConfig, unresolved: Mapping[str, Any]) -> None:
    """In a prompt template, `${price}` is a dollar sign before a field, and no interpolation."""
    if isinstance(template := unresolved.get("prompt_template"), str):
        source.prompt_template = re.sub(r"(?<!\\)\$(?=\{\w+\})", r"\\$", template)
    for name, part in unresolved.get("sources", {}).items():
        if isinstance(part, dict):
            _keep_prices(source.sources[name], part)


def _choose_validation(settings: DictConfig, given: Collection[str]) -> None:
    """A way to validate that is among the `given` keys replaces that of a preset or a stored run."""
    others = [key for key in VALIDATION_KEYS if f"data.{key}" not in given]
    if any(settings.data[key] is not None for key in VALIDATION_KEYS if key not in others):
        for key in others:
            settings.data[key] = None


def _compose(name: str, overrides: list[str], **options: bool) -> DictConfig:
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return compose(name, quote_literals(overrides), **options)


@contextmanager
def _explaining(schema: DictConfig, where: str = "") -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(where + _explain(error, schema)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"cannot read a preset: {' '.join(str(error).split())}. Mend its YAML.") from None
    except (ValueError, OverflowError) as error:
        if isinstance(error, OverflowError) or "integer string conversion" in str(error):
            raise UserError(f"{where}a number is far too large: give a smaller one.") from None
        if not str(error).startswith("Config group override"):
            raise
        raise UserError("a group takes a preset's name, as in model=free_tiny: --help lists them.") from None
    except RecursionError:
        raise UserError(f"{where}a setting is nested too deep: give a plain value or list.") from None


def plain_values(node: DictConfig) -> dict[str, Any]:
    """As a dictionary, without the model's keys that are not set."""
    values: Any = OmegaConf.to_container(node, resolve=True)
    if "model" in values:
        values["model"] = {key: value for key, value in values["model"].items() if value not in (MISSING, {})}
    return values


def to_object(node: Any) -> Any:
    try:
        return OmegaConf.to_object(node)
    except OmegaConfBaseException as error:
        raise UserError(_explain(error, node)) from None


def _explain(error: BaseException, schema: DictConfig) -> str:
    text = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"there is no {group}={option}: choose one of {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return f"cannot read {error.override!r}: quote the value, as in \"key='a,b'\"."
    if text.startswith("Ambiguous value"):
        return f"{text.splitlines()[0]}: add --multirun to sweep over the values."
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    key = getattr(cause, "full_key", None)
    if key == "tasks" and "DictConfig" in str(cause):  # as `freetf eval` takes it
        return "in training, tasks is a group of keys: give tasks.names=[a,b]."
    unknown = re.match(r"Could not override '([^']*)'", text)
    if preset := re.match(r"In '([^']*)': .*\n(.*)\n\s*full_key: (.*)", text):
        if preset[3] == "experiment":
            return f"{preset[1]}.yaml must begin with the line `# @package _global_`."
        return f"in {preset[1]}.yaml, {preset[3]}: {preset[2]}. --help lists the keys."
    if unknown or re.match("Key '.*' (is )?not in", str(cause)):
        key = unknown[1] if unknown else key
        close = difflib.get_close_matches(str(key), _keys(schema), 1, 0.7)
        return f"unknown key {key}: " + (f"did you mean {close[0]}?" if close else "--help lists the keys.")
    reason = (str(cause).strip() or text).splitlines()[0]
    return f"{key}: {reason}. --help lists the keys." if key else f"{reason}. --help lists the keys."


def _keys(node: Any, prefix: str = "") -> list[str]:
    tree: Any = OmegaConf.to_container(node) if isinstance(node, DictConfig) else node
    nested = [
        key
        for name, value in tree.items()
        if isinstance(value, dict)
        for key in _keys(value, f"{prefix}{name}.")
    ]
    return [f"{prefix}{name}" for name in tree] + nested


def with_recipe(
    arguments: Sequence[str], values: Mapping[str, Any] | None = None
) -> tuple[Recipe, list[str], list[str]]:
    """Hands Hydra the keys of `--config`, `resume` and `fork`, as a preset that comes after all others.

    Also returns the overrides that choose it, and the command line's own.
    """
    arguments, values = plain_arguments(arguments), values or {}
    files = [
        Path(word.removeprefix(CONFIG_FLAG)).expanduser()
        for word in arguments
        if word.startswith(CONFIG_FLAG)
    ]
    overrides = [word for word in arguments if not word.startswith(CONFIG_FLAG)]
    search = [override for override in overrides if override.startswith(SEARCH_PATH)]
    groups = dict(o.split("=", 1) for o in overrides if o.partition("=")[0] in GROUPS and "=" in o)
    if not (files or {"resume", "fork", "cooldown"} & {*map(key_of, overrides), *values}):
        return Recipe(), [], overrides
    schema = register("train", TrainKeys)

    def preset_values(chosen: Mapping[str, str]) -> dict[str, Any]:
        ConfigStore.instance().store(
            "presets", {"defaults": [{group: None} for group in (*GROUPS[1:], GROUPS[0])]}
        )
        found: Any = OmegaConf.to_container(_compose("presets", [*search, *map("=".join, chosen.items())]))
        return found

    with _explaining(schema):
        named = quote_literals([o for o in overrides if key_of(o) in STARTING_KEYS and "=" in o])
        starting = {o.key_or_group: o.value() for o in OverridesParser.create().parse_overrides(named)}
        starting |= {key: values[key] for key in STARTING_KEYS if key in values}
        keys = [*map(key_of, overrides), *values]
        recipe = make_recipe(next(iter(files), None), starting, keys, groups, preset_values)
    added = [f"{group}={option}" for group, option in recipe.groups.items() if group not in groups]
    if recipe.values:
        with _explaining(schema, f"in {' or '.join(map(str, recipe.sources))}, "):
            OmegaConf.merge(schema, recipe.values)
        model = recipe.values.get("model", {})
        for name in _MAPPINGS:
            if model.get(name, {}) is None and any(key.startswith(f"model.{name}.") for key in keys):
                del model[name]
        ConfigStore.instance().store("given", recipe.values, group="recipe", package="_global_")
        added.append("+recipe=given")
        # The command that removed a source must also resume the run, whose settings no longer have it.
        kept = {f"~data.sources.{name}" for name in recipe.values.get("data", {}).get("sources", ())}
        overrides = [o for o in overrides if o in kept or not re.fullmatch(r"~data\.sources\.[\w-]+", o)]
    return recipe, added, overrides


def forced(overrides: list[str]) -> list[str]:
    """With `++` for `+`, as a recipe may already hold a key that the command line adds."""
    return [re.sub(r"^\+(?=[^+=/]*\.)", "++", override) for override in overrides]


def compose_run(
    arguments: Sequence[str], values: Mapping[str, Any] | None = None
) -> tuple[DictConfig, dict[str, Any], Recipe]:
    """The keys of `train`, not yet checked; each group's option; and the recipe among them."""
    recipe, added, own = with_recipe(arguments, values)
    overrides = [*added, *forced(own)] if recipe.values else [*added, *own]
    node, choices = compose_settings("train", TrainKeys, overrides, values)
    if node.init_from is not None and not chooses(overrides, "model"):
        node, choices = compose_settings("train", TrainKeys, [*overrides, "model=inherited"], values)
    _choose_validation(node, recipe.typed)
    layers = ([*map(key_of, own), *(values or ())], recipe.typed)
    deciding = next((keys for keys in layers if {"data.seq_len", "data.max_seq_len"} & {*keys}), None)
    if deciding and "data.max_seq_len" not in deciding:  # a window that the user gives does not grow
        node.data.max_seq_len = None
    return node, choices, recipe


def read_run_config(
    overrides: Sequence[str], values: Mapping[str, Any] | None = None, own_data: bool = False
) -> tuple[RunConfig, dict[str, Any]]:
    """The settings of `train` and `prepare`, with all their faults reported at once.

    Beside them is each group's option, the Recipe under "recipe", and under "given" the keys that the user
    set. With `own_data`, the caller brings the data.
    """
    node, choices, recipe = compose_run(overrides, values)
    typed = [*map(key_of, plain_arguments(overrides)), *(values or ())]
    given = [*recipe.typed, *typed]
    choices |= {"recipe": recipe, "given": given}
    model = plain_values(node)["model"]
    parts = {f.name: node[f.name] for f in fields(RunConfig) if f.name != "model"}
    settings = RunConfig(
        model, **{k: to_object(v) if OmegaConf.is_config(v) else v for k, v in parts.items()}
    )
    _keep_last_choices(settings, given)
    if settings.fork is not None:
        settings.fork = str(Path(settings.fork).expanduser().absolute())
    problems = settings.problems()
    if settings.resume and not _same_folder(settings.resume, settings.run_dir or ""):
        problems.append(
            "resume goes on in the run's own folder: leave out run_dir, or give fork= for a new run"
        )
    if settings.init_from is None:
        try:
            FreeTransformerConfig(**settings.model_fields)
        except UserError as error:
            problems.append(str(error))
    way = way_to_train(settings.optimizer.name, settings.train.lora_rank)
    switched = {*typed} & {"optimizer", "optimizer.name", "train.lora_rank"}
    if switched and recipe.rate_for not in (None, way) and "optimizer.lr" not in typed:
        problems.append(
            f"the rate in {recipe.sources[0]} is for {recipe.rate_for}, not {way}: give optimizer.lr too"
        )
    if problems:
        raise UserError("; ".join(problems) + ".")
    if settings.init_from and not (own_data or settings.resume or settings.fork or settings.dry_run):
        _require_data(settings, choices)
    return settings, choices


def _keep_last_choices(settings: RunConfig, keys: Sequence[str]) -> None:
    """Of keys that replace each other, the last among the user's `keys` holds, whatever a preset says."""
    for section, names in _ALTERNATIVES:
        part = getattr(settings, section)
        given = {f"{section}.{name}": name for name in names if getattr(part, name) is not None}
        if chosen := [given[key] for key in keys if key in given]:
            for rival in set(names[1:]) - {chosen[-1]}:
                setattr(part, rival, None)


def read_command(arguments: Sequence[str]) -> tuple[RunConfig, Path]:
    """The settings of `freetf train`, and its run folder."""
    settings, choices = read_run_config(arguments)
    if ignored := choices["recipe"].ignored_run_dir:
        log.info(f"The stored run_dir is not used: give resume={ignored} to go on with that run.")
    run_dir = run_dir_of(settings, choices)
    if not settings.dry_run and (earlier := unfinished_runs(settings, choices)):
        raise UserError(
            "an earlier release, whose defaults differ, left a run unfinished that fits this command. "
            f"Go on with it by {' or '.join(map(resume_argument, earlier))}, "
            f"or start a new run by adding run_dir={run_dir}"
        )
    return settings, run_dir


def _require_data(settings: RunConfig, choices: dict[str, Any]) -> None:
    """The default data suits a first run from scratch. Nobody means to tune a trained model on it."""
    if settings.data.source != "stdlib" or choices["data"] or "data.source" in choices["given"]:
        return
    run_dir = run_dir_of(settings, choices)
    begun = [run_dir] if RunFolder(run_dir).holds_work() else unfinished_runs(settings, choices)
    raise UserError(
        f"there is no data to tune {settings.init_from} on: give data=files data.path=..., "
        "or data=stdlib for the source of Python's standard library."
        + "".join(f"\nTo go on with the run that has begun, give {resume_argument(run)}" for run in begun)
    )


def _same_folder(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def as_settings(
    given: Sequence[str] | Mapping[str, Any] | RunConfig,
    run_dir: str | PathLike | None = None,
    own_data: bool = False,
) -> RunConfig:
    """From the command's arguments, or the same as a dictionary: {"model": "free_tiny", "train.steps": 9}."""
    if isinstance(given, RunConfig):
        return given
    # A fork that has begun there has its settings there.
    place = {} if run_dir is None else {"run_dir": escaped(os.fspath(run_dir))}
    if not isinstance(given, Mapping):
        return read_run_config(
            shlex.split(given) if isinstance(given, str) else list(given), place, own_data
        )[0]
    values = {key: os.fspath(v) if isinstance(v, PathLike) else v for key, v in flatten(given).items()}
    groups = [f"{key}={values.pop(key)}" for key in list(values) if key in GROUPS]
    return read_run_config(groups, values | place, own_data)[0]
