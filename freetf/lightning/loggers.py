"""Logging: metrics and samples for Lightning's loggers, and the run's own loggers."""

import html
import logging
import os
import textwrap
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch import Tensor

from freetf.config.keys import flatten
from freetf.config.schema import LoggerConfig

log = logging.getLogger(__name__)


FINISH_SECONDS = 30  # that wandb may upload at the end; an outage must not hold up a requeue
_COUNTS = ("tokens", "skipped", "live_bits", "scored_tokens", "scored_bytes", "scored_examples")  # integers


@contextmanager
def open_dashboard(
    config: LoggerConfig,
    run_dir: Path,
    run_id: str,
    settings: Mapping[str, Any],
    first_step: int | None = None,
) -> Iterator["_Dashboard | None"]:
    """The run's dashboard, new or continued. TensorBoard hides what it holds from `first_step` on."""
    dashboard: _Dashboard | None = None
    with ignore_logger_errors():
        if config.name == "wandb":
            dashboard = _Wandb(config, run_dir, run_id, settings)
        elif config.name == "tensorboard":
            dashboard = _TensorBoard(run_dir, first_step)
    failed = True
    try:
        yield dashboard
        failed = False
    finally:
        with ignore_logger_errors():
            if dashboard:
                dashboard.close(failed)


def scalars(prefix: str, metrics: Mapping[str, Any]) -> dict[str, float]:
    """Held-out metrics as flat keys: val/nll, val/kl_per_bit/03, val/sources/books/nll."""
    kept = {key: value for key, value in metrics.items() if key not in ("stderr", "sources")}
    if "kl_per_bit" in kept:
        kept["kl_per_bit"] = {f"{bit:02d}": value for bit, value in enumerate(kept["kl_per_bit"])}
    if "code_share" in kept:
        kept["code_share"] = {str(code): share for code, share in enumerate(kept["code_share"])}
    flat = flatten({prefix: kept}, "/")
    for name, source in metrics.get("sources", {}).items():
        flat |= scalars(f"{prefix}/sources/{name}", {k: v for k, v in source.items() if k != "kl_per_bit"})
    return flat


def log_float64(
    module: LightningModule, metrics: Mapping[str, float], on_bar: Collection[str] = (), epoch: bool = False
) -> None:
    """Logs values that all ranks agree on. Lightning would round them to float32, a token count too."""
    for name, value in metrics.items():
        exact = torch.tensor(value, dtype=torch.float64, device=module.device if epoch else "cpu")
        module.log(
            name, exact, prog_bar=name in on_bar, sync_dist=epoch, reduce_fx="max" if epoch else "mean"
        )


def log_now(trainer: Trainer, metrics: dict[str, float]) -> None:
    """Logs at this step alone. `module.log` repeats a value, or drops it between two logging steps."""
    for logger in trainer.loggers:
        with ignore_logger_errors():
            logger.log_metrics(metrics, trainer.global_step)


def log_sample(logger: Logger, step: int, text: str, upload: bool = True) -> None:
    """Gives a sample to TensorBoard and, with `upload`, to wandb and MLflow.

    An offline wandb run counts as an upload, since `wandb sync` would send all of it.
    """
    if upload and isinstance(logger, WandbLogger):
        import wandb

        logger.log_metrics({"sample": wandb.Html(f"<pre>{html.escape(text)}</pre>")}, step)  # type: ignore[dict-item]
    elif isinstance(logger, TensorBoardLogger):  # indented, so that Markdown leaves it as text
        logger.experiment.add_text("sample", textwrap.indent(text, "    "), step)
    elif upload and isinstance(logger, MLFlowLogger):
        logger.experiment.log_text(logger.run_id, text, f"samples/step_{step:06d}.txt")


@contextmanager
def ignore_logger_errors() -> Iterator[None]:
    """A block in which a logger's failure is a warning, so that it never ends a run."""
    try:
        yield
    except Exception as error:
        log.warning(f"the dashboard failed ({error}); the metrics still go to metrics.jsonl.")


