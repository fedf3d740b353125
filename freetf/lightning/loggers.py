"""Metrics as Lightning's loggers take them, and the two dashboards that `logger=` chooses between."""

import html
import logging
import netrc
import os
import textwrap
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from freetf.settings import LoggerConfig, flatten

log = logging.getLogger(__name__)


def scalars(prefix: str, metrics: Mapping[str, Any]) -> dict[str, float]:
    """Held-out metrics as flat keys: val/nll, val/kl_per_bit/03, val/sources/books/nll."""
    kept = {key: value for key, value in metrics.items() if key not in ("stderr", "sources")}
    if "kl_per_bit" in kept:
        kept["kl_per_bit"] = {f"{bit:02d}": value for bit, value in enumerate(kept["kl_per_bit"])}
    flat = flatten({prefix: kept}, "/")
    for name, source in metrics.get("sources", {}).items():
        flat |= scalars(f"{prefix}/sources/{name}", {k: v for k, v in source.items() if k != "kl_per_bit"})
    return flat


def log_exactly(
    module: LightningModule, metrics: Mapping[str, float], on_bar: Collection[str] = (), epoch: bool = False
) -> None:
    """Logs values that all ranks agree on. Lightning would round them to float32, a token count too."""
    for name, value in metrics.items():
        exact = torch.tensor(value, dtype=torch.float64, device=module.device if epoch else "cpu")
        module.log(
            name, exact, prog_bar=name in on_bar, sync_dist=epoch, reduce_fx="max" if epoch else "mean"
        )


def log_sample(logger: Logger, step: int, text: str) -> None:
    """Lightning's loggers have no common call for text. Those not named here get none."""
    if isinstance(logger, WandbLogger):
        import wandb

        logger.log_metrics({"sample": wandb.Html(f"<pre>{html.escape(text)}</pre>")}, step)  # type: ignore[dict-item]
    elif isinstance(logger, TensorBoardLogger):  # indented, so that Markdown leaves it as text
        logger.experiment.add_text("sample", textwrap.indent(text, "    "), step)
    elif isinstance(logger, MLFlowLogger):
        logger.experiment.log_text(logger.run_id, text, f"samples/step_{step:06d}.txt")


@contextmanager
def tolerated() -> Iterator[None]:
    """A dashboard that fails never ends a run."""
    try:
        yield
    except Exception as error:
        log.warning(f"the dashboard failed ({error}); the metrics still go to metrics.jsonl.")


class _Dashboard(Logger):
    url: str | None = None
    broken = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self.broken:
            self.broken = True  # and stays so, if this call fails
            with tolerated():
                self._log({key: value for key, value in metrics.items() if key != "epoch"}, step)
                self.broken = False

    def _log(self, metrics: dict[str, float], step: int | None) -> None:
        raise NotImplementedError


class _Wandb(_Dashboard, WandbLogger):
    def __init__(self, config: LoggerConfig, run_dir: Path, run_id: str, settings: Mapping[str, Any]) -> None:
        import wandb

        def start(mode: Any) -> Any:
            return wandb.init(
                project=config.project,
                entity=config.entity,
                name=run_dir.absolute().name,
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=run_dir,
                settings=wandb.Settings(console="off", silent=True),
            )

        mode = wandb.setup().settings.mode  # from WANDB_MODE, or from `wandb offline`
        try:
            run = start("offline" if mode == "online" and not _has_wandb_key() else mode)
        except wandb.Error as error:
            log.warning(f"wandb did not start ({error}); logging offline.")
            run = start("offline")
        super().__init__(save_dir=run_dir, project=config.project, experiment=run)
        run.config.update(dict(settings), allow_val_change=True)
        # wandb's own counter restarts when an offline run resumes, so the charts follow ours.
        run.define_metric("*", step_metric="step")
        self.run, self.step = run, None
        self.url = None if run.offline or run.disabled else run.url

    def _log(self, metrics: dict[str, float], step: Any) -> None:
        """A step's metrics come in several calls, and make one row."""
        if self.step not in (None, step):
            self.run.log({}, commit=True)
        self.run.log(metrics | {"step": step}, commit=False)
        self.step = step


def _has_wandb_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    from wandb import setup

    try:
        return urlsplit(setup().settings.base_url).netloc in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class _TensorBoard(_Dashboard, TensorBoardLogger):
    def __init__(self, run_dir: Path, first_step: int | None) -> None:
        super().__init__(run_dir / "tensorboard", name="", version="", purge_step=first_step)
        _ = self.experiment  # opens its file now, while a failure is tolerated

    @property
    def log_dir(self) -> str:
        return self.save_dir  # Lightning's would expand a $ in the folder's name

    def _log(self, metrics: dict[str, float], step: int | None) -> None:
        TensorBoardLogger.log_metrics(self, metrics, step)

    def save(self) -> None:
        """Lightning's would write hparams.yaml, and config.yaml holds the settings."""


@contextmanager
def open_dashboard(
    config: LoggerConfig,
    run_dir: Path,
    run_id: str,
    settings: Mapping[str, Any],
    first_step: int | None = None,
) -> Iterator[_Dashboard | None]:
    """The run's dashboard, new or continued. TensorBoard hides what it holds from `first_step` on."""
    dashboard: _Dashboard | None = None
    with tolerated():
        if config.name == "wandb":
            dashboard = _Wandb(config, run_dir, run_id, settings)
        elif config.name == "tensorboard":
            dashboard = _TensorBoard(run_dir, first_step)
    try:
        yield dashboard
    finally:
        with tolerated():
            if isinstance(dashboard, _Wandb):
                dashboard.run.finish()
            elif dashboard:
                dashboard.finalize("success")
