"""Where figures go besides metrics.jsonl. A dashboard that fails never ends a run."""

import html
import logging
import netrc
import os
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from freetf.runs.identity import flatten
from freetf.settings import LoggerConfig

log = logging.getLogger(__name__)


def scalars(prefix: str, figures: Mapping[str, Any]) -> dict[str, float]:
    """Held-out figures as flat keys: val/nll, val/kl_per_bit/03, val/sources/books/nll."""
    kept = {key: value for key, value in figures.items() if key not in ("stderr", "sources")}
    if "kl_per_bit" in kept:
        kept["kl_per_bit"] = {f"{bit:02d}": value for bit, value in enumerate(kept["kl_per_bit"])}
    flat = flatten({prefix: kept}, "/")
    for name, source in figures.get("sources", {}).items():
        flat |= scalars(f"{prefix}/sources/{name}", {k: v for k, v in source.items() if k != "kl_per_bit"})
    return flat


class Dashboard:
    """Logs nothing; the base of those that do."""

    url: str | None = None

    def __init__(self) -> None:
        self.broken = False

    def log(self, step: int, figures: Mapping[str, float], sample: str | None = None) -> None:
        if not self.broken:
            with self._tolerating():
                self._log(step, figures, sample)

    def close(self) -> None:
        with self._tolerating():
            self._close()

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.broken = True
            log.warning(f"the dashboard failed ({error}); the figures still go to metrics.jsonl.")

    def _log(self, step: int, figures: Mapping[str, float], sample: str | None) -> None:
        pass

    def _close(self) -> None:
        pass


class _Wandb(Dashboard):
    def __init__(self, config: LoggerConfig, run_dir: Path, run_id: str, settings: Mapping[str, Any]) -> None:
        super().__init__()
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
        if mode == "online" and not _has_wandb_key():
            mode = "offline"
        try:
            self.run = start(mode)
        except wandb.Error as error:
            log.warning(f"wandb did not start ({error}); logging offline.")
            self.run = start("offline")
        self.run.config.update(dict(settings), allow_val_change=True)
        # wandb's own counter restarts when an offline run resumes, so the charts follow ours.
        self.run.define_metric("*", step_metric="step")
        self._html = wandb.Html
        self.url = None if self.run.offline or self.run.disabled else self.run.url

    def _log(self, step: int, figures: Mapping[str, float], sample: str | None) -> None:
        page = sample and self._html(f"<pre>{html.escape(sample)}</pre>")
        self.run.log({**figures, "step": step} | ({"sample": page} if page else {}))

    def _close(self) -> None:
        self.run.finish()


def _has_wandb_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    from wandb import setup

    try:
        return urlsplit(setup().settings.base_url).netloc in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class _TensorBoard(Dashboard):
    def __init__(self, run_dir: Path, first_step: int | None) -> None:
        super().__init__()
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(run_dir / "tensorboard"), purge_step=first_step)

    def _log(self, step: int, figures: Mapping[str, float], sample: str | None) -> None:
        for name, value in figures.items():
            if name != "step":
                self.writer.add_scalar(name, value, step)
        if sample:  # indented, so that Markdown leaves it as text
            self.writer.add_text("sample", textwrap.indent(sample, "    "), step)

    def _close(self) -> None:
        self.writer.close()


@contextmanager
def open_dashboard(
    config: LoggerConfig,
    run_dir: Path,
    run_id: str,
    settings: Mapping[str, Any],
    first_step: int | None = None,
) -> Iterator[Dashboard]:
    """The run's dashboard, new or continued. TensorBoard hides what it holds from `first_step` on."""
    dashboard = Dashboard()
    with dashboard._tolerating():
        if config.name == "wandb":
            dashboard = _Wandb(config, run_dir, run_id, settings)
        elif config.name == "tensorboard":
            dashboard = _TensorBoard(run_dir, first_step)
    try:
        yield dashboard
    finally:
        dashboard.close()
