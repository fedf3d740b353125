"""`freetf export`: a checkpoint as a model folder."""

from pathlib import Path

from freetf.cli.flags import Parser
from freetf.errors import UserError
from freetf.storage import writing
from freetf.terminal import echo
from freetf.weights import checkpoint
from freetf.weights.description import read_description
from freetf.weights.locating import BEST, RUN_CONFIG, find_run, resolve, stored_step


def run(arguments: list[str]) -> int:
    parser = Parser("export", "Writes a checkpoint's weights and tokenizer as a model folder.")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint, RUN/best, or a run folder")
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    options = parser.parse_args(arguments)
    target = Path(options.folder).expanduser()
    _require_free(target)
    source = _checkpoint(options.checkpoint)
    from freetf.weights import folder
    from freetf.weights.reading import open_weights

    weights, step, model_class = open_weights(source), stored_step(source), folder.stored_class(source)
    summary = checkpoint.read_manifest(source)["state"].get("summary", {})
    figures = summary if summary.get("step") == step else {"step": step}  # else they are of earlier weights
    config, tokenizer = read_description(source)
    folder.write_weights(target, weights)
    folder.write_card(target, config, weights, figures, model_class)
    folder.write_description(target, config, tokenizer, step, model_class)
    echo(f"Wrote the weights of step {step} to {target}")
    return 0


def _require_free(target: Path) -> None:
    with writing(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} already exists: choose a new folder.")
        if target.name in (BEST, "model") and (target.parent / RUN_CONFIG).is_file():
            raise UserError(f"{target} is a name that the run uses: choose another, such as best-model.")


def _checkpoint(name: str) -> Path:
    """A finished run stands for its model folder, and that for the checkpoint of its step."""
    source = resolve(Path(name).expanduser().absolute())  # and so never a hub name
    if not (source / checkpoint.MANIFEST).is_file() and (run := find_run(source)):
        source = checkpoint.list_checkpoints(run).get(stored_step(source), source)
    if not (source / checkpoint.MANIFEST).is_file():
        raise UserError(f"{source} is a model folder already: use it as it is, or copy it.")
    return source
