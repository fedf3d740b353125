"""From settings to the model that they mean. Only `init_from`, until a run has begun, needs torch."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from freetf.config.schema import RunConfig, TrainConfig
from freetf.data.corpus import Corpus, prepare
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.runs.fork import Parent, position_at
from freetf.weights.description import is_ours, read_description
from freetf.weights.locating import resolve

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


# A GPU multiplies faster when the head's rows are a multiple of 64. Small vocabularies stay as they are.
VOCAB_MULTIPLE, SMALL_VOCAB = 64, 1024


@dataclass
class RunSpec:
    """A run's settings with its model's config, whose vocabulary and steps `prepare_data` settles."""

    settings: RunConfig
    model: FreeTransformerConfig
    tokenizer: Tokenizer | None = None  # the starting model's, which replaces the data's own
    position: tuple[int, int] = (0, 0)  # a step that a fork has reached, and the samples seen by then

    @property
    def data_options(self) -> dict[str, Any]:
        """What the model decides about its data, as `prepare` and `CorpusDataModule` take it."""
        eos_id = self.tokenizer and self.model.eos_id
        return {"tokenizer": self.tokenizer, "eos_id": eos_id, "model": self.model}

    def prepare_data(self, begun: Mapping[str, str] | None = None) -> Corpus:
        corpus = prepare(self.settings.data, **self.data_options, begun=begun)
        self.fit_vocabulary(corpus.tokenizer.get_vocab_size(), corpus.eos_id)
        self.fit_window(corpus.seq_len)
        self.fit_length(corpus.train_windows)
        return corpus

    def fit_window(self, seq_len: int) -> None:
        """Takes the window that the data has grown to, which a new model's context follows."""
        self.settings = replace(self.settings, data=replace(self.settings.data, seq_len=seq_len))
        self.model = replace(self.model, max_seq_len=max(self.model.max_seq_len, seq_len))

    def fit_length(self, windows: int | None) -> None:
        """Works out `train.steps` from epochs or tokens, for data of so many training windows."""
        train = self.settings.train
        steps = count_steps(train, self.settings.data.seq_len, windows, *self.position)
        self.settings = replace(self.settings, train=replace(train, steps=steps))

    def fit_vocabulary(self, size: int, eos_id: int | None) -> None:
        if self.tokenizer is None and "vocab_size" not in self.settings.model:
            rows = size if size <= SMALL_VOCAB else -(-size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE
        elif (rows := self.model.vocab_size) < size:
            raise UserError(
                f"model.vocab_size is {rows}, and the tokenizer has {size} tokens: raise it or leave it out."
            )
        self.model = replace(self.model, vocab_size=rows, eos_id=eos_id)


def make_spec(settings: RunConfig, resumed: Path | None = None) -> RunSpec:
    """Reads no data and no weights. A run's checkpoint, `resumed`, takes the place of its `init_from`."""
    if settings.fork is not None:
        resumed = resumed or Parent.at(settings.resume or settings.fork).checkpoint
        stored, tokenizer = read_description(resumed)
        stored.max_seq_len = max(stored.max_seq_len, settings.data.seq_len)
        spec = RunSpec(settings, stored.overridden(settings.model_fields), tokenizer, position_at(resumed))
    elif settings.init_from is None:
        spec = RunSpec(
            settings,
            replace(FreeTransformerConfig(max_seq_len=settings.data.seq_len), **settings.model_fields),
        )
    elif is_ours(origin := resumed or resolve(settings.init_from, weights=False)):
        stored, tokenizer = read_description(origin)
        spec = RunSpec(settings, stored.overridden(settings.model_fields), tokenizer)
        if resumed is None and _shapes(spec.model) != _shapes(stored):
            changed = [
                f"model.{key}" for key, value in asdict(stored).items() if getattr(spec.model, key) != value
            ]
            raise UserError(
                f"the weights of {settings.init_from} do not fit {', '.join(changed)}: leave those out."
            )
    else:
        from freetf.weights.pretrained import describe_pretrained

        spec = RunSpec(settings, *describe_pretrained(settings.init_from, **settings.model_fields))
    if settings.data.eos_token is not None and resumed is None:
        spec.model = replace(spec.model, eos_id=None)  # the data decides it
    if settings.data.seq_len > spec.model.max_seq_len:
        raise UserError(
            f"data.seq_len ({settings.data.seq_len}) exceeds model.max_seq_len ({spec.model.max_seq_len}): "
            "lower the first or raise the second."
        )
    fixed_context = "max_seq_len" in settings.model or (settings.init_from and not settings.fork)
    if fixed_context and (settings.data.max_seq_len or 0) > spec.model.max_seq_len:
        spec.settings = replace(settings, data=replace(settings.data, max_seq_len=spec.model.max_seq_len))
    for problem in spec.model.delay_problems("train.latent_delay", settings.train.latent_delay):
        raise UserError(f"{problem}.")
    return spec


def _shapes(config: FreeTransformerConfig) -> object:
    import torch

    from freetf.model.transformer import FreeTransformer

    with torch.device("meta"):
        shapes = {name: parameter.shape for name, parameter in FreeTransformer(config).named_parameters()}
    return shapes, config.head_size
