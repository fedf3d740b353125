"""A run's model, module, data, callbacks and loggers: the caller's own, or else those of the settings."""

import inspect
from collections.abc import Generator, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import CombinedLoader
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch.utils.data import DataLoader, DistributedSampler

from freetf.config.schema import TARGET, ModuleOptions, OptimizerConfig, RunConfig
from freetf.config.targets import find_class, instantiate
from freetf.distributed import rank_and_size
from freetf.errors import UserError
from freetf.lightning.callbacks import blocked_signals
from freetf.lightning.datamodule import CorpusDataModule
from freetf.lightning.module import FreeTransformerModule, Layout
from freetf.lightning.tasks import Tasks
from freetf.model.lora import adapters, decoder_names
from freetf.model.rng import seeded
from freetf.model.transformer import FreeTransformer, is_latent
from freetf.runs.spec import RunSpec
from freetf.weights.description import is_ours, read_description, stored_class
from freetf.weights.folder import class_name, custom_class_error, require_fit
from freetf.weights.loading import as_base, open_weights
from freetf.weights.locating import resolve
from freetf.weights.pretrained import open_pretrained
from freetf.weights.tensors import Weights


class RunComponents:
    """The objects that `freetf.train` was given, with the classes that the settings name for the rest."""

    def __init__(
        self,
        settings: RunConfig,
        model: Any = None,
        module: Any = None,
        data: Any = None,
        callbacks: Sequence[Callback] = (),
        loggers: Sequence[Logger] = (),
    ) -> None:
        if isinstance(model, FreeTransformerModule):
            model, module = None, model
        if isinstance(module, FreeTransformerModule):
            model = module.model
        self._custom_classes = {
            "model": _describe_class(model, FreeTransformer),
            "module": _describe_class(module, FreeTransformerModule),
        }
        self.model = model or find_class(settings.model.get(TARGET), FreeTransformer)
        self.module = module or partial(
            find_class(settings.module.get(TARGET), FreeTransformerModule),
            **instantiate({key: value for key, value in settings.module.items() if key != TARGET}, "module"),
        )
        self.data = data
        self.has_own_loader = not (data is None or isinstance(data, CorpusDataModule))
        self.callbacks = [*instantiate(settings.callbacks, "callbacks", Callback).values(), *callbacks]
        self.loggers = [*instantiate(settings.loggers, "loggers", Logger).values(), *loggers]
        self.tasks: Tasks | None = None
        if (tasks := settings.tasks).names:
            self.tasks = Tasks(tasks.names, tasks.every or settings.train.val_every, **tasks.arguments())

    def override(self, settings: RunConfig) -> RunConfig:
        """The settings, with the values of each object that is already built in place of its keys."""
        model, module, data = self.model, self.module, self.data
        if isinstance(module, FreeTransformerModule):
            # The layout changes no result, so either the module or the settings may ask for a part of it.
            layout: dict[str, Any] = {
                key: bool(on or getattr(settings.trainer, key)) for key, on in asdict(module.layout).items()
            }
            own_config = isinstance(module.optimizer, OptimizerConfig)
            settings = replace(
                settings,
                train=replace(settings.train, **asdict(module.options)),
                optimizer=module.optimizer if own_config else settings.optimizer,
                trainer=replace(settings.trainer, **layout),
            )
        if isinstance(model, FreeTransformer):
            if settings.init_from is not None:
                raise UserError("a model that is already built has its weights: leave out init_from.")
            settings = replace(settings, model=asdict(model.config))
        elif settings.train.lora_rank is not None and settings.init_from is None:
            raise UserError(
                "train.lora_rank would freeze an untrained decoder: give init_from a trained one."
            )
        if isinstance(data, CorpusDataModule):
            train = replace(settings.train, batch_size=data.batch_size, val_tokens=data.val_tokens)
            settings = replace(settings, data=data.config, train=train)
        elif self.has_own_loader and "max_seq_len" in settings.model:
            settings = replace(settings, data=replace(settings.data, seq_len=settings.model["max_seq_len"]))
        return settings

    def resolved(self, spec: RunSpec) -> dict[str, Any]:
        """The contents of config.yaml, which also names the caller's classes."""
        keys = spec.resolved()
        return keys | {section: keys[section] | named for section, named in self._custom_classes.items()}

    def build_data(self, spec: RunSpec, gpu: bool, fingerprint: Mapping[str, str] | None) -> tuple[Any, Any]:
        """The data to fit on, and its prepared corpus. A caller's own loader gets a stand-in for one."""
        settings, data = spec.settings, self.data
        if data is None:
            data = CorpusDataModule(
                settings.data,
                settings.train.batch_size,
                seed=settings.seed,
                val_tokens=settings.train.val_tokens,
                workers=(2 if gpu else 0) if settings.trainer.workers is None else settings.trainer.workers,
                **spec.data_options,
            )
        corpus: Any
        if self.has_own_loader:
            corpus = _stand_in_corpus(data, spec)
        else:
            data.adapt(spec.model, fingerprint)
            data.setup("fit")
            corpus = data.corpus
            if data.seed != settings.seed:
                corpus.fingerprint["order"] = str(data.seed)
        if spec.tokenizer is not None and spec.tokenizer.get_vocab() != corpus.tokenizer.get_vocab():
            origin = settings.fork or settings.init_from
            raise UserError(f"the data's tokenizer is not that of {origin}: give it that one.")
        return data, corpus

    def build_module(self, spec: RunSpec, gpu: bool) -> FreeTransformerModule:
        settings = spec.settings
        layout = _values_for(Layout, settings.trainer)
        if layout["compile"] is None:
            layout["compile"] = gpu
        if isinstance(self.module, FreeTransformerModule):
            self.module.layout = Layout(**layout)
            return self.module
        model = self._build_model(spec)
        arguments = _values_for(ModuleOptions, settings.train) | layout
        arguments |= {"optimizer": settings.optimizer, "seed": settings.seed}
        arguments |= getattr(self.module, "keywords", {})
        if callable(arguments["optimizer"]):
            arguments.setdefault("clip", settings.optimizer.clip)
        try:
            with seeded(settings.seed, "module"):  # a subclass may have layers of its own
                return self.module(model, **arguments)
        except TypeError as error:
            raise UserError(
                f"cannot build the module: {error}. Check its keys, and that it passes **kwargs on."
            ) from error

    def _build_model(self, spec: RunSpec) -> FreeTransformer:
        if isinstance(self.model, FreeTransformer):
            return self.model
        # On the meta device no rank ever holds it whole. A constructor of the user's may need real weights.
        module = getattr(self.module, "func", self.module)
        stock = _has_init_of(self.model, FreeTransformer) and _has_init_of(module, FreeTransformerModule)
        with torch.device("meta" if stock else "cpu"), seeded(spec.settings.seed, ""):
            return self.model(spec.model)


