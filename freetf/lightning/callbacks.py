"""What happens between optimizer steps, in this order: validate, record, save and stop."""

import logging
import math
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.distributed.fsdp import FSDPModule

from freetf.data.corpus import Corpus
from freetf.errors import SharedError
from freetf.inference.generation import generate
from freetf.inference.likelihood import Scorer
from freetf.inference.steering import encode_prompt
from freetf.lightning.loggers import Dashboard, scalars
from freetf.lightning.module import FreeTransformerModule
from freetf.model.cost import flops_per_token
from freetf.model.precision import autocast
from freetf.runs.diagnosis import diagnose
from freetf.runs.folder import RunFolder, finite
from freetf.runs.hardware import peak_flops
from freetf.runs.launch import on_first_rank
from freetf.runs.saving import prune, save_checkpoint

log = logging.getLogger(__name__)

PATIENCE = 0.3  # share of the run that the latent gets to come alive before any warning


class StepCallback(Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.after_step(module)

    def after_step(self, module: FreeTransformerModule) -> None:
        raise NotImplementedError


class Validation(StepCallback):
    """Not Lightning's loop: that counts from the last resume, and repeats windows to even out the ranks."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.warned: str | None = None

    def after_step(self, module: FreeTransformerModule) -> None:
        train, state, model = module.settings.train, module.state, module.model
        if state.step % train.val_every and state.step != train.steps:
            return
        scorer = Scorer(model, train.micro_batch_size or -(-train.batch_size // module.cluster.size))
        with autocast(module.device, module.cluster.precision, cache=False):
            figures = scorer.metrics(self.corpus.validation(train.val_tokens), self.corpus.weights)
            if train.sample_tokens and math.isfinite(figures["nll"]):
                state.sample = self._sample(module)
        if isinstance(model, FSDPModule):
            model.reshard()  # with no backward pass to follow, the root would keep its whole weights
        module.record |= scalars("val", figures)
        progress = {"step": state.step, "tokens": state.tokens, "tokens_per_s": state.tokens / state.seconds}
        state.summary = finite(figures | progress)
        if figures["nll"] < (math.inf if state.best_nll is None else state.best_nll):
            state.best_step, state.best_nll = state.step, figures["nll"]
        if model.config.latent_bits and state.step >= PATIENCE * train.steps:
            warning = diagnose(figures)
            if warning and (warning != self.warned or state.step == train.steps):
                log.warning(warning.format(**figures))
            self.warned = warning

    def _sample(self, module: FreeTransformerModule) -> str:
        """Every rank draws it, for a fixed number of steps, since each needs the others' shards."""
        tokenizer, model = self.corpus.tokenizer, module.model
        prompt = self.corpus.sample_prompt[: max(1, model.config.max_seq_len // 8)]
        ids = encode_prompt(model, tokenizer, prompt)[: model.config.max_seq_len]
        length = module.settings.train.sample_tokens
        try:
            (sample,) = generate(model, tokenizer, [ids], max_new_tokens=length, seed=0, stop_at_eos=False)
        except RuntimeError as error:  # such as no memory for the cache; this step has not been saved yet
            if isinstance(model, FSDPModule):  # the other ranks would wait for this one's shards
                raise
            log.warning(f"no sample at step {module.state.step} ({error}); train.sample_tokens=0 draws none.")
            return ""
        return prompt + sample.text


class Recorder(StepCallback):
    """Writes each step's figures. Only rank 0 has one."""

    def __init__(self, folder: RunFolder, dashboard: Dashboard) -> None:
        self.folder, self.dashboard = folder, dashboard

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        peak = peak_flops(module.device) if module.cluster.precision == "bf16" else None
        flops = flops_per_token(module.spec.model, module.settings.data.seq_len)
        self.mfu_per_token = peak and flops / (peak * module.cluster.size)

    def after_step(self, module: FreeTransformerModule) -> None:
        record, state = module.record, module.state
        if self.mfu_per_token:
            record["train/mfu"] = self.mfu_per_token * record["train/tokens_per_s"]
            record["train/peak_memory_gb"] = torch.cuda.max_memory_allocated(module.device) / 1e9
        if record["train/skipped"]:
            log.warning(f"step {state.step} was skipped: its loss or gradient is not finite.")
        validated = "val/nll" in record
        if not self.folder.append(record, state.summary if validated else None):
            module.stop.wanted = True
        self.dashboard.log(state.step, record, state.sample if validated else None)


class SaveAndStop(StepCallback):
    def __init__(self, folder: RunFolder, corpus: Corpus) -> None:
        self.folder, self.tokenizer = folder, corpus.tokenizer

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        module.stop.admit_signals()

    def after_step(self, module: FreeTransformerModule) -> None:
        train, state, stop = module.settings.train, module.state, module.stop
        if state.skipped_in_a_row >= min(train.max_skipped_steps, train.steps):
            raise SharedError(
                f"the loss or gradient was not finite in {state.skipped_in_a_row} steps in a row, up to step "
                f"{state.step}. None of them changed the weights. Start again in another run_dir with a "
                "lower optimizer.lr; init_from can take one of this run's checkpoints."
            )
        stopping = stop.agreed or state.step in (train.stop_at, train.steps)
        if stopping or state.step % train.checkpoint_every == 0 or state.step == state.best_step:
            on_first_rank(self.folder.flush)
            save_checkpoint(self.folder.path, module.model, module.updaters, self.tokenizer, state)
            if not state.skipped_in_a_row:  # these weights may be beyond repair, unlike the older ones
                on_first_rank(lambda: prune(self.folder.path, train.keep_checkpoints, state.best_step))
        module.trainer.should_stop = stopping
