"""A run's length in steps, tokens and passes over its data."""

import math
from typing import Any

from freetf.errors import UserError
from freetf.settings import RunConfig, TrainConfig

MOST_STEPS = 10**12


def count_steps(
    train: TrainConfig, seq_len: int, windows: int | None, step: int = 0, samples: int = 0
) -> int:
    """The first step at which `train.epochs` or `train.tokens` is reached, or else `train.steps`.

    `windows` make one pass; None if the data is endless. A run that does not begin at the start of its data
    has seen `samples` after `step`.
    """
    if train.epochs is not None:
        if windows is None:
            raise UserError("this data is endless, so it has no epochs: give train.steps or train.tokens.")
        wanted = train.epochs * windows
    elif train.tokens is not None:
        wanted = train.tokens / seq_len
    else:
        wanted = samples + (train.steps - step) * train.batch_size
    if wanted / train.batch_size > MOST_STEPS:
        raise UserError(f"the run would take over {MOST_STEPS:,} steps: lower {train.length_key}.")
    # Rounded first, since 0.07 * 100 is a little more than 7.
    return max(1, step + math.ceil(round((wanted - samples) / train.batch_size, 6)))


def describe_length(settings: RunConfig, corpus: Any, samples: int | None = None) -> str:
    """A line for the start of a run whose steps are settled, and which ends after so many `samples`."""
    train = settings.train
    text = f"length: {train.steps:,} steps"
    if not hasattr(corpus, "source_windows"):  # the caller's own loader
        return text
    samples = train.steps * train.batch_size if samples is None else samples
    text += f", {samples * settings.data.seq_len:,} tokens"
    passes = {name: samples * corpus.weights[name] / count for name, count in corpus.source_windows.items()}
    if len(passes) > 1:
        return f"{text}; passes: " + ", ".join(f"{_figure(n)} over {name}" for name, n in passes.items())
    return text + "".join(f", {_figure(count)} passes over the data" for count in passes.values())


def schedule_warning(settings: RunConfig) -> str | None:
    """If a warm-up or a decay that is given in steps has no room in the run."""
    config, steps = settings.optimizer, settings.train.steps
    warmup = config.warmup_length(steps)
    if config.warmup_steps is not None and warmup > steps:
        return f"optimizer.warmup_steps={warmup} outlasts the {steps} steps: the peak rate is never reached."
    if config.decay_steps is not None and config.decay_steps > steps - warmup:
        return f"optimizer.decay_steps={config.decay_steps} is cut to the {steps - warmup} after the warm-up."
    return None


def _figure(passes: float) -> str:
    return f"{passes:,.2f}" if passes >= 0.1 else f"{passes:.2g}"