def starting_weights(
    spec: RunSpec, model: FreeTransformer, run_dir: Path
) -> tuple[Weights, dict[str, Any] | None]:
    """The weights of `init_from`, not yet read. With LoRA, also the checkpoints' note on the base model."""
    name = str(spec.settings.init_from)
    if is_ours(origin := resolve(name)):
        if (custom := stored_class(origin)) and not class_name(model):
            raise custom_class_error(name, custom)
        weights = open_weights(origin)
        # A plain decoder may be given modes, which then keep their initial values.
        new_modes = spec.model.has_modes and not read_description(origin)[0].latent_bits
        if not custom:
            require_fit(replace(spec.model, latent_bits=0) if new_modes else spec.model, weights, origin)
        elif lacking := [
            key
            for key in model.state_dict()
            if key not in weights and ".lora." not in key and not (new_modes and is_latent(key))
        ]:
            raise UserError(f"{origin} lacks {lacking[0]}: use the classes that it was saved with.")
    else:
        weights = open_pretrained(name, spec.settings.seed, spec.settings.model_fields)[1]
    if not adapters(model):
        return weights, None
    frozen = decoder_names(model) - {key for key, p in model.named_parameters() if p.requires_grad}
    return as_base(name, origin, weights, frozen, run_dir)


def refuse_checkpoint_hooks(module: FreeTransformerModule, callbacks: Sequence[Callback]) -> None:
    """Refuses `on_save_checkpoint`: what it adds, such as averaged weights, would be missing from a run."""
    for owner, base in [(module, FreeTransformerModule), *((callback, Callback) for callback in callbacks)]:
        if type(owner).on_save_checkpoint is not base.on_save_checkpoint:  # type: ignore[attr-defined]
            raise UserError(
                f"{type(owner).__name__} overrides on_save_checkpoint, which a run folder does not use: "
                "use a Trainer of your own, or keep the state in a buffer or a callback's state_dict."
            )


