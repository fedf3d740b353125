"""Exports: a model as a folder that other programs open, checked against freetf.

Importing this loads no torch, so that wrong arguments are refused at once.
"""

from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from freetf.errors import UserError
from freetf.export.family import require_exportable
from freetf.export.staging import require_free, staged
from freetf.weights import checkpoint
from freetf.weights.description import read_description, stored_class
from freetf.weights.locating import find_run, holding, stored_step

# The types in which each format stores weights. The first is its default.
DTYPES = {"transformers": ("f32", "bf16", "f16"), "gguf": ("f16", "bf16", "f32", "q8_0")}


def export_model(
    source: str | PathLike,
    folder: str | PathLike,
    format: str | None = None,
    *,
    code: int | None = None,
    strength: float = 1.0,
    dtype: str | None = None,
) -> list[str]:
    """Writes a run, a checkpoint or a model folder to a new `folder`. Returns the lines of its report.

    `format` is "transformers", "gguf", or None for freetf's own model folder. With modes, `code` is the one
    to build in. An export that differs from freetf's own results raises a UserError, and leaves nothing.
    """
    if format is None and (code, strength, dtype) != (None, 1, None):
        raise UserError("freetf's own model folder keeps every code and the weights' type: give --format.")
    require_free(target := Path(folder).expanduser())
    with holding(Path(source).expanduser().absolute()) as origin:  # and so never a hub name
        lines: list[str] = []
        if format is None:
            _write_own(origin, target)
        else:
            lines = _write_stock(origin, target, format, code, strength, dtype)
        return [f"Wrote the weights of step {stored_step(origin)} to {target}", *lines]


def _choose_dtype(format: str, dtype: str | None) -> str:
    if format not in DTYPES:
        raise UserError(f"the format must be {' or '.join(DTYPES)}, not {format!r}.")
    if (chosen := str(dtype or DTYPES[format][0]).lower()) not in DTYPES[format]:
        raise UserError(f"the dtype for {format} must be one of {', '.join(DTYPES[format])}, not {dtype!r}.")
    return chosen


def _write_own(source: Path, target: Path) -> None:
    """Writes what `freetf.load` would read, so the edits of a run's model/ too."""
    config, tokenizer = read_description(source)
    if _checkpoint(source) is None:
        raise UserError(f"{source} is a model folder already: use it as it is, copy it, or give --format.")
    from freetf.weights.folder import write_model
    from freetf.weights.loading import open_weights

    with staged(target) as folder:
        write_model(folder, config, tokenizer, open_weights(source), _figures(source), stored_class(source))


def _write_stock(
    source: Path, target: Path, format: str, code: int | None, strength: float, dtype: str | None
) -> list[str]:
    dtype, config = _choose_dtype(format, dtype), read_description(source)[0]
    if name := stored_class(source):
        raise UserError(
            f"{source} holds a {name!r}, whose code no other program has: "
            "open it with freetf.load(path, model_class=YourModel)."
        )
    require_exportable(config, format, code)
    from freetf.export.decoder import open_decoder
    from freetf.inference.steering import check_code, check_strength
    from freetf.weights.card import write_export_card

    check_strength(config, strength)
    code = None if code is None else check_code(config, code)
    decoder = open_decoder(source, strength)
    with staged(target) as folder:
        report = resolve_name(f"freetf.export.{format}:write")(decoder, folder, target, code, dtype)
        write_export_card(
            folder, config, decoder.stored, _figures(source), format, report.usage, code, strength
        )
    return report.lines


def _figures(source: Path) -> dict[str, Any]:
    """The step of the weights, and their held-out metrics if the run has them."""
    step, saved = stored_step(source), _checkpoint(source)
    summary = checkpoint.read_manifest(saved)["state"].get("summary", {}) if saved else {}
    return summary if summary.get("step") == step else {"step": step}  # else they are of earlier weights


def _checkpoint(source: Path) -> Path | None:
    """The checkpoint itself or, for a run's model folder, that of its step."""
    if not (source / checkpoint.MANIFEST).is_file() and (run := find_run(source)):
        source = checkpoint.list_checkpoints(run).get(stored_step(source), source)
    return source if (source / checkpoint.MANIFEST).is_file() else None
