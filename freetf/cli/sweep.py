"""`freetf train --multirun`: Hydra's sweeper and launchers, with a run folder for each job."""

import hashlib
import math
import os
import re
import sys
import uuid
from contextlib import suppress
from itertools import islice
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from freetf.cli.runs import print_runs
from freetf.config.compose import (
    CONF,
    CONFIG_FLAG,
    SEARCH_PATH,
    chooses,
    forced,
    quote_literals,
    quoted,
    split_arguments,
)
from freetf.console import echo
from freetf.errors import UserError
from freetf.experiments.runner import run_job
from freetf.io import read_json, write_json
from freetf.runs.folder import RECORD
from freetf.runs.settings import Command

MAX_JOBS = 10_000


def sweep(arguments: list[str]) -> int:
    """Runs `freetf train` for each combination of the swept values, and lists the runs."""
    file, overrides = split_arguments(arguments)
    overrides = quote_literals(overrides, sweep=True)
    search_path = [text for text in overrides if text.startswith(SEARCH_PATH)]
    shared = [f"{CONFIG_FLAG}{file}", *search_path] if file else search_path
    swept, first_job = _parse(overrides)
    command = Command([*shared, *first_job])
    command.settings()  # a mistake that all jobs share is reported once
    # Hydra composes every job too. Each job reads the file and the stored run for itself.
    added = command.added
    if command.inherited.values:
        overrides, swept = list(map(forced, overrides)), list(map(forced, swept))
    logs = _log_folder([*added, *search_path], overrides)
    note = f"freetf-{uuid.uuid4().hex[:8]}.json"  # a job may run on another machine

    def job(config: DictConfig) -> None:
        own = [text for text in HydraConfig.get().overrides.task if text not in added]
        chosen = [*shared, *_with_run_dir(own, config, swept)]
        output = Path(HydraConfig.get().runtime.output_dir)
        write_json(output / note, {"arguments": chosen})
        run_job(chosen, output)

    # Hydra reads sys.argv, and prints a traceback unless it is asked to raise.
    sys.argv[1:] = ["--multirun", *added, *overrides, f"hydra.sweep.dir={quoted(str(logs))}"]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        hydra.main(str(CONF), "train", version_base="1.3")(job)()
    except HydraException as error:
        cure = " For submitit, install the slurm extra." if "hydra/launcher" in str(error) else ""
        raise UserError(f"{str(error).strip().splitlines()[0]}.{cure}") from None
    finally:
        _print_table(sorted(logs.rglob(note)))
    return 0


def _parse(overrides: list[str]) -> tuple[list[str], list[str]]:
    """The swept keys, and those of the first job's overrides that need no running Hydra."""
    try:
        parsed = OverridesParser.create().parse_overrides(overrides)
    except HydraException as error:
        raise UserError(f"cannot read the sweep: {str(error).splitlines()[0]}. Use KEY=A,B,C.") from None
    swept = {
        override.get_key_element(): _values(override) for override in parsed if override.is_sweep_override()
    }
    if math.prod(map(len, swept.values())) > MAX_JOBS:
        raise UserError(f"the sweep has more than {MAX_JOBS:,} jobs: list fewer values.")
    fixed = [
        text for text, override in zip(overrides, parsed, strict=True) if not override.is_sweep_override()
    ]
    first = [*fixed, *(f"{key}={values[0]}" for key, values in swept.items())]
    return list(swept), [text for text in first if not re.search(r"^[+~]*hydra[./]|\$\{hydra:", text)]


def _values(override: Override) -> list[str]:
    """The values of a swept key, up to one too many."""
    listed = (override.is_choice_sweep() or override.is_range_sweep()) and not isinstance(
        override.value(), Glob
    )
    if listed and (values := list(islice(override.sweep_string_iterator(), MAX_JOBS + 1))):
        return values
    raise UserError(
        f"cannot sweep over {override.get_key_element()} like this: use KEY=A,B,C or KEY=range(...)."
    )


def _with_run_dir(overrides: list[str], config: DictConfig, swept: list[str]) -> list[str]:
    """A job's overrides with a folder of its own, if the sweep has a `run_dir`."""
    if config.run_dir is None or (config.resume is not None and not chooses(overrides, "run_dir")):
        return overrides
    folder = Path(config.run_dir)  # resolved here, as ${hydra:job.num} means nothing to the job
    if not ("run_dir" in swept or OmegaConf.is_interpolation(config, "run_dir")):
        folder /= _folder_name([text for text in overrides if text.split("=")[0] in swept])
    return [text for text in overrides if not text.startswith("run_dir=")] + [f"run_dir={folder}"]


def _log_folder(presets: list[str], overrides: list[str]) -> Path:
    """Where Hydra would keep the logs of a sweep that begins now."""
    given = [text for text in overrides if text.startswith("hydra.sweep.dir=")]
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return Path(hydra.compose("train", [*presets, *given], return_hydra_config=True).hydra.sweep.dir)


def _print_table(notes: list[Path]) -> None:
    folders = []
    for note in notes:
        with suppress(UserError):  # the job has reported it
            command = Command(read_json(note)["arguments"])
            folders.append(command.find_run_dir(command.settings())[0])
    if begun := [folder for folder in dict.fromkeys(folders) if (folder / RECORD).is_file()]:
        echo("\nThe sweep's runs:\n")
        print_runs(begun)


def _folder_name(overrides: list[str]) -> str:
    """A name that differs for different overrides, and that neither a shell nor Hydra needs quoted."""
    text = "_".join(override.replace("=", "-") for override in overrides) or "job"
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", text)[:100]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
