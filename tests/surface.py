"""The documented names as plain lines. `python -m tests.surface` prints them, to record a release."""

import inspect
import io
import re
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import fields
from importlib import import_module
from unittest import mock

import yaml

import freetf
from freetf.cli.main import COMMANDS, main
from freetf.config.schema import ModuleOptions

# What the manual names, besides the package's exports.
DOCUMENTED = {
    "freetf.data.chat": ["ChatTemplate"],
    "freetf.errors": ["UserError"],
    "freetf.hf": ["FreetfConfig", "FreetfForCausalLM", "FreetfTokenizer"],
    "freetf.inference.continuations": ["ContinuationScorer"],
    "freetf.inference.diagnostics": ["describe_bits", "diversity_and_quality", "latent_reach", "token_gains"],
    "freetf.inference.generation": ["Completion"],
    "freetf.inference.harness": ["HarnessModel"],
    "freetf.inference.particles": ["particle_filter"],
    "freetf.inference.probes": ["synthetic_agreement"],
    "freetf.inference.references": ["score_answers"],
    "freetf.inference.steering": [
        "Steering",
        "encode_latents",
        "interpolate_latents",
        "load_latents",
        "save_latents",
    ],
    "freetf.inference.tasks": ["run_tasks", "TaskSuite"],
    "freetf.lightning.callbacks": ["LatentWarnings", "Samples", "Throughput"],
    "freetf.lightning.tasks": ["Tasks"],
    "freetf.model.cache": ["KVCache"],
    "freetf.model.transformer": ["Output"],
}


def arguments(name, function):
    """An argument's place is part of its line only if callers can rely on it."""
    yield f"{name}()"
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name}({'*' if p.kind == p.VAR_POSITIONAL else '**'})"
            continue
        default = "" if p.default is p.empty else "=..."
        yield f"{name}({'' if p.kind == p.KEYWORD_ONLY else f'{place}: '}{p.name}{default})"


def python_names():
    for module, names in ({"freetf": freetf.__all__} | DOCUMENTED).items():
        for name in names:
            value = getattr(import_module(module), name)
            if not (inspect.isclass(value) and issubclass(value, Exception)):
                yield from arguments(f"{module}.{name}", value)
            for member, inner in vars(value).items() if inspect.isclass(value) else ():
                if member.startswith("_"):
                    continue
                if inspect.isfunction(inner):
                    yield from arguments(f"{module}.{name}.{member}", inner)
                elif isinstance(inner, property):
                    yield f"{module}.{name}.{member}"
    for option in fields(ModuleOptions):  # which the module takes as **options
        yield f"freetf.FreeTransformerModule({option.name}=...)"


def help_text(*words):
    typed = mock.patch.object(sys, "argv", ["freetf", *words, "--help"])
    with redirect_stdout(io.StringIO()) as out, typed, suppress(SystemExit):
        main()
    return out.getvalue()


def command_lines():
    """Flags, keys and presets."""
    for command in COMMANDS:
        text = help_text(command)
        yield from (f"{command} {flag}" for flag in sorted(set(re.findall(r"--[a-z][a-z-]+", text))))
        if command in ("train", "eval"):
            for name, value in yaml.safe_load(text.rsplit("\n\n", 1)[1]).items():
                keys = [f"{name}.{key}" for key in value] if isinstance(value, dict) and value else [name]
                yield from (f"{command} {key}=..." for key in keys)
        if command == "train":
            for group, options in re.findall(r"^(\w+)=([\w|]+)$", text, re.MULTILINE):
                yield from (f"train {group}={option}" for option in options.split("|"))


def surface():
    return [*python_names(), *command_lines()]


if __name__ == "__main__":
    print(*surface(), sep="\n")
