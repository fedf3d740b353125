"""`freetf train`."""

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from freetf.advice import TrainingHistory
from freetf.cli.help import print_train_help, wants_help
from freetf.cli.output import command_line, print_metrics, quiet_lightning, tool_line
from freetf.cli.paths import check_paths
from freetf.config.compose import GROUPS
from freetf.config.schema import TARGET, RunConfig
from freetf.console import echo
from freetf.devices import count_gpus
from freetf.distributed import STOP_SIGNALS, exit_status, has_peers, is_first_rank
from freetf.errors import SharedError, UserError
from freetf.io import check_folder
from freetf.process import heavy_imports, keep_freed_memory
from freetf.runs.folder import MODEL, RunFolder
from freetf.runs.settings import read_command
from freetf.weights.checkpoint import checkpoint_path
from freetf.weights.locating import BEST

if TYPE_CHECKING:
    from freetf.runs.train import Outcome

USAGE = """usage: freetf train [--multirun] [--config FILE] [KEY=VALUE ...]

Trains a model. The same command resumes, and so does resume=RUN. With --multirun, KEY=A,B,C sweeps."""


def run(arguments: list[str]) -> int:
    if wants_help(arguments):
        print_train_help(USAGE, GROUPS, arguments)
        return 0
    if "-m" in arguments or "--multirun" in arguments:
        from freetf.cli.sweep import sweep

        return sweep([argument for argument in arguments if argument not in ("-m", "--multirun")])
    try:
        settings, run_dir = read_command(arguments)
    except UserError as error:  # every rank has the same arguments
        raise SharedError(str(error)) from None
    if settings.dry_run:
        from freetf.cli.dry_run import print_estimate

        print_estimate(settings)
        return 0
    # Ranks must meet before one fails, or the others would wait for it.
    if not (has_peers() or RunFolder(run_dir).has_steps()):
        check_folder(run_dir)
        check_paths(settings)
    with heavy_imports():
        from freetf.runs.train import train

    quiet_lightning()
    if not count_gpus(settings.trainer.accelerator):
        keep_freed_memory()
    outcome = train(settings, run_dir)
    for number in STOP_SIGNALS if outcome.signal else ():  # launchers repeat theirs
        signal.signal(number, signal.SIG_IGN)
    if is_first_rank():
        _print_outcome(outcome, settings, run_dir)
    return exit_status(128 + outcome.signal) if outcome.signal else 0


def _print_outcome(outcome: "Outcome", settings: RunConfig, run_dir: Path) -> None:
    """Prints how to resume; or the results, and the commands to run next."""
    if outcome.step < outcome.steps:
        cause = f" on {outcome.signal.name}" if outcome.signal else ""
        echo(f"Stopped{cause} at step {outcome.step} of {outcome.steps}. The same command resumes from")
        echo(f"  {checkpoint_path(run_dir, outcome.step)}")
        return
    from freetf.weights.card import metrics_title

    print_metrics(f"{metrics_title(outcome.metrics)} at step {outcome.step}", outcome.metrics)
    if outcome.sample:
        echo(f"Sample:\n\n{outcome.sample}\n")
    echo(f"Model: {run_dir / MODEL}")
    echo(f"Best checkpoint: {checkpoint_path(run_dir, outcome.best_step or outcome.step)}")
    setback = TrainingHistory(lines=RunFolder(run_dir).stream_metrics()).setback()
    if setback:
        echo(setback)
    chosen = run_dir / BEST if setback else run_dir
    prompt = outcome.sample_prompt
    flag = [f"--prompt={prompt}"] if prompt.startswith("-") else ["--prompt", prompt]
    flag = ["--chat"] if outcome.chat else flag
    custom = [settings.model[TARGET]] if TARGET in settings.model else []
    class_flag, modes = [f"--model-class={name}" for name in custom], "code_share" in outcome.metrics
    commands = [
        *([command_line("codes", str(chosen), *class_flag)] if modes else []),
        command_line("generate", str(chosen), *flag, *(["--each-code"] if modes else []), *class_flag),
        command_line("eval", f"checkpoint={chosen}", *(f"model_class={name}" for name in custom)),
        command_line("report", str(run_dir)),
        *([command_line("export", str(chosen), str(run_dir / "best-model"))] if setback else []),
    ]
    if outcome.dashboard_url:
        echo(f"Dashboard: {outcome.dashboard_url}")
    elif settings.logger.name == "wandb":
        commands.append(tool_line("wandb", "leet", str(Path(os.getenv("WANDB_DIR") or run_dir, "wandb"))))
    elif settings.logger.name == "tensorboard":
        commands.append(tool_line("tensorboard", "--logdir", str(run_dir)))
    echo("\nNext:", *commands, sep="\n  ")
