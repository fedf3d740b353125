"""`freetf codes`: what each mode means, and the code of each row of a file."""

import argparse
import base64
import json
import os
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from freetf.cli.flags import Parser, positive
from freetf.cli.output import print_table
from freetf.config.compose import compose_eval, key_of
from freetf.config.schema import EvalConfig
from freetf.config.stored import exists
from freetf.config.targets import find_class
from freetf.console import counting, echo
from freetf.data.examples import READING_KEYS, Rows
from freetf.devices import explaining_memory
from freetf.errors import UserError
from freetf.process import heavy_imports
from freetf.runs.folder import RunFolder, finite
from freetf.weights.description import is_ours, read_description
from freetf.weights.locating import find_run, holding

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from freetf.inference.codes import CodeDescription
    from freetf.model.transformer import FreeTransformer

_SHOWN_CHARS = 400  # of a reply; --json has all of it


def run(arguments: list[str]) -> int:
    options = _parse(arguments)
    with holding(options.model, weights=False) as source:
        config, tokenizer = read_description(source) if is_ours(source) else (None, None)
    if not (config and tokenizer and config.has_modes):
        raise UserError(f"{options.model} has no modes, and so no codes: train one with experiment=modes.")
    own = RunFolder(folder) if (folder := find_run(source)) else None
    own = None if own and own.has_own_loader() else own
    if options.file is None and own is None:
        raise UserError(f"{options.model} is not part of a run that names its data: give a FILE after it.")
    with heavy_imports():
        from freetf.runs.codes import rows_as_run

    with explaining_memory("shorten the longest rows, or use a machine with more memory"):
        if options.label:
            _label(options, rows_as_run(options.file, own, config, tokenizer, options.keys))
        elif options.file:
            _describe(options, rows_as_run(options.file, own, config, tokenizer, options.keys))
        elif own:
            _describe(options, own)
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "codes",
        "Shows each code's share, typical length, marking words and clearest replies, on the run's held-out "
        "examples or on FILE. A file is read by the run's fields, unless data.* keys name others.",
    )
    add = parser.add_argument
    add("model", metavar="RUN", help="a run folder, a checkpoint, a model folder or a hub name")
    add("words", nargs="*", default=[], metavar="FILE | data.KEY=VALUE", help=", ".join(READING_KEYS))
    add("--label", metavar="FILE", help="print each row as a line of JSON, with code and code_probs")
    add("--field", metavar="NAME", help="with --label, call those NAME and NAME_probs")
    add("--examples", type=positive, metavar="N", help="how many to read; default: about a minute's worth")
    add("--json", action="store_true", help="print the description as JSON")
    add("--model-class", metavar="MODULE.CLASS", help="if the checkpoint holds a custom class")
    options = parser.parse_intermixed_args(arguments)

    overrides = [word for word in options.words if "=" in word and key_of(word).partition(".")[0] == "data"]
    files = [word for word in [*options.words, options.label] if word not in (*overrides, None)]
    keys = [key_of(word) for word in overrides]
    if unknown := [key for key in keys if key.removeprefix("data.") not in READING_KEYS]:
        parser.error(f"{unknown[0]} does not apply here: give a FILE, and only keys that say how to read it")
    if len(files) > 1 or "" in files:
        parser.error("give one file, or a folder, or a glob in quotes")
    if overrides and not files:
        parser.error(f"{keys[0]} says how to read a FILE: give one")
    if options.label and options.examples:
        parser.error("--label reads every row: leave out --examples")
    if options.field is not None and not (options.label and options.field):
        parser.error("--field takes a name, and needs --label")
    options.file = files[0] if files else None
    if options.file and not exists(Path(os.path.expanduser(options.file))):  # noqa: PTH111, as Path's may raise
        raise UserError(f"{options.file} does not exist: give a file, a folder or a glob.")
    data = compose_eval(EvalConfig(), overrides)["data"] if overrides else {}
    options.keys = {name: data[name] for name in READING_KEYS if f"data.{name}" in keys}
    return options


def _load(options: argparse.Namespace) -> tuple["FreeTransformer", "Tokenizer"]:
    from freetf.model.transformer import FreeTransformer
    from freetf.weights.loading import load_for_sampling

    model_class = find_class(options.model_class, FreeTransformer) if options.model_class else None
    return load_for_sampling(options.model, model_class=model_class)


def _label(options: argparse.Namespace, rows: Rows) -> None:
    from freetf.inference.codes import check_rows, labelled

    field = options.field or "code"
    tokens = check_rows(rows, field)
    model, _ = _load(options)
    with counting("Labelling", tokens) as advance:
        for row in labelled(model, rows, field, advance):
            echo(json.dumps(finite(row), default=_as_text))


def _as_text(value: Any) -> str:
    """A table's value for which JSON has no type, such as a date."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _describe(options: argparse.Namespace, source: Rows | RunFolder) -> None:
    from freetf.inference.codes import describe_examples, sample_rows
    from freetf.runs.codes import examples_in_words, run_examples

    model, tokenizer = _load(options)
    if isinstance(source, Rows):
        examples, held_out = sample_rows(model, source, options.examples), None
        title = f"{len(examples):,} of the examples in {options.file}"
    else:
        try:
            examples, held_out = run_examples(source, model, tokenizer, options.examples)
        except UserError as error:
            raise UserError(f"cannot use the run's examples: {error} Give a FILE after the run.") from error
        title = examples_in_words(len(examples), held_out)
    codes = describe_examples(model, tokenizer, examples)
    if options.json:
        echo(json.dumps({"examples": len(examples), "held_out": held_out, "codes": list(map(asdict, codes))}))
    else:
        _print(f"{len(codes)} codes, on {title}", codes)


def _print(title: str, codes: Sequence["CodeDescription"]) -> None:
    rows = [
        [
            str(code.code),
            f"{code.share:.0%}",
            f"{code.prior:.0%}",
            "-" if code.length is None else f"{code.length:g}",
            "  ".join(mark.word[:20] for mark in code.marks) or "(none)",
        ]
        for code in codes
    ]
    print_table(title, ["code", "share", "in training", "median tokens", "marks"], rows)
    for code in codes:
        echo(
            f"The clearest replies of code {code.code}:"
            if code.clearest
            else f"No reply has code {code.code}."
        )
        for reply in code.clearest:
            text = reply.text[:_SHOWN_CHARS] + ("..." if len(reply.text) > _SHOWN_CHARS else "")
            echo("  - " + textwrap.indent(text, "    ").lstrip())
        echo()
