"""A run's module and data: as the settings describe them, or as the caller brought them."""

import inspect
from collections.abc import Generator, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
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

from freetf.config.identity import resolved_settings
from freetf.config.loading import find_class, instantiate
from freetf.config.schema import TARGET, OptimizerConfig, RunConfig
from freetf.distributed import rank_and_size
from freetf.errors import UserError
from freetf.lightning.callbacks import blocked_signals
from freetf.lightning.datamodule import CorpusDataModule
from freetf.lightning.module import FreeTransformerModule
from freetf.model.initialisation import seeded
from freetf.model.transformer import FreeTransformer
from freetf.runs.capacity import Capacity
from freetf.runs.cluster import Cluster
from freetf.runs.spec import make_spec

# Those of the `train` settings, and of the `trainer` settings, that the module takes.
_MODULE_KEYS = (
    "micro_batch_size",
    "z_loss",
    "final_free_bits",
    "final_kl_floor",
    "latent_delay",
    "latent_delay_steps",
    "freeze_first_half",
    "lora_rank",
    "lora_alpha",
    "lora_embeddings",
)
_TRAINER_KEYS = ("compile", "activation_checkpointing", "shard_within_node", "reduce_each_micro_batch")


class Parts:
    """Takes `freetf.train`'s arguments. What a given object decides replaces the settings for it."""

    def __init__(self, settings: RunConfig, model: Any, module: Any, data: Any, resumed: Path | None) -> None:
        if isinstance(model, FreeTransformerModule):
            model, module = None, model
        if isinstance(module, FreeTransformerModule):
            model, own = module.model, module.optimizer
            train = replace(settings.train, **{key: module.options[key] for key in _MODULE_KEYS})
            optimizer = own if isinstance(own, OptimizerConfig) else settings.optimizer
            # These change no result, so either of the two may ask for them.
            layout: dict[str, Any] = {
                key: bool(module.options[key] or getattr(settings.trainer, key)) for key in _TRAINER_KEYS
            }
            module.options |= layout
            trainer = replace(settings.trainer, **layout)
            settings = replace(settings, train=train, optimizer=optimizer, trainer=trainer)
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
        elif data is not None and "max_seq_len" in settings.model:
            settings = replace(settings, data=replace(settings.data, seq_len=settings.model["max_seq_len"]))
        self.data, self.spec = data, make_spec(settings, resumed)
        self.settings = self.spec.settings
        self.model = model or find_class(settings.model.get(TARGET), FreeTransformer)
        self.module = module or partial(
            find_class(settings.module.get(TARGET), FreeTransformerModule),
            **instantiate({key: value for key, value in settings.module.items() if key != TARGET}, "module"),
        )
        self.recorded = {
            "model": _describe(model, FreeTransformer),
            "module": _describe(module, FreeTransformerModule),
        }

    def resolved(self) -> dict[str, Any]:
        """What config.yaml holds."""
        found = resolved_settings(self.spec)
        return found | {name: found[name] | described for name, described in self.recorded.items()}

    def with_configured(self, callbacks: Sequence[Callback], loggers: Sequence[Logger]) -> tuple[list, list]:
        return (
            [*instantiate(self.settings.callbacks, "callbacks", Callback).values(), *callbacks],
            [*instantiate(self.settings.loggers, "loggers", Logger).values(), *loggers],
        )

    def prepare_data(self, gpu: bool, begun: Mapping[str, str] | None) -> Any:
        """The corpus, or as much of one as a run needs to know of other data. Settles `spec`."""
        settings, spec, data = self.settings, self.spec, self.data
        if data is None:
            self.data = data = CorpusDataModule(
                settings.data,
                settings.train.batch_size,
                seed=settings.seed,
                val_tokens=settings.train.val_tokens,
                workers=2 * gpu if settings.trainer.workers is None else settings.trainer.workers,
                **spec.data_options,
            )
        if isinstance(data, CorpusDataModule):
            data.adapt(spec.model, begun)
        tokenizer = getattr(data, "tokenizer", None)
        if (tokenizer := getattr(tokenizer, "backend_tokenizer", tokenizer)) is not None:
            if spec.tokenizer is not None and spec.tokenizer.get_vocab() != tokenizer.get_vocab():
                origin = settings.fork or settings.init_from
                raise UserError(f"the data's tokenizer is not that of {origin}: give it that one.")
            spec.fit_vocabulary(tokenizer.get_vocab_size(), getattr(data, "eos_id", spec.model.eos_id))
        if not isinstance(data, CorpusDataModule):
            if (key := settings.train.length_key) != "train.steps":
                raise UserError(f"{key} cannot be counted in a loader of your own: give train.steps.")
            return _OwnData(tokenizer or spec.tokenizer or _numbers(spec.model.vocab_size))
        data.setup("fit")
        spec.fit_window(data.corpus.seq_len)
        spec.fit_length(data.corpus.train_windows)
        self.settings = spec.settings
        if data.seed != settings.seed:
            data.corpus.fingerprint["order"] = str(data.seed)
        return data.corpus

    def capacity(self, cluster: Cluster) -> Capacity | None:
        """None with a loader of the caller's, whose batches the settings do not describe."""
        known = self.data is None or isinstance(self.data, CorpusDataModule)
        return Capacity.on(cluster, self.spec) if known else None

    def build_module(self, gpu: bool) -> FreeTransformerModule:
        if isinstance(self.module, FreeTransformerModule):
            return self.module
        settings, model = self.settings, self.model
        if not isinstance(model, FreeTransformer):
            # On the meta device no rank ever holds it whole. Other code may need real weights.
            makers = (
                (model, FreeTransformer),
                (getattr(self.module, "func", self.module), FreeTransformerModule),
            )
            stock = all(inspect.isclass(maker) and maker.__init__ is base.__init__ for maker, base in makers)
            with torch.device("meta" if stock else "cpu"), seeded(settings.seed, ""):
                model = model(self.spec.model)
        arguments = {key: getattr(settings.train, key) for key in _MODULE_KEYS} | {
            "optimizer": settings.optimizer,
            "compile": gpu if settings.trainer.compile is None else settings.trainer.compile,
            "activation_checkpointing": settings.trainer.activation_checkpointing,
            "shard_within_node": settings.trainer.shard_within_node,
            "reduce_each_micro_batch": settings.trainer.reduce_each_micro_batch,
            "seed": settings.seed,
        }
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

    @contextmanager
    def data_module(self) -> Iterator[LightningDataModule]:
        """For as long as the block lasts, another loader than ours starts where the run stands."""
        given = self.data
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
            make, seed = data.train_dataloader, self.settings.seed
            stack.callback(setattr, data, "train_dataloader", make)
            data.train_dataloader = lambda: stack.enter_context(
                closing(_replay(make(), seed, data.trainer.global_step))
            )
            yield data


