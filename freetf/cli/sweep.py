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
from freetf.config.arguments import CONFIG_FLAG, SEARCH_PATH, plain_arguments, quoted
from freetf.config.loading import CONF, forced, quote_literals, read_run_config, with_recipe
from freetf.console import echo
from freetf.errors import UserError
from freetf.experiments.runner import run_job
from freetf.io import read_json, write_json
from freetf.runs.folder import RECORD
from freetf.runs.naming import run_dir_of

MAX_JOBS = 10_000


def sweep(arguments: list[str]) -> int:
    arguments = plain_arguments(arguments)
    file = [word for word in arguments if word.startswith(CONFIG_FLAG)]
    search = [word for word in arguments if word.startswith(SEARCH_PATH)]
    overrides = quote_literals([word for word in arguments if word not in file], sweep=True)
    try:
        parsed = OverridesParser.create().parse_overrides(overrides)
    except HydraException as error:
        raise UserError(f"cannot read the sweep: {str(error).splitlines()[0]}. Use KEY=A,B,C.") from None
    swept = {override.get_key_element(): override for override in parsed if override.is_sweep_override()}
    fixed = [
        text for text, override in zip(overrides, parsed, strict=True) if not override.is_sweep_override()
    ]
    fixed = [text for text in fixed if not re.match(r"[+~]*hydra[./]", text)]
    if open_ended := [key for key, override in swept.items() if not _is_listed(override)]:
        raise UserError(f"cannot sweep over {open_ended[0]} like this: use KEY=A,B,C or KEY=range(...).")
    if math.prod(map(_length, swept.values())) > MAX_JOBS:
        raise UserError(f"the sweep has more than {MAX_JOBS:,} jobs: list fewer values.")
    first = [f"{key}={next(override.sweep_string_iterator())}" for key, override in swept.items()]
    checked = [text for text in (*file, *search, *fixed, *first) if "${hydra:" not in text]
    read_run_config(checked)  # a mistake that all jobs share is reported once
    # Hydra composes every job too. Each job reads the file and the stored run for itself.
    recipe, added, _ = with_recipe(checked)
    if recipe.values:
        overrides, swept = forced(overrides), dict(zip(forced(list(swept)), swept.values(), strict=True))
    logs = _log_folder([*added, *search], overrides)
    note = f"freetf-{uuid.uuid4().hex[:8]}.json"  # a job may run on another machine

    def job(config: DictConfig) -> None:
        chosen = [text for text in HydraConfig.get().overrides.task if text not in added]
        resumes = config.resume is not None and not any(text.startswith("run_dir=") for text in chosen)
        if config.run_dir is not None and not resumes:
            folder = Path(config.run_dir)  # resolved here, as ${hydra:job.num} means nothing to the job
            if not ("run_dir" in swept or OmegaConf.is_interpolation(config, "run_dir")):
                folder /= _folder_name([text for text in chosen if text.split("=")[0] in swept])
            chosen = [text for text in chosen if not text.startswith("run_dir=")] + [f"run_dir={folder}"]
        chosen, output = [*file, *search, *chosen], Path(HydraConfig.get().runtime.output_dir)
        write_json(output / note, {"arguments": chosen})
        if status := run_job(chosen, output):
            raise UserError(
                f"the job {' '.join(chosen)} ended with status {status}. The same command resumes."
            )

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


def _log_folder(presets: list[str], overrides: list[str]) -> Path:
    """Where Hydra would keep the logs of a sweep that begins now."""
    given = [text for text in overrides if text.startswith("hydra.sweep.dir=")]
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return Path(hydra.compose("train", [*presets, *given], return_hydra_config=True).hydra.sweep.dir)


def _print_table(notes: list[Path]) -> None:
    folders = []
    for note in notes:
        with suppress(UserError):  # the job has reported it
            folders.append(run_dir_of(*read_run_config(read_json(note)["arguments"])))
    if begun := [folder for folder in dict.fromkeys(folders) if (folder / RECORD).is_file()]:
        echo("\nThe sweep's runs:\n")
        print_runs(begun)


def _length(override: Override) -> int:
    return sum(1 for _ in islice(override.sweep_string_iterator(), MAX_JOBS + 1))


def _is_listed(override: Override) -> bool:
    if not (override.is_choice_sweep() or override.is_range_sweep()) or isinstance(override.value(), Glob):
        return False
    return next(override.sweep_string_iterator(), None) is not None


def _folder_name(overrides: list[str]) -> str:
    """Holds nothing that a shell or Hydra would need quoted, and differs for different overrides."""
    text = "_".join(override.replace("=", "-") for override in overrides) or "job"
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", text)[:100]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
