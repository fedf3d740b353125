"""Running tasks of lm-evaluation-harness by name."""

import difflib
import math
import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from jinja2 import TemplateError
from tokenizers import Tokenizer

from freetf.errors import UserError
from freetf.model.transformer import FreeTransformer

PRESETS = {"paper": ("humaneval_plus", "mbpp", "gsm8k", "mmlu", "commonsense_qa")}
HARNESS_SEED = 1234  # so that seed 0 picks the few-shot examples that the harness picks by default
BOOTSTRAP_SAMPLES = 1000


def run_tasks(
    model: FreeTransformer,
    tokenizer: Tokenizer,
    tasks: list[str],
    *,
    num_fewshot: int | None = None,
    limit: int | float | None = None,
    include_path: str | None = None,
    draws: int = 1,
    particles: int = 0,
    batch_size: int = 8,
    seed: int = 0,
    allow_code: bool = False,
) -> dict[str, dict[str, float]]:
    """Each task's and group's metrics, their standard errors (`acc_stderr`), and `samples`, the rows scored.

    `limit` is a number of rows for each task, or a share if below 1. `include_path` is a folder of task
    files. Under torch.distributed every rank must call this, and all return the same metrics.
    """
    if find_spec("lm_eval") is None:
        raise UserError("tasks need lm-evaluation-harness: install freetf's `tasks` extra, freetf[tasks].")
    names = list(dict.fromkeys(task for name in tasks for task in PRESETS.get(name, (name,))))
    if not names:
        raise UserError("there are no tasks to run: name at least one, such as tasks=[arc_easy].")
    if num_fewshot is not None and num_fewshot < 0:
        raise UserError(f"num_fewshot must be 0 or more, not {num_fewshot}.")
    if limit is not None and not (0 < limit < 1 or (limit >= 1 and limit % 1 == 0)):
        raise UserError(f"limit must be a number of rows, or a share between 0 and 1, not {limit}.")
    from freetf.inference.harness import HarnessModel

    adapter = HarnessModel(model, tokenizer, draws, batch_size, seed, particles)
    manager = _find(names, include_path, allow_code)
    # simple_evaluate would reseed torch, and return nothing wherever LOCAL_RANK is not 0.
    from lm_eval.evaluator import evaluate

    with _harness_state(seed, allow_code):
        try:
            loaded = manager.load(names)
        except Exception as error:  # datasets, the hub's client and the tasks' own code share no base class
            cure = "Check the task's file, and that its dataset can be reached or is cached."
            raise UserError(f"cannot load {', '.join(names)} ({_reason(error)}). {cure}") from error
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) and not allow_code:  # a task class can hide it from _find
                raise _runs_code([name])
            _set_fewshot(task, num_fewshot, seed)
        try:
            results: Any = evaluate(
                adapter,
                loaded,
                limit=limit,
                bootstrap_iters=BOOTSTRAP_SAMPLES,
                log_samples=False,
                confirm_run_unsafe_code=allow_code,
            )
        except UserError:
            raise
        except (TemplateError, AssertionError, ValueError) as error:  # the task does not suit its data
            cure = "Check the task's file and num_fewshot."
            raise UserError(f"cannot run {', '.join(names)} ({_reason(error)}). {cure}") from error
    metrics = [{name: kept for name, found in results["results"].items() if (kept := _metrics(found))}]
    if dist.is_initialized():  # generated code can time out on one rank and not on another
        dist.broadcast_object_list(metrics, 0)
    return metrics[0]


def _find(names: list[str], include_path: str | None, allow_code: bool) -> Any:
    """A TaskManager that knows all the names. It has downloaded nothing, and imported no task's code."""
    from lm_eval.tasks import TaskManager

    folder = None if include_path is None else Path(include_path).expanduser()
    if folder is not None and not folder.is_dir():
        raise UserError(f"task_dir={include_path} is not a folder: give one that holds task files.")
    # Indexing the harness's own thousands of files is slow, so local tasks are tried alone first.
    for built_in in (False, True):
        manager = TaskManager(include_path=folder, include_defaults=built_in)
        parts = {name: list(_parts(name, manager.task_index, ())) for name in names}
        unknown = [part for found in parts.values() for part, config in found if config is None]
        if not unknown:
            break
    else:
        close = difflib.get_close_matches(unknown[0], [*manager.all_tasks, *PRESETS], n=3)
        raise UserError(
            f"there is no task {unknown[0]}{' (close: ' + ', '.join(close) + ')' if close else ''}: "
            "name one of the harness's, or one that a valid .yaml file in task_dir defines."
        )
    unsafe = [name for name in names if any(c and c.get("unsafe_code") for _, c in parts[name])]
    if unsafe and not allow_code:
        raise _runs_code(unsafe)
    return manager


def _parts(
    item: str | dict[str, Any], index: Mapping[str, Any], above: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """The name and config of a task, tag or group and of all that it holds; None for an unknown name."""
    inline = item if isinstance(item, dict) else {}
    name = str(inline.get("group") or inline.get("task") if inline else item)
    if name in above:
        raise UserError(f"the group {name} contains itself: correct its task file.")
    entry = index.get(name)
    if entry is None and not inline.keys() & {"group", "include", "dataset_path", "custom_dataset"}:
        yield name, None
        return
    config = {**(entry.cfg or {}), **inline} if entry else inline
    yield name, config
    members = sorted(entry.tags) if entry and entry.cfg is None else config.get("task")
    if entry and entry.cfg and not isinstance(members, list):  # a group named by an inline `task` key
        members = entry.cfg.get("task")
    for member in members if isinstance(members, list) else ():
        yield from _parts(member, index, (*above, name))


def _set_fewshot(task: Any, num_fewshot: int | None, seed: int) -> None:
    own = task.get_config("num_fewshot")
    # As in the harness, a task that asks for no examples never gets any.
    task.set_config(key="num_fewshot", value=(own or 0) if num_fewshot is None or own == 0 else num_fewshot)
    task.set_fewshot_seed(seed=HARNESS_SEED + seed)


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _runs_code(names: list[str]) -> UserError:
    return UserError(
        f"{', '.join(names)} would run code that the model writes, unsandboxed: "
        "set allow_code=true, inside a container that you can throw away."
    )


@contextmanager
def _harness_state(seed: int, allow_code: bool) -> Iterator[None]:
    """Sets the process-wide state that the harness and its tasks read, and puts it back afterwards."""
    # Its bootstrap would otherwise fork a process for each core, from every rank.
    wanted = {"DISABLE_MULTIPROC": "1"} | ({"HF_ALLOW_CODE_EVAL": "1"} if allow_code else {})
    before = {name: os.environ.get(name) for name in wanted}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    os.environ.update(wanted)
    random.seed(seed)
    np.random.seed((HARNESS_SEED + seed) % 2**32)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _metrics(found: Mapping[str, Any]) -> dict[str, float]:
    """The finite numbers among a task's results, whose keys are "metric,filter"."""
    metrics = {
        key.removesuffix(",none"): float(value)
        for key, value in found.items()
        if "," in key and isinstance(value, Real) and math.isfinite(value)
    }
    return metrics | {"samples": int(found["sample_len"])} if metrics and "sample_len" in found else metrics