class MetricsLogger(Logger):
    """A logger that collects all that is logged in a step, which becomes one line of metrics.jsonl."""

    name, version = "lightning", ""  # a ModelCheckpoint of the user's writes below these

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.line: dict[str, float] = {}

    @property
    def save_dir(self) -> str:
        return str(self.run_dir)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """config.yaml holds them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            if name != "epoch" and isinstance(value, int | float):
                counted = name.rpartition("/")[2] in _COUNTS and float(value).is_integer()
                self.line[name] = int(value) if counted else value


class _Dashboard(Logger):
    """A logger of `logger=`, which falls silent after its first failure."""

    url: str | None = None
    broken = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self.broken:
            self.broken = True  # and stays so, if this call fails
            with ignore_logger_errors():
                self._log({key: value for key, value in metrics.items() if key != "epoch"}, step)
                self.broken = False

    def _log(self, metrics: dict[str, float], step: int | None) -> None:
        raise NotImplementedError

    def close(self, failed: bool) -> None:
        raise NotImplementedError


class _Wandb(_Dashboard, WandbLogger):
    """The wandb dashboard."""

    def __init__(self, config: LoggerConfig, run_dir: Path, run_id: str, settings: Mapping[str, Any]) -> None:
        self.run, self.step = _start_wandb(_wandb_settings(config, run_dir, run_id), config.online), None
        super().__init__(save_dir=run_dir, project=self.run.project, experiment=self.run)
        self.run.config.update(dict(settings), allow_val_change=True)
        # wandb's own counter restarts when an offline run resumes, so the charts follow ours.
        self.run.define_metric("*", step_metric="step")
        self.url = None if self.run.offline or self.run.disabled else self.run.url

    def _log(self, metrics: dict[str, float], step: Any) -> None:
        """A step's metrics come in several calls, and make one row."""
        if self.step not in (None, step):
            self.run.log({}, commit=True)
        self.run.log(metrics | {"step": step}, commit=False)
        self.step = step

    def finalize(self, status: str) -> None:
        """Sends the last step's row when the fit ends."""
        if self.step is not None and not self.broken:
            with ignore_logger_errors():
                self.run.log({}, commit=True)

    def close(self, failed: bool) -> None:
        try:
            self.run.finish(exit_code=int(failed))
        except TimeoutError:
            log.warning(f"wandb did not upload everything. Run `wandb sync` on {self.run.settings.sync_dir}")


def _wandb_settings(config: LoggerConfig, run_dir: Path, run_id: str) -> dict[str, Any]:
    """wandb's settings: the user's keys come first, then wandb's variables, then freetf's defaults."""
    defaults: dict[str, dict[str, Any]] = {
        "WANDB_PROJECT": {"project": config.project},
        "WANDB_NAME": {"run_name": run_dir.absolute().name},
        "WANDB_RUN_ID": {"run_id": run_id},
        "WANDB_DIR": {"root_dir": str(run_dir.absolute())},
        # Offline too, or syncing a later job would overwrite the history of the earlier ones.
        "WANDB_RESUME": {"resume": "allow"},
        "WANDB_CONSOLE": {"console": "off"},
        "WANDB_SILENT": {"silent": True},
        "WANDB_FINISH_TIMEOUT": {"finish_timeout": FINISH_SECONDS},
    }
    found: dict[str, Any] = {"finish_timeout_raises": True}
    for variable, default in defaults.items():
        if not os.environ.get(variable):
            found |= default
    given = {
        "project": config.project != LoggerConfig.project and config.project,
        "entity": config.entity,
        "run_name": config.run_name,
        "run_tags": tuple(config.tags),
        "run_group": config.group,
        "run_notes": config.notes,
    }
    return found | {name: value for name, value in given.items() if value}


def _start_wandb(settings: Mapping[str, Any], online: bool) -> Any:
    """The wandb run: online if that was asked for, it has a key and its server answers; else offline."""
    asked = online or os.environ.get("WANDB_MODE") or os.environ.get("WANDB_SWEEP_ID")
    if not asked:  # wandb would report its own errors even from an offline run
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    mode: Any = wandb.setup().settings.mode  # from WANDB_MODE, or from `wandb offline`
    why = "as its settings say"
    if not asked and mode != "disabled":
        mode, why = "offline", "in the run's folder (logger=wandb goes online)"
    try:
        if mode == "online" and wandb.run is None and not wandb.login(prompt=False, verify=False):
            mode, why = "offline", "since it has no key (`wandb login` stores one)"
        run = wandb.init(mode=mode, settings=wandb.Settings(**settings))
    except wandb.Error as error:
        log.warning(f"wandb did not start ({error}); logging offline.")
        wandb.teardown()  # The failed attempt still holds the run's id.
        return wandb.init(mode="offline", settings=wandb.Settings(**settings))
    log.info(f"wandb: {mode}, " + (f"at {run.url}" if mode == "online" else why))
    return run


class _TensorBoard(_Dashboard, TensorBoardLogger):
    """The TensorBoard dashboard, in the run folder."""

    def __init__(self, run_dir: Path, first_step: int | None) -> None:
        super().__init__(run_dir / "tensorboard", name="", version="", purge_step=first_step)
        _ = self.experiment  # opens its file now, while a failure is only a warning

    @property
    def log_dir(self) -> str:
        return self.save_dir  # Lightning's would expand a $ in the folder's name

    def _log(self, metrics: dict[str, float], step: int | None) -> None:
        TensorBoardLogger.log_metrics(self, metrics, step)

    def finalize(self, status: str) -> None:
        """The file stays open after the fit, since a second one would hide this job's steps."""
        with ignore_logger_errors():
            self.experiment.flush()

    def close(self, failed: bool) -> None:
        self.experiment.close()

    def save(self) -> None:
        """Lightning's would write hparams.yaml, and config.yaml holds the settings."""
