"""Tasks of lm-evaluation-harness, run by name."""

import difflib
import logging
import math
import os
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from jinja2 import TemplateError
from tokenizers import Tokenizer

from freetf.config.schema import TaskOptions
from freetf.errors import UserError
from freetf.inference.task_ranks import reason
from freetf.model.transformer import FreeTransformer

log = logging.getLogger(__name__)

PRESETS = {"paper": ("humaneval_plus", "mbpp", "gsm8k", "mmlu", "commonsense_qa")}
HARNESS_SEED = 1234  # so that seed 0 picks the few-shot examples that the harness picks by default
BOOTSTRAP_SAMPLES = 1000

TaskMetrics = dict[str, dict[str, float]]


def run_tasks(model: FreeTransformer, tokenizer: Tokenizer, tasks: list[str], **options: Any) -> TaskMetrics:
    """Each task's and group's metrics, their standard errors (`acc_stderr`), and `samples`, the rows scored.

    Where there are any, `truncated` counts the rows whose prompt lost its start, and `unfinished_reasoning`
    those that never came to an answer. `options` are the fields of `TaskSuite`. Under torch.distributed
    every rank must call this, and all return the same metrics.
    """
    return TaskSuite(tasks, **options).run(model, tokenizer)


@dataclass
class TaskSuite(TaskOptions):
    """Tasks with their options. They are found at once, and their data is loaded once for all models."""

    names: Sequence[str]
    _: KW_ONLY
    include_path: str | None = None  # the harness's name for `task_dir`

    def __post_init__(self) -> None:
        if find_spec("lm_eval") is None:
            raise UserError(
                "tasks need lm-evaluation-harness: install freetf's `tasks` extra, freetf[tasks]."
            )
        given, limit = [self.names] if isinstance(self.names, str) else self.names, self.limit
        self.names = names = list(
            dict.fromkeys(task for name in given for task in PRESETS.get(name, (name,)))
        )
        if not names:
            raise UserError("there are no tasks to run: name at least one, such as tasks=[arc_easy].")
        if problems := self.problems():
            raise UserError(f"{'; '.join(problems)}.")
        self.limit = int(limit) if limit is not None and limit >= 1 else limit
        self._manager = find_tasks(names, self.include_path or self.task_dir, self.allow_code)
        self._loaded: dict[str, Any] = {}

    def load(self) -> None:
        """Reads the tasks' data and code, unless that is done. Only the first rank needs them."""
        if self._loaded:
            return
        cure = "Check the task's file, and that its dataset can be reached or is cached."
        with _harness_state(self.seed, self.allow_code):
            try:
                loaded = self._manager.load(self.names)
            except Exception as error:  # datasets, the hub's client and the tasks' code share no base class
                raise UserError(f"cannot load {', '.join(self.names)} ({reason(error)}). {cure}") from error
        for name, task in loaded["tasks"].items():
            # A task's class can hide this from the index.
            if getattr(task, "UNSAFE_CODE", False) and not self.allow_code:
                raise _unsafe_code_error([name])
            # As in the harness, a task that asks for no examples never gets any.
            if self.num_fewshot is None or task.get_config("num_fewshot") == 0:
                task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
            else:
                task.set_config("num_fewshot", self.num_fewshot)
        self._set_generation(_generating_tasks(loaded))
        self._loaded = loaded

    def adapter(self, model: FreeTransformer, tokenizer: Tokenizer) -> Any:
        """The model as the harness takes it. Raises if the options do not suit it."""
        from freetf.inference.harness import HarnessModel

        return HarnessModel(
            model,
            tokenizer,
            self.draws,
            self.batch_size,
            self.seed,
            self.particles,
            chat=model.config.chat_prompts if self.chat is None else self.chat,
            max_length=self.max_length,
            think_end_token=self.think_end_token,
            think_tokens=self.think_tokens,
        )

    def run(self, model: FreeTransformer, tokenizer: Tokenizer) -> TaskMetrics:
        """The metrics, as `run_tasks` returns them."""
        adapter = self.adapter(model, tokenizer)
        with self._explaining_errors():  # for the other ranks, which meet the errors of a request too
            return adapter.ranks.run_on_first_rank(lambda: self._run(adapter))

    def _run(self, adapter: Any) -> TaskMetrics:
        self.load()
        first = self._evaluate(adapter, self._loaded)
        metrics = {name: kept for name, found in first["results"].items() if (kept := _metrics(found))}
        if self.repeats > 1:
            for name, rates in self._repeat(adapter, first["samples"]).items():
                metrics[name] = metrics.get(name, {}) | rates
        for (name, what), rows in adapter.incomplete.items():
            metrics.setdefault(name, {})[what] = len(rows)
        return metrics

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (TemplateError, AssertionError, ValueError) as error:  # the task does not suit its data
            cure = "Check the task's file and num_fewshot."
            raise UserError(f"cannot run {', '.join(self.names)} ({reason(error)}). {cure}") from error

    def _set_generation(self, tasks: Mapping[str, Any]) -> None:
        """Applies `temperature` to the tasks that generate, and checks that `repeats` suits them."""
        if not tasks and (self.repeats > 1 or self.temperature is not None):
            raise UserError(
                f"repeats and temperature apply to tasks that generate text, and {', '.join(self.names)} "
                "only scores it: leave them out."
            )
        for name, task in tasks.items():
            if self.repeats > 1 and task.get_config("repeats") > 1:
                raise UserError(f"{name} has repeats of its own: leave out repeats.")
            if self.temperature is not None:
                sampling = {"temperature": self.temperature, "do_sample": self.temperature > 0}
                task.set_config("generation_kwargs", (task.get_config("generation_kwargs") or {}) | sampling)

    def _evaluate(self, adapter: Any, loaded: Mapping[str, Any]) -> Any:
        """The harness's results for one try at the `loaded` tasks."""
        # simple_evaluate would reseed torch, and return nothing wherever LOCAL_RANK is not 0.
        from lm_eval.evaluator import evaluate

        for task in loaded["tasks"].values():
            task.set_fewshot_seed(seed=HARNESS_SEED + self.seed)  # the same examples in every call
        with _harness_state(self.seed, self.allow_code), self._explaining_errors():
            return evaluate(
                adapter,
                loaded,
                limit=self.limit,
                bootstrap_iters=BOOTSTRAP_SAMPLES,
                log_samples=self.repeats > 1,
                apply_chat_template=adapter.chat,
                fewshot_as_multiturn=adapter.chat,
                confirm_run_unsafe_code=self.allow_code,
            )

    def _repeat(self, adapter: Any, first: Mapping[str, list[dict[str, Any]]]) -> TaskMetrics:
        """pass@k of the tasks that generate. Each try goes through the task's own filters and metrics."""
        tasks, samples = _generating_tasks(self._loaded), first
        outcomes: dict[str, dict] = {name: defaultdict(lambda: defaultdict(list)) for name in tasks}
        for repeat in range(self.repeats):
            if repeat:
                adapter.repeat = repeat
                samples = self._evaluate(adapter, {"tasks": tasks})["samples"]
            for name in tasks:
                for sample in samples[name]:
                    for metric in sample["metrics"]:
                        outcomes[name][metric, sample["filter"]][sample["doc_id"]].append(sample[metric])
        codes = adapter.model.config.n_codes or 1
        return {name: _task_pass_rates(name, task, outcomes[name], codes) for name, task in tasks.items()}


