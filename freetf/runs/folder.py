"""The run folder, as rank 0 keeps it."""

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
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from freetf.config.identity import changed_data, changed_settings, changes, missing_classes, repeat_error
from freetf.errors import UserError
from freetf.io import (
    NewerFormatError,
    parse_json,
    parse_yaml,
    read_json,
    sync,
    write_json,
    write_text,
    writing,
)
from freetf.weights import checkpoint
from freetf.weights.checkpoint import list_checkpoints
from freetf.weights.locating import RUN_CONFIG, stored_step

log = logging.getLogger(__name__)


# A run keeps the version that it began with. Raise this in each release that changes a default, a preset
# or the default folder's hash: `unfinished_runs` then looks for the runs of the releases before.
FORMAT_VERSION = 3
RECORD, METRICS, SUMMARY, MODEL = "run.json", "metrics.jsonl", "summary.json", "model"
ERROR = "error.txt"
# What a run writes, replaces or deletes; and config.json, by which its folder would pass for a model's.
_RESERVED = (
    RECORD,
    RUN_CONFIG,
    METRICS,
    SUMMARY,
    MODEL,
    ERROR,
    "likelihood.json",
    "checkpoints",
    "config.json",
)
VISIBLE_WITHIN = 90  # seconds; NFS may remember for a minute that a file was missing


