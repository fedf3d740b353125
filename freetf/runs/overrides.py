"""From Hydra overrides to typed settings."""

import difflib
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import Any

import hydra.utils
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.settings import TARGET, RunConfig, flatten
from freetf.terminal import echo

_PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_NO_KEYS = ("eos_id", "stop_ids")  # The data or the starting model decides them.
# The model's keys with no values, so that those which were set can be told from the rest.
_ModelKeys = make_dataclass(
    "model",
    [
        (f.name, f.type, field(default=MISSING))
        for f in fields(FreeTransformerConfig)
        if f.name not in _NO_KEYS
    ]
    + [(TARGET, str, field(default=MISSING))],
)
TrainKeys = make_dataclass(
    "train", [("model", _ModelKeys, field(default_factory=_ModelKeys))], bases=(RunConfig,)
)

# Their values are paths or names, which are taken as typed: Hydra's grammar rejects or retypes many.
_LITERAL = re.compile(
    r"(run_dir|init_from|checkpoint|output|task_dir|data\.(?:cache_dir|tokenizer|eos_token)"
    r"|\+*data\.(?:sources\.[\w-]+\.)?(?:path|\w+_field))=(.*)",
    re.DOTALL,
)


def quote_literals(overrides: list[str], sweep: bool = False) -> list[str]:
    """Quotes paths for Hydra, unless the user did, or they interpolate or, in a sweep, list several."""
    quoted = []
    for override in overrides:
        match = _LITERAL.fullmatch(override)
        if match and match[2] != "null" and not re.search(r"^['\"]|\$\{" + "|," * sweep, match[2]):
            escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), match[2])
            override = f"{match[1]}='{escaped}'"
        if override.startswith("model.rope_scaling={"):  # Hydra merges a mapping only into one that exists
            override = f"++{override}"
        quoted.append(override)
    return quoted


def chooses(overrides: list[str], group: str) -> bool:
    return any(override.startswith(f"{group}=") for override in overrides)


def register(name: str, schema: Any) -> DictConfig:
    node = OmegaConf.structured(schema)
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
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            composed = compose(name, quote_literals(overrides), return_hydra_config=True)
        for key, value in (values or {}).items():
            OmegaConf.update(composed, key, value, force_add=True)
        choices = dict(composed.hydra.runtime.choices)
        plain = OmegaConf.to_container(
            OmegaConf.masked_copy(composed, [str(k) for k in composed if k != "hydra"])
        )
        # Merging once more catches the unknown keys that a leading + gets past Hydra.
        settings = OmegaConf.merge(base, plain)
        assert isinstance(settings, DictConfig)
        OmegaConf.resolve(settings)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, base)) from None
    return settings, choices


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
    unknown = re.match(r"Could not override '([^']*)'", text)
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


def read_run_config(
    overrides: list[str], values: Mapping[str, Any] | None = None
) -> tuple[RunConfig, dict[str, Any]]:
    """The settings of `train` and `prepare`, with all their faults reported at once."""
    node, choices = compose_settings("train", TrainKeys, overrides, values)
    if node.init_from is not None and not chooses(overrides, "model"):
        node, choices = compose_settings("train", TrainKeys, [*overrides, "model=inherited"], values)
    model: Any = OmegaConf.to_container(node.model)
    given = {key: value for key, value in model.items() if value != MISSING}
    parts = {f.name: node[f.name] for f in fields(RunConfig) if f.name != "model"}
    settings = RunConfig(
        given, **{k: to_object(v) if OmegaConf.is_config(v) else v for k, v in parts.items()}
    ).with_last_choices(overrides)
    problems = settings.problems()
    if settings.init_from is None:
        try:
            FreeTransformerConfig(**settings.model_fields)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("; ".join(problems) + ".")
    return settings, choices


def as_settings(given: Sequence[str] | Mapping[str, Any] | RunConfig) -> RunConfig:
    """From the command's arguments, or the same as a dictionary: {"model": "free_tiny", "train.steps": 9}."""
    if isinstance(given, RunConfig):
        return given
    if not isinstance(given, Mapping):
        return read_run_config(shlex.split(given) if isinstance(given, str) else list(given))[0]
    values = flatten(given)
    groups = [f"{key}={values.pop(key)}" for key in list(values) if (CONF / key).is_dir()]
    return read_run_config(groups, values)[0]


@contextmanager
def _importing(what: str) -> Iterator[None]:
    """Finds modules in the working directory too, as `python -m` does."""
    sys.path.append(os.getcwd())  # noqa: PTH109
    try:
        yield
    except (HydraException, ImportError, ValueError) as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"cannot build {what}: {reason}. Check its {TARGET} and its arguments.") from error
    finally:
        sys.path.pop()


def find_class(name: str | None, base: type) -> Any:
    """The subclass of `base` that the user named; `base` itself if they named none."""
    if name is None:
        return base
    with _importing(name):
        found = hydra.utils.get_object(name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{name} is not a subclass of {base.__name__}: name one.")
    return found


def instantiate(nodes: Mapping[str, Any], at: str, base: type = object) -> dict[str, Any]:
    """The values, with an object in place of each that has a `_target_`."""
    built: dict[str, Any] = {}
    for name, node in nodes.items():
        with _importing(f"{at}.{name}"):
            built |= hydra.utils.instantiate({name: node}, _convert_="all")
        if not isinstance(built[name], base):
            raise UserError(f"{at}.{name} is no {base.__name__}: name a class with +{at}.{name}.{TARGET}=.")
    return built


def print_help(usage: str, name: str, schema: Any, groups: list[str], overrides: list[str]) -> None:
    """The usage, each group's options, and every key with the value that it would have."""
    echo(usage, "", sep="\n")
    for group in groups:
        echo(f"{group}={'|'.join(sorted(path.stem for path in (CONF / group).glob('*.yaml')))}")
    node, _ = compose_settings(name, schema, [o for o in overrides if o not in ("-h", "--help")])
    echo("", OmegaConf.to_yaml(node).replace(MISSING, "(unset)"), sep="\n", end="")


def wants_help(arguments: list[str]) -> bool:
    return "-h" in arguments or "--help" in arguments
