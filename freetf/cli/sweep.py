"""`freetf train --multirun`: Hydra's sweeper and launchers, with a run folder for each job."""

import hashlib
import os
import re
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException
from omegaconf import DictConfig

from freetf.errors import UserError
from freetf.experiments.jobs import run_job
from freetf.runs.overrides import CONF, TrainKeys, quote_literals, read_run_config, register


def sweep(arguments: list[str]) -> int:
    overrides = quote_literals(arguments, sweep=True)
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
    first = [f"{key}={next(override.sweep_string_iterator())}" for key, override in swept.items()]
    checked = [text for text in (*fixed, *first) if "${hydra:" not in text]
    read_run_config(checked)  # a mistake that all jobs share is reported once
    own_folders = "run_dir" in swept or any(text.startswith("run_dir=") and "${" in text for text in fixed)

    def job(config: DictConfig) -> None:
        chosen = list(HydraConfig.get().overrides.task)
        if config.run_dir is not None:  # resolved here, as ${hydra:job.num} means nothing to the job
            folder = Path(config.run_dir)
            if not own_folders:
                folder /= _folder_name([text for text in chosen if text.split("=")[0] in swept])
            chosen = [text for text in chosen if not text.startswith("run_dir=")] + [f"run_dir={folder}"]
        if status := run_job(chosen, Path(HydraConfig.get().runtime.output_dir)):
            raise UserError(
                f"the job {' '.join(chosen)} ended with status {status}. The same command resumes."
            )

    register("train", TrainKeys)
    # Hydra reads sys.argv, and prints a traceback unless it is asked to raise.
    sys.argv[1:] = ["--multirun", *overrides]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        hydra.main(str(CONF), "train", version_base="1.3")(job)()
    except HydraException as error:
        cure = " For submitit, install the slurm extra." if "hydra/launcher" in str(error) else ""
        raise UserError(f"{str(error).strip().splitlines()[0]}.{cure}") from None
    return 0


def _is_listed(override: Override) -> bool:
    if not (override.is_choice_sweep() or override.is_range_sweep()) or isinstance(override.value(), Glob):
        return False
    return next(override.sweep_string_iterator(), None) is not None


def _folder_name(overrides: list[str]) -> str:
    """Holds nothing that a shell or Hydra would need quoted, and differs for different overrides."""
    text = "_".join(override.replace("=", "-") for override in overrides) or "job"
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", text)[:100]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
