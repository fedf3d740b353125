"""Metrics and samples as Lightning's loggers take them."""

import html
import textwrap
from collections.abc import Collection, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from freetf.settings import flatten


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