@contextmanager
def resumable(given: Any, seed: int) -> Iterator[LightningDataModule]:
    """The data as a data module. Within the block, a caller's own loader starts where the run stands."""
    if isinstance(given, CorpusDataModule):
        yield given
        return
    data: Any = given if isinstance(given, LightningDataModule) else LightningDataModule()
    if data is not given:
        train, *val = given if isinstance(given, tuple) or _are_loaders(given) else (given,)
        data.train_dataloader = lambda: train
        if val:
            data.val_dataloader = lambda: val
    with ExitStack() as stack:
        make_loader = data.train_dataloader
        stack.callback(setattr, data, "train_dataloader", make_loader)
        data.train_dataloader = lambda: stack.enter_context(
            closing(_replay(make_loader(), seed, data.trainer.global_step))
        )
        yield data


def _are_loaders(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(isinstance(item, DataLoader) for item in given)


def _replay(loader: Any, seed: int, step: int) -> Generator:
    """The loader's batches from `step` on, pass after pass. Ranks take turns, unless it is split."""
    sampler = getattr(loader, "sampler", None)
    rank, ranks = (0, 1) if isinstance(sampler, DistributedSampler) else rank_and_size()
    first, skipped = (
        divmod(step * ranks, len(loader) or 1) if isinstance(sampler, Sized) else (0, step * ranks)
    )

    def one_pass(epoch: int) -> Iterator:
        if set_epoch := getattr(sampler, "set_epoch", None):
            set_epoch(epoch)
        # A shuffle draws its seed with the first batch. Workers start here, and must outlive a stop signal.
        with seeded(seed, f"pass {epoch}"), blocked_signals():
            head = list(islice(batches := iter(loader), 1))
        if not head:
            raise UserError("the training loader has no batches left: give one that can be read repeatedly.")
        return chain(head, batches)

    try:
        yield from islice(chain.from_iterable(map(one_pass, count(first))), skipped + rank, None, ranks)
    finally:  # ends persistent workers too, which Python's SIGTERM at exit would not
        CombinedLoader(loader).reset()


@dataclass
class _StandInCorpus:
    """As much of a Corpus as a run needs to know of a caller's own loader."""

    tokenizer: Tokenizer
    eos_id: int | None
    seq_len: int
    sample_prompt, sample_ids, chat, train_windows = "", None, None, None
    fingerprint = {"loader": "own"}  # noqa: RUF012

    def describe(self) -> str:
        return "data: from your own loader"


def _stand_in_corpus(data: Any, spec: RunSpec) -> _StandInCorpus:
    if (key := spec.settings.train.length_key) != "train.steps":
        raise UserError(f"{key} cannot be counted in a loader of your own: give train.steps.")
    tokenizer, eos_id = spec.tokenizer, spec.model.eos_id
    if (own := getattr(data, "tokenizer", None)) is not None:
        tokenizer, eos_id = getattr(own, "backend_tokenizer", own), getattr(data, "eos_id", eos_id)
    if tokenizer is None:  # every model folder has one, so this one writes the ids as numbers
        tokenizer = Tokenizer(WordLevel({str(token): token for token in range(spec.model.vocab_size)}))
        tokenizer.pre_tokenizer = WhitespaceSplit()
    return _StandInCorpus(tokenizer, eos_id, spec.settings.data.seq_len)


def _values_for(options: Any, section: Any) -> dict[str, Any]:
    """The values in a section of the settings for the fields of the dataclass `options`."""
    return {field.name: getattr(section, field.name) for field in fields(options)}


def _has_init_of(maker: Any, base: Any) -> bool:
    return inspect.isclass(maker) and maker.__init__ is base.__init__


def _describe_class(given: Any, stock: type) -> dict[str, Any]:
    """A custom class by name, with the plain arguments bound to it. The name is never imported."""
    bound = getattr(given, "keywords", {})
    kind = getattr(given, "func", given)
    kind = kind if inspect.isclass(kind) or inspect.isfunction(kind) else type(kind)
    name = {} if given is None or kind is stock else {TARGET: f"{kind.__module__}.{kind.__qualname__}"}
    return name | {key: value for key, value in bound.items() if type(value) in (bool, int, float, str)}