def _generating_tasks(loaded: Mapping[str, Any]) -> dict[str, Any]:
    return {name: task for name, task in loaded["tasks"].items() if task.OUTPUT_TYPE == "generate_until"}


def find_tasks(names: list[str], include_path: str | None, allow_code: bool) -> Any:
    """A TaskManager that knows all the names. It has downloaded nothing, and imported no task's code."""
    from lm_eval.tasks import TaskManager

    folder = None if include_path is None else Path(include_path).expanduser()
    if folder is not None and not folder.is_dir():
        raise UserError(f"task_dir={include_path} is not a folder: give one that holds task files.")
    for path in folder.rglob("*.yaml") if folder else ():
        try:
            with suppress(OSError, yaml.YAMLError):  # the harness passes over such a file
                yaml.compose(path.read_bytes(), yaml.SafeLoader)
        except RecursionError:  # the harness's C loader would crash the process
            raise UserError(f"{path} is nested too deep: take it out of task_dir.") from None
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
        raise _unsafe_code_error(unsafe)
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


def _unsafe_code_error(names: list[str]) -> UserError:
    return UserError(
        f"{', '.join(names)} would run code that the model writes, unsandboxed: "
        "set allow_code=true, inside a container that you can throw away."
    )


def pass_at_k(outcomes: Sequence[float], k: int, codes: int = 1) -> float:
    """The unbiased estimate of the chance that one of a row's first `k` tries passes, from all its tries.

    The tries go round so many `codes`. Only those with the same code can stand in for each other.
    """
    failure = 1.0
    for first in range(min(k, codes)):
        tries, taken = outcomes[first::codes], len(range(first, k, codes))
        failure *= math.comb(len(tries) - int(sum(tries)), taken) / math.comb(len(tries), taken)
    return 1 - failure


def pass_rates(rows: Sequence[Sequence[float]], codes: int = 1) -> dict[str, float]:
    """pass@1, 2, 4, ... and all tries, with standard errors, from each row's outcomes of 0 or 1."""
    tries, rates = len(rows[0]), {}
    for k in sorted({tries, *(2**power for power in range(tries.bit_length()))}):
        estimates = [pass_at_k(row, k, codes) for row in rows]
        rates[f"pass@{k}"] = statistics.fmean(estimates)
        if len(rows) > 1:
            rates[f"pass@{k}_stderr"] = statistics.stdev(estimates) / math.sqrt(len(rows))
    return rates


def _task_pass_rates(
    name: str, task: Any, outcomes: Mapping[tuple[str, str], dict[int, list]], codes: int
) -> dict[str, float]:
    """pass@k of each metric that is 0 or 1. `outcomes` has each row's tries, by metric and filter."""
    rates, several = {}, len({metric for metric, _ in outcomes}) > 1
    for (metric, cut), rows in outcomes.items():
        binary = all(isinstance(x, Real | np.bool_) and x in (0, 1) for row in rows.values() for x in row)
        if binary and task.higher_is_better().get(metric) is not False:
            for key, rate in pass_rates(list(rows.values()), codes).items():
                prefix = f"{metric}_" if several else ""
                rates[f"{prefix}{key},{cut}".removesuffix(",none")] = rate
    if not rates:
        log.warning(f"{name} has no pass@k, since none of its metrics is 1 for a pass and 0 for a fail.")
    return rates


@contextmanager
def _harness_state(seed: int, allow_code: bool) -> Iterator[None]:
    """Sets the process-wide state that the harness and its tasks read, and puts it back afterwards."""
    # Its bootstrap would otherwise fork a process for each core.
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
