"""From a command's arguments to a tree of values, through Hydra, whose errors it puts in plain words."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field, fields, is_dataclass, make_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from freetf.config.keys import Tree, flatten
from freetf.config.schema import NO_KEYS, TARGET, EvalConfig, RunConfig, list_keys
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

_PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

CONFIG_FLAG, SEARCH_PATH = "--config=", "hydra.searchpath="
GROUPS = ("experiment", "model", "data", "optimizer", "trainer", "logger")
MODEL_MAPPINGS = ("rope_scaling", "chat_variables")  # the model's keys that can be set entry by entry

# Their values are paths or names, which are taken as typed: Hydra's grammar rejects or retypes many.
_LITERAL = re.compile(
    r"(run_dir|init_from|resume|fork|checkpoint|output|(?:tasks\.)?task_dir"
    r"|data\.(?:cache_dir|tokenizer|eos_token)"
    r"|\+*data\.(?:sources\.[\w-]+\.)?(?:path|\w+_field|prompt_template))=(.*)",
    re.DOTALL,
)


def compose_train(overrides: list[str], values: Mapping[str, Any]) -> tuple[Tree, dict[str, str | None]]:
    """The values of `train`, of whose model only those that are set; and the preset of each group.

    `values`, by dotted key, come after the overrides.
    """
    return _compose("train", _train_schema(), overrides, values)


def compose_eval(defaults: EvalConfig, overrides: list[str]) -> Tree:
    """The values of `eval`."""
    schema = OmegaConf.structured(escaped(defaults))
    ConfigStore.instance().store("eval_schema", schema)
    return _compose("eval", schema, overrides, {})[0]


def preset_values(presets: Mapping[str, str], search_path: list[str]) -> Tree:
    """The keys of `train` that these presets set."""
    experiment, *others = GROUPS
    ConfigStore.instance().store("presets", {"defaults": [{group: None} for group in (*others, experiment)]})
    with _explaining("train"), initialize_config_dir(str(CONF), version_base="1.3"):
        found: Any = OmegaConf.to_container(
            compose("presets", [*search_path, *map("=".join, presets.items())])
        )
    return found


def as_last_preset(values: Tree, origin: str) -> str:
    """The override that applies these keys of `train` after all presets. Errors name their `origin`."""
    with _explaining("train", f"in {origin}, "):
        OmegaConf.merge(_train_schema(), values)
    ConfigStore.instance().store("given", values, group="inherited", package="_global_")
    return "+inherited=given"


def split_arguments(arguments: Iterable[str]) -> tuple[Path | None, list[str]]:
    """The file of `--config`, and the other arguments as overrides."""
    words, overrides = iter(arguments), []
    files: list[Path] = []
    folders: list[Path] = []
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in ("--config", "--config-dir", "-cd"):
            if not (value := value if equals else next(words, "")):
                raise UserError(f"{flag} needs a path after it.")
            (files if flag == "--config" else folders).append(Path(value).expanduser())
        elif flag in ("--config-path", "-cp", "--config-name", "-cn", "--cfg"):
            raise UserError(
                f"there is no {flag}: --config FILE reads keys, --config-dir FOLDER adds presets, "
                "and --help shows the settings."
            )
        else:
            overrides.append(without_dashes(word))
    if len(files) > 1:
        raise UserError("give --config once. Settings that several files share can go into a preset.")
    if folders:
        if any(word.startswith(SEARCH_PATH) for word in overrides):
            raise UserError("--config-dir sets hydra.searchpath: give only one of the two.")
        overrides.insert(0, f"{SEARCH_PATH}[{','.join(map(_search_entry, folders))}]")
    return next(iter(files), None), overrides


def _search_entry(folder: Path) -> str:
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder} is no folder: give one that holds experiment/NAME.yaml.")
    return quoted(f"file://{folder.absolute()}")


def without_dashes(argument: str) -> str:
    """`--key=value` as `key=value`. A wandb agent writes its arguments so, and null as Python does."""
    match = re.fullmatch(r"--(\+*[\w.]+)=(.*)", argument, re.DOTALL)
    return f"{match[1]}={'null' if match[2] == 'None' else match[2]}" if match else argument


def quote_literals(overrides: list[str], sweep: bool = False) -> list[str]:
    """Quotes paths for Hydra, unless the user did, or they interpolate or, in a sweep, list several."""
    meant_for_hydra = r"^['\"]|\$\{|," if sweep else r"^['\"]|\$\{"
    found = []
    for override in overrides:
        match = _LITERAL.fullmatch(override)
        if match and match[2] != "null" and not re.search(meant_for_hydra, match[2]):
            override = f"{match[1]}={quoted(match[2])}"
        if re.match(rf"\+?model\.({'|'.join(MODEL_MAPPINGS)})[.=]", override):
            override = f"++{override.lstrip('+')}"
        found.append(override)
    return found


def quoted(text: str) -> str:
    """The text as a string in Hydra's grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def forced(override: str) -> str:
    """The override with `++` for `+`, since a file or a stored run may already hold the key that it adds."""
    return re.sub(r"^\+(?=[^+=/]*\.)", "++", override)


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def chooses(overrides: Iterable[str], key: str) -> bool:
    return any(override.startswith(f"{key}=") for override in overrides)


