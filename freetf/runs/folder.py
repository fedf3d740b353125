"""The run folder: its record, settings, metrics and lock. Importing this loads no torch."""

import errno
import fcntl
import json
import logging
import math
import os
import re
import shlex
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from freetf.config.identity import changed_data, changed_data_keys, require_classes, resume_conflicts
from freetf.errors import UserError
from freetf.io import (
    NewerFormatError,
    parse_json,
    parse_yaml,
    read_json,
    sync,
    unique_suffix,
    write_json,
    write_text,
    writing,
)
from freetf.weights.checkpoint import TENSORS, latest_valid_checkpoint, list_checkpoints, read_manifest
from freetf.weights.locating import CONFIG, RUN_CONFIG, stored_step

log = logging.getLogger(__name__)

# A run keeps the version that it began with. Raise this in each release that changes a default, a preset
# or the default folder's hash: `legacy.default_folders` then looks for the runs of earlier releases.
FORMAT_VERSION = 4
RECORD, METRICS, SUMMARY, MODEL, ERROR = "run.json", "metrics.jsonl", "summary.json", "model", "error.txt"
# What a run writes, replaces or deletes; and config.json, by which its folder would pass for a model's.
_RESERVED = (RECORD, RUN_CONFIG, METRICS, SUMMARY, MODEL, ERROR, "likelihood.json", "checkpoints", CONFIG)
VISIBLE_WITHIN = 90  # seconds; NFS may remember for a minute that a file was missing
_TAIL_BYTES = 2**16  # of metrics.jsonl, which hold its last lines
_LOCK_TAKEN = (errno.EACCES, errno.EAGAIN)