def refuse_checkpoint_hooks(module: FreeTransformerModule, callbacks: Sequence[Callback]) -> None:
    """What they put into Lightning's checkpoints, such as averaged weights, would be missing from ours."""
    for owner, base in [(module, FreeTransformerModule), *((callback, Callback) for callback in callbacks)]:
        if type(owner).on_save_checkpoint is not base.on_save_checkpoint:  # type: ignore[attr-defined]
            raise UserError(
                f"{type(owner).__name__} overrides on_save_checkpoint, which a run folder does not use: "
                "use a Trainer of your own, or keep the state in a buffer or a callback's state_dict."
            )


def _are_loaders(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(isinstance(item, DataLoader) for item in given)


def _describe(given: Any, stock: type) -> dict[str, Any]:
    """A custom class by name, with the plain arguments bound to it. The name is never imported."""
    bound = getattr(given, "keywords", {})
    kind = getattr(given, "func", given)
    kind = kind if inspect.isclass(kind) or inspect.isfunction(kind) else type(kind)
    name = {} if given is None or kind is stock else {TARGET: f"{kind.__module__}.{kind.__qualname__}"}
    return name | {key: value for key, value in bound.items() if type(value) in (bool, int, float, str)}


@dataclass
class _OwnData:
    tokenizer: Tokenizer
    sample_prompt, sample_ids, chat = "", None, None
    fingerprint = {"loader": "own"}  # noqa: RUF012

    def describe(self) -> str:
        return "data: from your own loader"


def _numbers(size: int) -> Tokenizer:
    """Stands in for a tokenizer, which every model folder has: it writes ids as numbers."""
    tokenizer = Tokenizer(WordLevel({str(token): token for token in range(size)}))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    return tokenizer


def _replay(loader: Any, seed: int, step: int) -> Generator:
    """The loader's batches from `step` on, pass after pass. Ranks take turns, unless it is split."""
    sampler = getattr(loader, "sampler", None)
    rank, ranks = (0, 1) if isinstance(sampler, DistributedSampler) else rank_and_size()
    first, skipped = (
        divmod(step * ranks, len(loader) or 1) if isinstance(sampler, Sized) else (0, step * ranks)
    )

    def one_pass(epoch: int) -> Iterator:
        getattr(sampler, "set_epoch", int)(epoch)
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
