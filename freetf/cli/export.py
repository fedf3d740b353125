"""`freetf export`: a checkpoint as a model folder."""

import re
from pathlib import Path

from freetf.cli.flags import Parser
from freetf.console import echo
from freetf.errors import UserError
from freetf.io import writing
from freetf.weights import checkpoint
from freetf.weights.description import read_description, stored_class
from freetf.weights.locating import BEST, RUN_CONFIG, find_run, holding, stored_step

_LEFTOVER = r"\.model\.safetensors\.[0-9a-f]{8}\.partial"  # of an export that was killed


def run(arguments: list[str]) -> int:
    parser = Parser("export", "Writes a checkpoint's weights and tokenizer as a model folder.")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint, RUN/best, or a run folder")
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    options = parser.parse_args(arguments)
    target = Path(options.folder).expanduser()
    _require_free(target)
    with holding(Path(options.checkpoint).expanduser().absolute()) as source:  # and so never a hub name
        step = _export(source, target)
    echo(f"Wrote the weights of step {step} to {target}")
    return 0


def _export(source: Path, target: Path) -> int:
    """Writes what `freetf.load` would read, so the edits of a run's model/ too. Returns its step."""
    step, (config, tokenizer) = stored_step(source), read_description(source)
    summary = checkpoint.read_manifest(_checkpoint(source))["state"].get("summary", {})
    figures = summary if summary.get("step") == step else {"step": step}  # else they are of earlier weights
    from freetf.weights.folder import write_model
    from freetf.weights.loading import open_weights

    with writing(target):
        for path in target.glob(".*"):
            if re.fullmatch(_LEFTOVER, path.name):
                path.unlink()
    write_model(target, config, tokenizer, open_weights(source), figures, stored_class(source))
    return step


def _require_free(target: Path) -> None:
    with writing(target):
        if target.exists() and not (
            target.is_dir() and all(re.fullmatch(_LEFTOVER, path.name) for path in target.iterdir())
        ):
            raise UserError(f"{target} already exists: choose a new folder.")
        if target.name in (BEST, "model") and (target.parent / RUN_CONFIG).is_file():
            raise UserError(f"{target} is a name that the run uses: choose another, such as best-model.")


def _checkpoint(source: Path) -> Path:
    """The checkpoint itself or, for a run's model folder, that of its step."""
    if not (source / checkpoint.MANIFEST).is_file() and (run := find_run(source)):
        source = checkpoint.list_checkpoints(run).get(stored_step(source), source)
    if not (source / checkpoint.MANIFEST).is_file():
        raise UserError(f"{source} is a model folder already: use it as it is, or copy it.")
    return source