def finite(value: Any) -> Any:
    """`value` with None for each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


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
    order: dict[str, list[int]] = field(default_factory=dict)  # as `Corpus.carry_on` takes it
    milestones: list[int] = field(default_factory=list)  # steps whose checkpoints are never deleted
    lora: dict[str, Any] | None = None  # the adapters' `scale`, and the `base` that has the frozen tensors


def read_state(path: Path) -> RunState:
    stored = checkpoint.read_manifest(path)["state"]
    return RunState(**{f.name: stored[f.name] for f in fields(RunState) if f.name in stored})


def _has(stored: Any, kinds: Mapping[str, type]) -> bool:
    return isinstance(stored, dict) and all(isinstance(stored.get(key), kind) for key, kind in kinds.items())


def resume_argument(run: Path) -> str:
    """`resume=RUN`, as it can be pasted into a shell."""
    return f"resume={shlex.quote(str(run))}"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._failure: UserError | None = None

    def settings(self) -> dict[str, Any]:
        try:
            stored = parse_yaml((self.path / RUN_CONFIG).read_bytes())
        except (OSError, ValueError):
            stored = None
        if not _has(stored, dict.fromkeys(("model", "data", "train", "optimizer", "logger"), dict)):
            raise UserError(
                f"{self.path / RUN_CONFIG} is missing or damaged. Give a run folder, or restore it."
            )
        return stored

    def record(self) -> dict[str, Any]:
        """The run's id, its data's fingerprint, its number of parameters, and a fork's parent."""
        record = read_json(self.path / RECORD, FORMAT_VERSION)
        if not _has(record, {"id": str, "fingerprint": dict, "parameters": int}):
            raise UserError(f"{self.path / RECORD} is damaged. Restore it from a copy.")
        return record

    def names_its_data(self) -> bool:
        """False if it trained on a caller's own loader, of which the settings know nothing."""
        return "loader" not in self.record()["fingerprint"]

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

    def model_step(self) -> int | None:
        """The step of the weights in model/; None if there are none."""
        try:
            return stored_step(self.path / MODEL)
        except UserError:
            return None

    def newest_described(self) -> Path | None:
        """The newest checkpoint whose config and tokenizer can be read."""
        from freetf.weights.description import read_description  # here, as a list of runs needs no tokenizers

        for path in reversed(checkpoint.list_checkpoints(self.path).values()):
            with suppress(UserError):
                read_description(path)
                return path
        return None

    def metrics(self) -> list[dict[str, Any]]:
        """Every whole line: a killed job may have left half of one."""
        return [record for record, _ in self._lines()]

    def stream_metrics(self) -> Iterator[dict[str, Any]]:
        return (record for record, _ in self._lines())

    def last_step(self) -> int:
        """The last that was logged, or 0. Reads only the end of the log."""
        size = (self.path / METRICS).stat().st_size if (self.path / METRICS).exists() else 0
        tails = (max(0, size - length) for length in (2**12, 2**16, 2**20))
        return next(
            filter(None, (max((r["step"] for r, _ in self._lines(at)), default=0) for at in tails)), 0
        )

    def _lines(self, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        if not (self.path / METRICS).exists():
            return
        with (self.path / METRICS).open("rb") as file:
            file.seek(start)
            while line := file.readline():
                try:
                    record = parse_json(line)
                except ValueError:
                    continue
                if isinstance(record, dict) and type(record.get("step")) is int and line.endswith(b"\n"):
                    yield record, file.tell()

    def writing(self, name: str = "") -> AbstractContextManager[Path]:
        return writing(self.path / name)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A POSIX lock: it works over NFS, dies with its process, and does not pass to forked workers."""
        with self.writing(".lock") as path:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise self._busy() from None
                log.warning(
                    f"{self.path} cannot be locked ({error.strerror}): see that no other job uses it."
                )
            yield
        finally:
            os.close(descriptor)

    def is_locked(self) -> bool:
        """Whether another process holds the lock. Asking takes none, but would end one of this process's."""
        try:
            with (self.path / ".lock").open("rb") as file:
                try:
                    os.lockf(file.fileno(), os.F_TEST, 0)
                except OSError as error:
                    return error.errno in (errno.EACCES, errno.EAGAIN)
        except OSError:
            pass
        return False

    def refuse_if_locked(self) -> None:
        if self.is_locked():
            raise self._busy()

    def _busy(self) -> UserError:
        return UserError(f"another job is running in {self.path}: stop it, or choose another run_dir.")

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Leaves the error that ends a job in the folder, until the next job begins."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            with suppress(UserError):
                write_text(self.path / ERROR, f"{kind}{error}\n".encode(errors="backslashreplace").decode())
            raise

    def holds_work(self) -> bool:
        """Whether a run here has made a step. Files of another origin under our names are an error."""
        with self.writing():
            if (self.path / RECORD).exists() and checkpoint.list_checkpoints(self.path):
                return True
            taken = [name for name in _RESERVED if os.path.lexists(self.path / name)]
            if taken and not self._has_record():
                raise UserError(
                    f"{self.path} holds {taken[0]} but is not a run folder: choose another run_dir."
                )
            return next(self._lines(), None) is not None

    def _has_record(self) -> bool:
        try:
            return bool(self.record())
        except NewerFormatError:
            raise
        except UserError:
            return False

    def begun(self) -> dict[str, str] | None:
        """The fingerprint of the data on which a run here has made steps."""
        return self.record()["fingerprint"] if self.holds_work() else None

    def refuse_if_different(
        self, settings: Mapping[str, Any], fingerprint: Mapping[str, str] | None = None
    ) -> None:
        """Call it before the data is prepared, and again with its fingerprint."""
        if not self.holds_work():
            return
        record, stored = self.record(), self.settings()
        if missing_classes(stored, settings):
            raise UserError(repeat_error(self.path, stored))
        found = changed_settings(stored, settings, with_vocabulary=fingerprint is not None)
        other_settings = found or any(key.startswith("data.") for key in changes(stored, settings))
        if fingerprint is not None:
            found += changed_data(stored, settings, record["fingerprint"], fingerprint)
        if found:
            resume = f"\nTo go on with its stored settings, give only {resume_argument(self.path)}"
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(found)}. "
                "Choose another run_dir; fork= branches off from this run, and init_from takes its weights."
                + (resume if other_settings else "")
            )

    def resume_point(
        self, settings: Mapping[str, Any], fingerprint: Mapping[str, str]
    ) -> tuple[Path | None, RunState]:
        """The newest whole checkpoint, if the run may go on from it. Changes nothing."""
        self.refuse_if_different(settings, fingerprint)
        newest, faults = checkpoint.newest_whole(self.path)
        if faults and newest is None:
            raise UserError(
                f"no checkpoint in {self.path} is whole: {faults[0]} To start again, choose another run_dir."
            )
        exported = self.model_step() or any((self.path / MODEL).glob("*.safetensors"))
        if newest is None and (exported or (settings.get("fork") and self.holds_work())):
            raise UserError(
                f"the run in {self.path} has no checkpoint left, so it cannot go on. "
                "Choose another run_dir; init_from starts a new run from this one's weights."
            )
        for fault in faults:
            log.warning(f"{fault.removesuffix(' Use another checkpoint.')} Going back to {newest}.")
        state, steps = read_state(newest) if newest else RunState(), settings["train"]["steps"]
        if steps < state.step or steps == state.step != state.summary.get("step"):
            key = next((key for key in ("epochs", "tokens") if settings["train"].get(key)), "steps")
            raise UserError(
                f"the run in {self.path} has reached step {state.step}: raise train.{key} to go beyond that."
            )
        return newest, state

    def begin(
        self,
        settings: Mapping[str, Any],
        fingerprint: Mapping[str, str],
        parameters: int,
        state: RunState,
        parent: Mapping[str, Any] | None = None,
    ) -> None:
        """Readies the folder to go on from `state`, and forgets what a killed job wrote beyond it."""
        step = state.step
        fresh = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]  # a sweep's agent chooses it
        record: dict[str, Any] = {"format_version": FORMAT_VERSION, "id": fresh}
        if self.holds_work():
            record = self.record()
        elif parent:
            record["parent"] = dict(parent)
        write_json(self.path / RECORD, record | {"fingerprint": dict(fingerprint), "parameters": parameters})
        write_text(
            self.path / RUN_CONFIG, yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
        )
        with self.writing("checkpoints") as folder:
            folder.mkdir(exist_ok=True)
            for leftover in folder.glob(".step_*.partial"):
                if (number := re.match(r"\.step_([0-9]+)", leftover.name)) and int(number[1]) > step:
                    log.warning(f"the save of {number[0][1:]} was cut short, and is discarded.")
                shutil.rmtree(leftover, ignore_errors=True)
            for later, path in checkpoint.list_checkpoints(self.path).items():
                if later > step:
                    path.rename(folder / f"damaged_{path.name}_{uuid.uuid4().hex[:8]}")
        with self.writing():
            for name in (RECORD, RUN_CONFIG, SUMMARY, f"{MODEL}/*"):
                pattern = Path(name).with_name(f".{Path(name).name}.*.partial")
                for leftover in self.path.glob(str(pattern)):
                    leftover.unlink()
            if (self.model_step() or 0) > step:  # its checkpoint was damaged: the steps are made anew
                (self.path / MODEL).rename(folder / f"replaced_{MODEL}_{uuid.uuid4().hex[:8]}")
            (self.path / ERROR).unlink(missing_ok=True)
            if state.summary:
                self.write_summary(state.summary)
            else:
                (self.path / SUMMARY).unlink(missing_ok=True)
        with self.writing(METRICS) as path:
            path.touch()
            os.truncate(
                path, max((end for record, end in self._lines() if record["step"] <= step), default=0)
            )

    def append(self, record: dict[str, Any], summary: dict[str, Any] | None = None) -> bool:
        """Logs a step. A failure returns False, and is raised by `flush`, where all ranks hear of it."""
        try:
            with self.writing(METRICS) as path, path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(finite(record)) + "\n")
            if summary:
                self.write_summary(summary)
        except UserError as error:
            self._failure = self._failure or error
        return self._failure is None

    def flush(self) -> None:
        """Before a checkpoint, so that the metrics on the disk never lag behind it."""
        if self._failure:
            raise self._failure
        with self.writing(METRICS) as path:
            sync(path)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / SUMMARY, finite(summary))


def checked_metrics(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """The log's lines, and a warning if any is missing. A checkpoint vouches for those before it."""
    saved = max(list_checkpoints(folder.path), default=0)
    due = (folder.record().get("parent") or {}).get("step", 0) + 1  # a fork's log starts after its parent's
    gaps = []
    for line in folder.stream_metrics():
        gaps += [range(due, line["step"])] * (line["step"] > due)
        due = max(due, line["step"] + 1)
        yield line
    gaps += [range(due, saved + 1)] * (saved >= due)
    if gaps:
        count, first = sum(gap.stop - gap.start for gap in gaps), gaps[0].start
        lost = f"the lines of {count:,} steps, the first of them" if count > 1 else "the line of"
        log.warning(
            f"{folder.path / METRICS} has lost {lost} step {first}. "
            "Training does not depend on them, but the charts will have a gap."
        )


def warn_of_lost_lines(folder: RunFolder) -> None:
    deque(checked_metrics(folder), maxlen=0)
