"""The default folders that earlier releases gave to a command, whose defaults and hash were others."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from freetf.config.compose import GROUPS
from freetf.config.identity import changes, identifies_run
from freetf.config.schema import RunConfig
from freetf.config.stored import relocated
from freetf.data.config import DataConfig
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.runs.folder import FORMAT_VERSION, RunFolder

# A command that leaves these out means the same by them in every release.
_STABLE = ("seed", "data.source", "init_from")


def earlier_runs(run_dir: Path, settings: RunConfig, given: Iterable[str]) -> tuple[Path | None, list[Path]]:
    """Of an earlier release's runs beside `run_dir`, one with these settings, and the similar ones.

    A similar run differs only in keys that are not among those that the user has `given`.
    """
    decided = {".".join(key.split(".")[:2]) for key in (*given, *_STABLE) if key not in GROUPS}
    similar = []
    for path in sorted(run_dir.parent.glob(f"{run_dir.name.rpartition('-')[0]}-??????")):
        with suppress(UserError, TypeError):  # a damaged run, which could not be resumed
            folder = RunFolder(path)
            if folder.record()["format_version"] < FORMAT_VERSION and folder.has_steps():
                if not (differences := _differences(folder, settings)):
                    return path, []
                if not differences & decided:
                    similar.append(path)
    return None, similar


def _differences(folder: RunFolder, settings: RunConfig) -> set[str]:
    """The keys by which the stored run is another run, but for those that its data settled."""
    stored = folder.settings()
    stored["data"] = asdict(relocated(DataConfig(**stored["data"]), folder.path))
    model = asdict(FreeTransformerConfig()) | settings.model
    wanted = asdict(settings) | {"model": model, "data": asdict(settings.data.absolute())}
    settled = {
        f"model.{name}" for name in ("vocab_size", "eos_id", "max_seq_len") if name not in settings.model
    }
    settled.add("train.max_epochs")
    if settings.data.max_seq_len and stored["data"]["max_seq_len"]:
        settled.add("data.seq_len")
    return {key for key in changes(stored, wanted) if identifies_run(key, settings)} - settled
