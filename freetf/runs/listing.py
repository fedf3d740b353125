"""Finds runs, and reads each one's status from its small files. Importing this does not load torch."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from freetf.config.keys import Role, flatten
from freetf.config.schema import RunConfig, has_role
from freetf.errors import UserError
from freetf.io import read_json
from freetf.model.config import FreeTransformerConfig
from freetf.runs.folder import ERROR, METRICS, RECORD, SUMMARY, RunFolder
from freetf.runs.ranking import Estimate, Likelihood, difference, estimate, rank, read_likelihood, text_of
from freetf.weights.checkpoint import MANIFEST, list_checkpoints
from freetf.weights.locating import BEST, RUN_CONFIG, find_run, resolve

_DEFAULTS = flatten(asdict(RunConfig()) | {"model": asdict(FreeTransformerConfig())})


@dataclass(eq=False)
class RunStatus:
    """A line of `freetf runs`."""

    path: Path
    state: str  # running, finished, stopped, failed or damaged
    step: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    nll: Estimate | None = None  # on the windows of `likelihood`, or else at the last validation
    likelihood: Likelihood | None = None
    rank: int | None = None  # among the runs that share its text
    behind: Estimate | None = None  # its pf_nll less the lowest among those
    reason: str | None = None  # why it failed, or what is damaged


def find_runs(names: Sequence[str], damaged: bool = False) -> list[Path]:
    """The run folders at, below or around the named paths, each once. `damaged` ones may lack a file."""
    found: dict[Path, Path] = {}
    for name in names:
        path = Path(name).expanduser()
        if path.name == BEST and os.path.isfile(path.parent / RUN_CONFIG):  # noqa: PTH113
            path = resolve(path)
        if not os.path.isdir(path):  # noqa: PTH112, as Path.is_dir raises on a folder that is not ours to read
            raise UserError(f"{path} is not a folder: give a run folder, or a folder that holds some.")
        runs = list(_runs_below(path, damaged))
        if not runs and (around := find_run(path)):
            runs = [around]
        if not runs:
            raise UserError(f"{path} holds no run: give a folder that `freetf train` wrote, or one above it.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def named_weights(names: Sequence[str]) -> dict[Path, Path]:
    """The checkpoints among names that `find_runs` has taken, by their runs' resolved paths."""
    paths = [Path(name).expanduser() for name in names]
    sources = [path if path.exists() else resolve(path) for path in paths]
    return {run.resolve(): s for s in sources if (s / MANIFEST).is_file() and (run := find_run(s))}


def _runs_below(root: Path, damaged: bool) -> Iterator[Path]:
    for folder, inner, _ in os.walk(root):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        if _is_run(Path(folder), damaged):
            inner.clear()
            yield Path(folder)
        # os.walk follows no link, so that it cannot loop; a link to a run counts all the same.
        links = [path for name in inner if (path := Path(folder, name)).is_symlink()]
        yield from (path for path in links if _is_run(path, damaged))


def _is_run(path: Path, damaged: bool) -> bool:
    found = {name for name in (RECORD, RUN_CONFIG, METRICS, "checkpoints") if os.path.lexists(path / name)}
    return found >= {RECORD, RUN_CONFIG} or (damaged and len(found) == 3)


def read_status(path: Path) -> RunStatus:
    """A run's status. Damage is a state, and no error."""
    try:
        return _read_status(RunFolder(path))
    except UserError as error:
        return RunStatus(path, "damaged", reason=str(error))
    except (OSError, LookupError, TypeError, ValueError, AttributeError):
        return RunStatus(path, "damaged", reason=f"the files in {path} are not as freetf wrote them.")


def _read_status(folder: RunFolder) -> RunStatus:
    folder.record()  # which may be damaged
    settings = _DEFAULTS | flatten(folder.settings())
    logged, saved = folder.last_step(), max(list_checkpoints(folder.path), default=0)
    found = RunStatus(folder.path, "failed", logged or saved, settings=settings)
    if likelihood := read_likelihood(folder.path, logged or saved):
        found.likelihood, found.nll = likelihood, estimate([likelihood], "nll")
    else:
        with suppress(UserError, KeyError, TypeError):  # there is none before the first validation
            summary = read_json(folder.path / SUMMARY)
            found.nll = {"mean": float(summary["nll"]), "stderr": summary["stderr"]["nll"]}
    if folder.is_locked():
        found.state = "running"
    elif folder.is_finished(settings["train.steps"]):
        found.state, found.step = "finished", settings["train.steps"]
    elif (folder.path / ERROR).exists():
        found.reason = (folder.path / ERROR).read_text("utf-8", "replace").strip().partition("\n")[0][:300]
    elif saved == settings["train.steps"]:
        found.reason = "all steps are made, but model/ is missing or damaged: resume= writes it again."
    elif 0 < logged <= saved < settings["train.steps"]:
        found.state = "stopped"
    return found


def rank_by_text(runs: Sequence[RunStatus]) -> list[list[RunStatus]]:
    """The runs that have a `pf_nll`, in a list for each text. Those that can be ranked are, best first."""
    scores = {run: [run.likelihood] for run in runs if run.likelihood}
    texts: dict[tuple, list[RunStatus]] = defaultdict(list)
    for run, (likelihood,) in scores.items():
        texts[text_of(likelihood)].append(run)
    for alike in texts.values():
        if any(ranks := rank([scores[run] for run in alike])):
            for run, place in zip(alike, ranks, strict=True):
                run.rank = place
            alike.sort(key=lambda run: estimate(scores[run])["mean"])
            for run in alike[1:]:
                run.behind = difference(scores[run], scores[alike[0]])
    return list(texts.values())


def differing_settings(runs: Sequence[RunStatus]) -> dict[str, Any]:
    """The keys in which the runs differ, each with its commonest value."""
    stored, usual = [run.settings for run in runs if run.settings], {}
    for key in dict.fromkeys(key for settings in stored for key in settings):
        values = [settings.get(key) for settings in stored]
        if len(set(map(repr, values))) > 1 and not has_role(key, Role.UNLISTED):
            usual[key] = max(values, key=values.count)
    return usual