def parse_values(overrides: list[str]) -> dict[str, Any]:
    """The overrides' values by key, uninterpolated."""
    with _explaining("train"):
        parsed = OverridesParser.create().parse_overrides(quote_literals(overrides))
    return {override.key_or_group: override.value() for override in parsed}


def escaped(value: Any) -> Any:
    """A copy of settings in which OmegaConf takes each `${` as text, and not as an interpolation."""
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **escaped(vars(value)))
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@cache
def _train_schema() -> DictConfig:
    """RunConfig with the model's keys and no values for them, so that those which were set stand out."""
    keys: list[Any] = [
        # Hydra can add an entry only to a mapping that exists.
        (f.name, f.type, field(default_factory=dict) if f.name in MODEL_MAPPINGS else field(default=MISSING))
        for f in fields(FreeTransformerConfig)
        if f.name not in NO_KEYS
    ]
    model = make_dataclass("model", [*keys, (TARGET, str, field(default=MISSING))])
    train = make_dataclass("train", [("model", model, field(default_factory=model))], bases=(RunConfig,))
    schema = OmegaConf.structured(train)
    ConfigStore.instance().store("train_schema", schema)
    return schema


def _compose(
    command: str, schema: DictConfig, overrides: list[str], values: Mapping[str, Any]
) -> tuple[Tree, dict[str, str | None]]:
    if stray := [override for override in overrides if "=" not in override and not override.startswith("~")]:
        raise UserError(
            f"cannot read {stray[0]!r}: arguments take the form key=value. --help lists the keys."
        )
    with _explaining(command), initialize_config_dir(str(CONF), version_base="1.3"):
        composed = compose(command, quote_literals(overrides), return_hydra_config=True)
        for key, value in values.items():
            OmegaConf.update(composed, key, value, force_add=True)
        tree: Any = OmegaConf.to_container(composed)
        presets = tree.pop("hydra")["runtime"]["choices"]
        _escape_template_dollars(tree["data"])
        # Merging once more catches the unknown keys that a leading + gets past Hydra.
        tree = OmegaConf.to_container(OmegaConf.merge(schema, tree), resolve=True)
    if "model" in tree:
        tree["model"] = {key: value for key, value in tree["model"].items() if value not in (MISSING, {})}
    if missing := [key for key, value in flatten(tree).items() if value == MISSING]:
        raise UserError(f"{missing[0]} has no value: give it one.")
    return tree, presets


def _escape_template_dollars(source: Any) -> None:
    """In a prompt template, `${price}` is a dollar sign before a field, and no interpolation."""
    if not isinstance(source, dict):
        return
    if isinstance(template := source.get("prompt_template"), str):
        source["prompt_template"] = re.sub(r"(?<!\\)\$(?=\{\w+\})", r"\\$", template)
    for part in source.get("sources", {}).values():
        _escape_template_dollars(part)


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
# A preset's `${if_equal:A,B,VALUE}`, for a value that must lapse when another preset changes a key.
OmegaConf.register_new_resolver("if_equal", lambda a, b, value: value if a == b else None, replace=True)


@contextmanager
def _explaining(command: str, where: str = "") -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(where + _explain(error, command)) from None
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


def _explain(error: BaseException, command: str) -> str:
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
    if preset := re.match(r"In '([^']*)': .*\n(.*)\n\s*full_key: (.*)", text):
        if preset[3] == "experiment":
            return f"{preset[1]}.yaml must begin with the line `# @package _global_`."
        return f"in {preset[1]}.yaml, {preset[3]}: {preset[2]}. --help lists the keys."
    unknown = re.match(r"Could not override '([^']*)'", text)
    if unknown or re.match("Key '.*' (is )?not in", str(cause)):
        key = unknown[1] if unknown else key
        keys = [known for known, _, _ in list_keys(RunConfig if command == "train" else EvalConfig)]
        sections = {known.partition(".")[0] for known in keys}
        close = difflib.get_close_matches(str(key), [*keys, *sections], 1, 0.7)
        return f"unknown key {key}: " + (f"did you mean {close[0]}?" if close else "--help lists the keys.")
    reason = (str(cause).strip() or text).splitlines()[0]
    return f"{key}: {reason}. --help lists the keys." if key else f"{reason}. --help lists the keys."
