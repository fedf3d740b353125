"""The checkpoint format: safetensors shards, which torch.distributed.checkpoint reads, and a manifest.

The default storage of torch.distributed.checkpoint keeps its index in a pickle, which can run code.
Importing this does not load torch, so that a command can check a folder first.
"""

import fcntl
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from freetf.errors import UserError
from freetf.io import NewerFormatError, file_crc32, partial_path, read_json, sync, write_json, writing

FORMAT_VERSION = 1
LORA_VERSION = 2  # only with adapters, which a reader of version 1 would not merge
MANIFEST, MODEL, OPTIMIZER = "checkpoint.json", "weights", "optimizer"
EXTRAS = "extras.safetensors"  # the state of the user's own optimizer, scheduler and callbacks
# What `verify` can skip: all that only a resume needs, or all but the model's description.
TRAINING_STATE = (OPTIMIZER, EXTRAS)
TENSORS = (MODEL, *TRAINING_STATE)

Fingerprints = dict[str, dict[str, int]]  # the size and CRC-32 of each file, by its path in the checkpoint


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step_{step:06d}"


def list_checkpoints(run_dir: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    names = (re.fullmatch(r"step_([0-9]+)", path.name) for path in (run_dir / "checkpoints").glob("step_*"))
    return {step: checkpoint_path(run_dir, step) for step in sorted(int(name[1]) for name in names if name)}


def latest_valid_checkpoint(run_dir: Path, skip: tuple[str, ...] = ()) -> tuple[Path | None, list[str]]:
    """The newest checkpoint that passes `verify`, and what is wrong with each newer one."""
    faults: list[str] = []
    for path in reversed(list_checkpoints(run_dir).values()):
        try:
            with held(path):
                verify(path, skip)
            return path, faults
        except NewerFormatError:
            raise
        except UserError as error:
            if path not in list_checkpoints(run_dir).values():  # a live job has saved newer ones since
                return latest_valid_checkpoint(run_dir, skip)
            faults.append(str(error))
    return None, faults


@contextmanager
def held(folder: Path, exclusive: bool = False) -> Iterator[bool]:
    """Locks a checkpoint: readers share it, and a job takes it alone to delete it.

    Yields False if an `exclusive` lock is refused. Where there is nothing to lock, or no locks, all go ahead.
    """
    with ExitStack() as stack:
        granted = True
        try:
            file = stack.enter_context((folder / MANIFEST).open("r+b" if exclusive else "rb"))  # as NFS asks
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        except OSError as error:
            granted = not isinstance(error, BlockingIOError)
        yield granted


@contextmanager
def explaining_deletion(folder: Path) -> Iterator[None]:
    """Explains the failure of a block that reads a checkpoint which is not `held`, and has been deleted."""
    try:
        yield
    except BaseException as error:  # torch's CheckpointException is no Exception
        if folder.exists() or isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise UserError(
            f"{folder} was deleted while it was read, as a running job does with its older checkpoints: "
            "try again, or use a copy from `freetf export`."
        ) from error


def fingerprint_file(path: Path) -> dict[str, int]:
    return {"bytes": path.stat().st_size, "crc32": file_crc32(path)}


@lru_cache(maxsize=4096)
def _fingerprint_once(path: Path, *identity: int) -> dict[str, int]:
    """Cached by the file's `identity`, since choosing a checkpoint verifies it, and so does opening it."""
    return fingerprint_file(path)


def copy_checkpoint(source: Path, target: Path, state: dict[str, Any]) -> None:
    """Copies a checkpoint, and gives the copy another `state`."""
    files, partial = read_manifest(source)["files"], partial_path(target)
    with writing(target):
        for name in files:
            if not (copy := partial / name).resolve().is_relative_to(partial.resolve()):
                raise UserError(f"{source} lists a file outside it. Use another checkpoint.")
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:  # a checkpoint's files never change, so two runs can share them
                os.link(source / name, copy)
            except OSError:
                shutil.copyfile(source / name, copy)
                sync(copy)
        publish(partial, target, state, files)


def publish(partial: Path, target: Path, state: dict[str, Any], files: Fingerprints) -> None:
    """Adds the manifest to a folder of synced `files`, and only then gives the folder its name."""
    version = LORA_VERSION if state.get("lora") else FORMAT_VERSION
    manifest = {"format_version": version, "state": state, "state_crc32": _json_crc32(state), "files": files}
    write_json(partial / MANIFEST, manifest)
    for subfolder in {(partial / name).parent for name in files}:
        sync(subfolder)
    partial.rename(target)
    sync(target.parent)


def read_manifest(folder: Path) -> dict[str, Any]:
    """checkpoint.json, with the run's `state` and the fingerprints of the `files`."""
    manifest = read_json(folder / MANIFEST, LORA_VERSION)
    if manifest.get("state_crc32") not in (None, _json_crc32(manifest.get("state"))):  # older ones have none
        raise UserError(f"{folder / MANIFEST} is damaged. Use another checkpoint.")
    return manifest


def _json_crc32(value: Any) -> int:
    """CRC-32 of the value as canonical JSON."""
    return zlib.crc32(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode())


def verify(folder: Path, skip: tuple[str, ...] = ()) -> None:
    """Raises a UserError unless each file, but those whose paths start with `skip`, is as it was written."""
    manifest = read_manifest(folder)
    listed = manifest.get("files")
    if not (listed and isinstance(listed, dict) and isinstance(manifest.get("state"), dict)):
        raise UserError(f"{folder / MANIFEST} is damaged. Use another checkpoint.")

    def check(name: str) -> None:
        try:
            stat = (folder / name).stat()
            found = _fingerprint_once(folder / name, stat.st_ino, stat.st_size, stat.st_ctime_ns)
            fault = None if found == listed[name] else "is cut off or damaged"
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        if fault:
            raise UserError(f"{folder / name} {fault}. Use another checkpoint.")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, [name for name in listed if not name.startswith(skip)]))