@dataclass
class RunState:
    """How far a run has come. With the weights and the optimizer's moments, all that a resume needs."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # spent in training steps
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_nll: float | None = None
    summary: dict[str, Any] = field(default_factory=dict)  # of the last validation
    sample: str = ""
    # Only in a fork, whose batches and sources need not be those of its first steps.
    samples: int | None = None  # seen so far
    order: dict[str, list[int]] = field(default_factory=dict)  # each source's shuffle and offset
    milestones: list[int] = field(default_factory=list)  # steps whose checkpoints are never deleted
    lora: dict[str, Any] | None = None  # the adapters' `scale`, and the `base` that has the frozen tensors


def read_state(checkpoint: Path) -> RunState:
    stored = read_manifest(checkpoint)["state"]
    return RunState(**{f.name: stored[f.name] for f in fields(RunState) if f.name in stored})


class RunFolder:
    """The files of a run. Any process may read them; only the rank 0 that holds the lock writes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def settings(self) -> dict[str, Any]:
        """The last job's settings, from config.yaml."""
        try:
            stored = parse_yaml((self.path / RUN_CONFIG).read_bytes())
        except (OSError, ValueError):
            stored = None
        if not _has_keys(stored, dict.fromkeys(("model", "data", "train", "optimizer", "logger"), dict)):
            raise UserError(
                f"{self.path / RUN_CONFIG} is missing or damaged. Give a run folder, or restore it."
            )
        return stored

    def record(self) -> dict[str, Any]:
        """The run's id, its data's fingerprint, its number of parameters, and a fork's parent."""
        record = read_json(self.path / RECORD, FORMAT_VERSION)
        if not _has_keys(record, {"id": str, "fingerprint": dict, "parameters": int}):
            raise UserError(f"{self.path / RECORD} is damaged. Restore it from a copy.")
        return record

    def origin(self) -> dict[str, Any] | None:
        """The record of the `run` that this one is a fork of, or took its weights from."""
        if found := self.record().get("parent") or self.record().get("init_from"):
            return found
        run = starting_run(self.settings().get("init_from"))  # whose data was not compared
        return {"run": str(run)} if run else None

    def is_held_out(self) -> bool:
        """Whether no run that this one comes from may have trained on its validation text."""
        return (origin := self.origin()) is None or bool(origin.get("held_out"))

    def has_steps(self) -> bool:
        """Whether a run here has made a step. Files of another origin under a run's names are an error."""
        with writing(self.path):
            if (self.path / RECORD).exists() and list_checkpoints(self.path):
                return True
            if taken := [name for name in _RESERVED if os.path.lexists(self.path / name)]:
                try:
                    self.record()
                except NewerFormatError:
                    raise
                except UserError:
                    raise UserError(
                        f"{self.path} holds {taken[0]} but is not a run folder: choose another run_dir."
                    ) from None
            return next(self._lines(), None) is not None

    def is_finished(self, steps: int | None = None) -> bool:
        """Whether model/ holds the last of `steps`, by default the stored `train.steps`."""
        exported = self.model_step()
        return bool(exported) and exported == (steps or self.settings()["train"]["steps"])

    def model_step(self) -> int | None:
        """The step of the weights in model/; None if its config.json is missing or damaged."""
        try:
            return stored_step(self.path / MODEL)
        except UserError:
            return None

    def stored_fingerprint(self) -> dict[str, str] | None:
        """The fingerprint of the run's data; None before the first step."""
        return self.record()["fingerprint"] if self.has_steps() else None

    def has_own_loader(self) -> bool:
        """Whether the run trained on a caller's own loader, of which the settings know nothing."""
        return "loader" in self.record()["fingerprint"]

    def latest_readable_checkpoint(self) -> Path | None:
        """The newest checkpoint whose config and tokenizer can be read. Its tensors are not checked."""
        return latest_valid_checkpoint(self.path, skip=TENSORS)[0]

    def becomes_visible(self, run_id: str) -> bool:
        """Whether this node sees the run that rank 0 has just begun."""
        deadline = time.monotonic() + VISIBLE_WITHIN
        while True:
            with suppress(UserError):
                if self.record()["id"] == run_id:
                    return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(1)

    # The metrics

    def metrics(self) -> list[dict[str, Any]]:
        return list(self.stream_metrics())

    def stream_metrics(self) -> Iterator[dict[str, Any]]:
        """The whole lines of metrics.jsonl, one at a time. A killed job may have left half of one."""
        return (line for line, _ in self._lines())

    def last_step(self) -> int:
        """The last step in metrics.jsonl, or 0. Reads only the end of the file."""
        size = (self.path / METRICS).stat().st_size if (self.path / METRICS).exists() else 0
        return max((line["step"] for line, _ in self._lines(max(0, size - _TAIL_BYTES))), default=0)

    def append_metrics(self, line: dict[str, Any]) -> None:
        with writing(self.path / METRICS) as path, path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(line)) + "\n")

    def sync_metrics(self) -> None:
        with writing(self.path / METRICS) as path:
            sync(path)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / SUMMARY, finite(summary))

    def _lines(self, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole line from the byte `start` on, with the offset of its end."""
        if not (self.path / METRICS).exists():
            return
        with (self.path / METRICS).open("rb") as file:
            file.seek(start)
            while text := file.readline():
                try:
                    line = parse_json(text)
                except ValueError:
                    continue
                if isinstance(line, dict) and type(line.get("step")) is int and text.endswith(b"\n"):
                    yield line, file.tell()

    # The lock

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A POSIX lock: it works over NFS, dies with its process, and does not pass to forked workers."""
        with writing(self.path / ".lock") as path:
            self.path.mkdir(parents=True, exist_ok=True)
            file = path.open("ab")
        with file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in _LOCK_TAKEN:
                    raise UserError(
                        f"another job is running in {self.path}: stop it, or choose another run_dir."
                    ) from None
                log.warning(
                    f"{self.path} cannot be locked ({error.strerror}): see that no other job uses it."
                )
            yield

    def is_locked(self) -> bool:
        """Whether another process holds the lock. Asking takes none, but would end one of this process's."""
        with suppress(OSError), (self.path / ".lock").open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except OSError as error:
                return error.errno in _LOCK_TAKEN
        return False

    # Starting a job

    def refuse_if_different(
        self, settings: Mapping[str, Any], fingerprint: Mapping[str, str] | None = None
    ) -> None:
        """Raises if the folder holds a run with other settings or, given a `fingerprint`, other data."""
        if not self.has_steps():
            return
        record, stored = self.record(), self.settings()
        require_classes(self.path, stored, settings)
        found = resume_conflicts(stored, settings, settled=fingerprint is not None)
        data_keys = changed_data_keys(stored, settings)
        other_settings = bool(found or data_keys)
        if fingerprint is not None and (change := changed_data(record["fingerprint"], fingerprint)):
            found.append(f"{change} (see {', '.join(data_keys)})" if data_keys else change)
        if found:
            resume = f"\nTo go on with its stored settings, give only {resume_argument(self.path)}"
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(found)}. "
                "Choose another run_dir; fork= branches off from this run, and init_from takes its weights."
                + (resume if other_settings else "")
            )

    def resume_point(self, settings: Mapping[str, Any]) -> tuple[Path | None, RunState]:
        """The latest valid checkpoint and its state, if the run may go on from there. Changes nothing."""
        latest, faults = latest_valid_checkpoint(self.path)
        if faults and latest is None:
            raise UserError(
                f"no checkpoint in {self.path} is whole: {faults[0]} To start again, choose another run_dir."
            )
        exported = self.model_step() or any((self.path / MODEL).glob("*.safetensors"))
        if latest is None and (exported or (settings.get("fork") and self.has_steps())):
            raise UserError(
                f"the run in {self.path} has no checkpoint left, so it cannot go on. "
                "Choose another run_dir; init_from starts a new run from this one's weights."
            )
        for fault in faults:
            log.warning(f"{fault.removesuffix(' Use another checkpoint.')} Going back to {latest}.")
        state, steps = read_state(latest) if latest else RunState(), settings["train"]["steps"]
        if steps < state.step or steps == state.step != state.summary.get("step"):
            key = next((key for key in ("epochs", "tokens") if settings["train"].get(key)), "steps")
            raise UserError(
                f"the run in {self.path} has reached step {state.step}: raise train.{key} to go beyond that."
            )
        return latest, state

    def begin(
        self,
        settings: Mapping[str, Any],
        fingerprint: Mapping[str, str],
        parameters: int,
        state: RunState,
        origin: Mapping[str, Any],
    ) -> None:
        """Writes the run's record and settings, and takes the folder back to `state`.

        A new run's record gets the entries of `origin`.
        """
        run_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]  # a sweep's agent chooses it
        record = (
            self.record() if self.has_steps() else {"format_version": FORMAT_VERSION, "id": run_id, **origin}
        )
        write_json(self.path / RECORD, record | {"fingerprint": dict(fingerprint), "parameters": parameters})
        write_text(
            self.path / RUN_CONFIG, yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
        )
        with writing(self.path):
            (self.path / "checkpoints").mkdir(exist_ok=True)
            (self.path / ERROR).unlink(missing_ok=True)
            self._delete_partial_files(state.step)
            self._rewind(state)

    def _delete_partial_files(self, step: int) -> None:
        """Deletes what a killed job was writing or deleting."""
        for leftover in self.path.glob("checkpoints/.step_*.partial"):
            if (number := re.match(r"\.step_([0-9]+)", leftover.name)) and int(number[1]) > step:
                log.warning(f"the save of {number[0][1:]} was cut short, and is discarded.")
            shutil.rmtree(leftover, ignore_errors=True)
        for pattern in (f".{RECORD}", f".{RUN_CONFIG}", f".{SUMMARY}", f"{MODEL}/.*"):
            for leftover in self.path.glob(f"{pattern}.*.partial"):
                leftover.unlink()

    def _rewind(self, state: RunState) -> None:
        """Clears the way for the steps after `state`. Later weights exist only if a checkpoint is damaged."""
        for step, path in list_checkpoints(self.path).items():
            if step > state.step:
                self.set_aside(path, f"damaged_{path.name}")
        if (self.model_step() or 0) > state.step:
            self.set_aside(self.path / MODEL, f"replaced_{MODEL}")
        if state.summary:
            self.write_summary(state.summary)
        else:
            (self.path / SUMMARY).unlink(missing_ok=True)
        with writing(self.path / METRICS) as path:
            path.touch()
            ends = (end for line, end in self._lines() if line["step"] <= state.step)
            os.truncate(path, max(ends, default=0))

    def set_aside(self, path: Path, label: str) -> Path:
        """Moves a folder to checkpoints/LABEL_ID, or a file into it, where nothing deletes them."""
        aside = self.path / "checkpoints" / f"{label}_{unique_suffix()}"
        with writing(path):
            if path.is_dir():
                return path.rename(aside)
            aside.mkdir()
            return path.rename(aside / path.name)

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Writes the error that ends the block to error.txt, where it stays until the next job begins."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            with suppress(UserError):
                write_text(self.path / ERROR, f"{kind}{error}\n".encode(errors="backslashreplace").decode())
            raise


def enclosing_run(path: Path) -> Path | None:
    """The run that `path` is, or would be a checkpoint of. The checkpoint itself may be gone."""
    path = path.absolute()
    near = (path, path.parent, path.parent.parent if path.parent.name == "checkpoints" else path)
    return next((run for run in near if (run / RECORD).is_file()), None)


def starting_run(init_from: str | None) -> Path | None:
    """The run whose weights `init_from` names, if it names a run's. A link may lead into a run, or out."""
    if not init_from:
        return None
    path = Path(init_from).expanduser()
    run = enclosing_run(path.resolve()) or enclosing_run(path)
    return run and run.resolve()


def resume_argument(run: Path) -> str:
    """`resume=RUN`, as it can be pasted into a shell."""
    return f"resume={shlex.quote(str(run))}"


def finite(value: Any) -> Any:
    """`value` with None for each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _has_keys(stored: Any, kinds: Mapping[str, type]) -> bool:
    return isinstance(stored, dict) and all(isinstance(stored.get(key), kind) for key, kind in kinds.items())
