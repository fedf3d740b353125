"""What a run's settings mean: the model's config, and what the data decides.

This loads torch only for the `init_from` of a run that has not begun.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from freetf.config.schema import RunConfig, TrainConfig
from freetf.data.corpus import Corpus, prepare
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.runs.fork import Parent, position_at
from freetf.runs.held_out import after_start
from freetf.weights.description import is_ours, read_description
from freetf.weights.locating import resolve

MAX_STEPS = 10**12
# A GPU multiplies faster when the head's rows are a multiple of 64. Small vocabularies stay as they are.
VOCAB_MULTIPLE, SMALL_VOCAB = 64, 1024


@dataclass(frozen=True)
class RunSpec:
    """A run's settings with its model's config. The vocabulary, window and steps are final once `settled`."""

    settings: RunConfig
    model: FreeTransformerConfig
    tokenizer: Tokenizer | None = None  # the starting model's, which replaces the data's own
    position: tuple[int, int] = (0, 0)  # a step that a fork has reached, and the samples seen by then

    @property
    def data_options(self) -> dict[str, Any]:
        """What the model decides about its data, as `prepare` and `CorpusDataModule` take it."""
        eos_id = self.tokenizer and self.model.eos_id
        return {"tokenizer": self.tokenizer, "eos_id": eos_id, "model": self.model}

    def prepare_data(self, fingerprint: Mapping[str, str] | None = None) -> Corpus:
        """The run's corpus. A run that has made steps keeps the text of its stored `fingerprint`."""
        fingerprint = fingerprint or after_start(self.settings)[0]
        return prepare(self.settings.data, **self.data_options, stored_fingerprint=fingerprint)

    def settled(self, corpus: Corpus) -> Self:
        """This spec with the corpus's vocabulary, its window, and the steps that its size gives."""
        spec = replace(
            self,
            settings=replace(self.settings, data=replace(self.settings.data, seq_len=corpus.seq_len)),
            model=replace(self.model, max_seq_len=max(self.model.max_seq_len, corpus.seq_len)),
        )
        spec = spec.with_vocabulary(corpus.tokenizer.get_vocab_size(), corpus.eos_id)
        return spec._within_max_epochs(corpus.train_windows).with_steps(corpus.train_windows)

    def _within_max_epochs(self, windows: int | None) -> Self:
        """This spec with `train.max_epochs` applied, once and for all."""
        train, steps = self.settings.train, self.settings.train.steps
        if train.max_epochs and windows:
            steps = math.ceil(
                min(steps, max(TrainConfig.steps, train.max_epochs * windows / train.batch_size))
            )
        return replace(
            self, settings=replace(self.settings, train=replace(train, steps=steps, max_epochs=None))
        )

    def with_vocabulary(self, size: int, eos_id: int | None) -> Self:
        """This spec with a model for a tokenizer of `size` tokens."""
        if self.tokenizer is None and "vocab_size" not in self.settings.model:
            rows = size if size <= SMALL_VOCAB else math.ceil(size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE
        elif (rows := self.model.vocab_size) < size:
            raise UserError(
                f"model.vocab_size is {rows}, and the tokenizer has {size} tokens: raise it or leave it out."
            )
        return replace(self, model=replace(self.model, vocab_size=rows, eos_id=eos_id))

    def with_steps(self, windows: int | None) -> Self:
        """This spec with `train.steps` counted from epochs or tokens, for so many training windows."""
        train = self.settings.train
        steps = count_steps(train, self.settings.data.seq_len, windows, *self.position)
        return replace(self, settings=replace(self.settings, train=replace(train, steps=steps)))

    def resolved(self) -> dict[str, Any]:
        """The contents of config.yaml: every key, and paths that work from any folder."""
        settings, model = self.settings, self.settings.model | self.model.without_chat()
        return asdict(settings) | {"model": model, "data": asdict(settings.data.absolute()), "resume": None}


def make_spec(settings: RunConfig, checkpoint: Path | None = None) -> RunSpec:
    """The spec before any data or weights are read. A run's `checkpoint` takes the place of `init_from`."""
    spec, data = _starting_spec(settings, checkpoint), settings.data
    context = spec.model.max_seq_len
    if data.seq_len > context:
        raise UserError(
            f"data.seq_len ({data.seq_len}) exceeds model.max_seq_len ({context}): "
            "lower the first or raise the second."
        )
    if problems := settings.train.misfits(spec.model, "train."):
        raise UserError("; ".join(problems) + ".")
    if data.eos_token is not None and checkpoint is None and settings.fork is None:
        spec = replace(spec, model=replace(spec.model, eos_id=None))  # the data decides it
    fixed_context = "max_seq_len" in settings.model or (settings.init_from and not settings.fork)
    if fixed_context and (data.max_seq_len or 0) > context:
        spec = replace(spec, settings=replace(settings, data=replace(data, max_seq_len=context)))
    return spec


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
    if wanted / train.batch_size > MAX_STEPS:
        raise UserError(f"the run would take over {MAX_STEPS:,} steps: lower {train.length_key}.")
    # Rounded first, since 0.07 * 100 is a little more than 7.
    return max(1, step + math.ceil(round((wanted - samples) / train.batch_size, 6)))


def _starting_spec(settings: RunConfig, checkpoint: Path | None) -> RunSpec:
    """The model and tokenizer of a fork, of a new run, of one of our models or of a pretrained decoder."""
    given = settings.model_fields
    if settings.fork is not None:
        checkpoint = checkpoint or Parent.at(settings.resume or settings.fork).checkpoint
        stored, tokenizer = read_description(checkpoint)
        stored.max_seq_len = max(stored.max_seq_len, settings.data.seq_len)
        return RunSpec(settings, stored.overridden(given), tokenizer, position_at(checkpoint))
    if settings.init_from is None:
        return RunSpec(settings, FreeTransformerConfig(max_seq_len=settings.data.seq_len).overridden(given))
    if is_ours(origin := checkpoint or resolve(settings.init_from, weights=False)):
        stored, tokenizer = read_description(origin)
        model = stored.overridden(given)
        if checkpoint is None:
            _require_fit(model, stored, settings.init_from)
        return RunSpec(settings, model, tokenizer)
    from freetf.weights.pretrained import describe_pretrained

    return RunSpec(settings, *describe_pretrained(settings.init_from, **given))


def _require_fit(model: FreeTransformerConfig, stored: FreeTransformerConfig, name: str) -> None:
    """Refuses a model that the `stored` one's weights cannot start. A plain decoder can be given modes."""
    if model.has_modes and stored.has_encoder:
        raise UserError(
            f"the decoder of {name} relies on its encoder, so it cannot be given modes: "
            "start from a model with latent_bits=0, or leave out model.latent_posterior."
        )
    if model.has_modes and not stored.latent_bits:
        model = replace(model, latent_bits=0, latent_posterior=stored.latent_posterior)
    if _shapes(model) != _shapes(stored):
        keys = [f"model.{key}" for key, value in asdict(stored).items() if getattr(model, key) != value]
        raise UserError(f"the weights of {name} do not fit {', '.join(keys)}: leave those out.")


def _shapes(config: FreeTransformerConfig) -> object:
    """All that two configs must agree in for one model's weights to fit the other."""
    import torch

    from freetf.model.transformer import FreeTransformer

    with torch.device("meta"):
        shapes = {name: parameter.shape for name, parameter in FreeTransformer(config).named_parameters()}
    return shapes, config.head_size, config.injection_layer if config.has_modes else None
