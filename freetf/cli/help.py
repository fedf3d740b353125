"""`--help` for the commands that take keys."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from freetf.config.compose import CONF, compose_eval
from freetf.config.schema import TARGET, EvalConfig, RunConfig, list_keys
from freetf.console import echo
from freetf.model.config import ENCODER_FIELDS, FreeTransformerConfig
from freetf.runs.settings import Command

FLAGS = """
  --config FILE        takes keys and presets from a YAML file, such as a run's config.yaml
  --config-dir FOLDER  adds presets of your own, such as FOLDER/experiment/NAME.yaml
  --KEY=VALUE          is the same as KEY=VALUE"""
_HELP = ("-h", "--help")
_COLUMN = 34  # at which descriptions begin


def wants_help(arguments: Sequence[str]) -> bool:
    return any(argument in _HELP for argument in arguments)


def print_train_help(usage: str, groups: Sequence[str], arguments: Sequence[str]) -> None:
    """Prints the usage, each group's presets, and every key with the value that `arguments` give it."""
    command = Command([word for word in arguments if word not in (*_HELP, "-m", "--multirun")])
    values = command.values | {"model": _model(command)}
    if length := next((key for key in ("epochs", "tokens") if values["train"][key]), None):
        values["train"]["steps"] = f"(from train.{length})"
    _print(f"{usage}\n{FLAGS}", groups, RunConfig, values)


def print_eval_help(usage: str, overrides: Sequence[str]) -> None:
    values = compose_eval(EvalConfig(), [word for word in overrides if word not in _HELP])
    _print(usage, ["data"], EvalConfig, values)


def _model(command: Command) -> dict[str, Any]:
    """The model's fields as a run would settle them, as far as that takes neither data nor a download."""
    values = command.values
    exact = values["model"].get("latent_posterior") == "exact"
    config = FreeTransformerConfig(latent_posterior="exact" if exact else "encoder")
    origin, defaults = values["init_from"], asdict(config)
    if origin is None:
        defaults |= {"vocab_size": "(the tokenizer's)", "max_seq_len": values["data"]["seq_len"]}
    elif Path(origin).expanduser().exists():
        from freetf.runs.spec import make_spec

        defaults = asdict(make_spec(command.settings()).model)
    else:
        defaults = dict.fromkeys(defaults, "(the starting model's)")
        defaults |= {"latent_bits": config.latent_bits} if exact else {}
    if exact:
        defaults |= dict.fromkeys(ENCODER_FIELDS, "(not with modes)")
    return defaults | {TARGET: None} | values["model"]


def _print(usage: str, groups: Sequence[str], schema: type, values: Mapping[str, Any]) -> None:
    lines, section = [usage, ""], ""
    for group in groups:
        lines.append(f"{group}={'|'.join(sorted(path.stem for path in (CONF / group).glob('*.yaml')))}")
    lines.append("")
    for key, description in describe_keys(schema).items():
        previous, (section, _, name) = section, key.rpartition(".")
        if section and section != previous:
            lines.append(f"{section}:")
        entry = f"{'  ' * bool(section)}{name}: {_spelled((values[section] if section else values)[name])}"
        lines.append(f"{entry:<{_COLUMN}} # {description.replace('None', 'null')}")
    echo(*lines, sep="\n")


def describe_keys(schema: type) -> dict[str, str]:
    """Each key's description: the comment that ends its field's line, or else the one right above it."""
    target = {f"model.{TARGET}": "a FreeTransformer class of your own, such as my_blocks.MyModel"}
    descriptions = dict(target) if schema is RunConfig else {}
    for key, owner, entry in list_keys(schema):
        found = re.search(
            rf"^((?:    # .*\n)*)    {entry.name}: .*?(?:  # (.*))?$", _source(owner), re.MULTILINE
        )
        assert found
        descriptions[key] = found[2] or " ".join(found[1].replace("    # ", "").split())
    return descriptions


@cache
def _source(schema: type) -> str:
    """The source of a dataclass, and after it that of its bases."""
    return "".join(map(inspect.getsource, schema.__mro__[:-1]))


def _spelled(value: Any) -> str:
    """The value as one line of YAML, which would read 1e-08 as text."""
    if isinstance(value, float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_/(][\w/.'() -]*", value):
        return value
    return json.dumps(value, ensure_ascii=False)
