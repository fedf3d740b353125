"""The refusals that need no torch, which a command makes before it waits for that to load.

`train` makes each of them again, and has the last word.
"""

import os
from pathlib import Path
from typing import Any

from freetf.data.config import DataConfig
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.runs.folder import RunFolder
from freetf.runs.forking import find_parent
from freetf.runs.identity import settings_tree
from freetf.runs.keys import NO_KEYS
from freetf.runs.moved import exists
from freetf.settings import TARGET, RunConfig
from freetf.storage import check_folder
from freetf.weights.locating import RUN_CONFIG, resolve


def check_run(settings: RunConfig, run_dir: Path) -> None:
    """Changes nothing in the run folder."""
    folder = RunFolder(run_dir)
    if parent := find_parent(settings, folder):
        parent.refuse_if_unfit(run_dir, _expected(settings, parent.settings))
    if not folder.holds_work():
        check_folder(run_dir)
        return check_paths(settings)
    expected = _expected(settings, folder.settings())
    folder.refuse_if_different(expected, folder.record()["fingerprint"])
    folder.refuse_if_locked()
    if not folder.names_its_data():
        raise UserError(f"the run in {run_dir} has a loader of your own: resume it with freetf.train.")
    _check_data(settings.data)


def check_paths(settings: RunConfig) -> None:
    """Of a run that has not begun."""
    if settings.init_from and not (settings.fork or settings.resume):
        check_name(settings.init_from)
    _check_data(settings.data)


def check_name(name: str) -> None:
    """Of a run, a checkpoint or a model. A run's checkpoints are verified only when they are read."""
    if not os.path.isfile(Path(name).expanduser() / RUN_CONFIG):  # noqa: PTH113, which may raise
        resolve(name, weights=False)


def _check_data(data: DataConfig) -> None:
    for at, source in ({f"data.sources.{n}": s for n, s in data.sources.items()} or {"data": data}).items():
        for key in ("path", "val_path"):
            if (path := getattr(source, key, None)) and not exists(Path(os.path.expanduser(path))):  # noqa: PTH111
                raise UserError(f"No files found at {Path(path).absolute()}. Check {at}.{key}.")


def _expected(settings: RunConfig, stored: dict[str, Any]) -> dict[str, Any]:
    """The resolved settings, if the data and the starting model settle what they did for `stored`."""
    defaults = FreeTransformerConfig(max_seq_len=settings.data.seq_len).without_chat()
    model = defaults | {key: value for key, value in stored["model"].items() if key != TARGET}
    if not (settings.init_from or settings.fork):
        model |= {key: value for key, value in defaults.items() if key not in (*NO_KEYS, "vocab_size")}
    return settings_tree(settings, model | settings.model)
