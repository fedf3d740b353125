"""Callbacks that watch a fit, and the one that stops it. Each works on any Trainer."""

import itertools
import logging
import math
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from tokenizers import Tokenizer
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from freetf.advice import TrainingHistory
from freetf.console import LINE_EVERY, echo, progress
from freetf.distributed import STOP_SIGNALS, TIMEOUT
from freetf.inference.batches import as_batch
from freetf.inference.diagnostics import FULL_DISTRIBUTION, sample_prompt
from freetf.inference.generation import Completion, generate
from freetf.lightning.loggers import ignore_logger_errors, log_float64, log_now, log_sample, scalars
from freetf.lightning.parallel import gather
from freetf.model.cost import flops_per_token, peak_flops

log = logging.getLogger(__name__)


LATENT_GRACE = 0.3  # share of the run that the latent gets to come alive before any warning
RISING_GRACE = 0.5  # the same under a rising KL budget, which wakes the latent late on purpose
# A scheduler sends its warning to all of a job's processes, such as Inductor's compile workers, which would
# die of it. So those stay blocked between votes, and whatever starts in a fit inherits that.
_SCHEDULER_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}


class LatentWarnings(Callback):
    """Warns after a validation if training is unstable or overfits, or if the latent has gone wrong."""

    history: TrainingHistory | None = None  # of the fit so far
    warned: Collection[str] = ()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.history = self.history or TrainingHistory(module.model.config.vocab_size)
        self.history.add({"step": trainer.global_step} | module.train_metrics)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        if not (fitting and trainer.is_global_zero and self.history):
            return
        step, steps = trainer.global_step, trainer.estimated_stepping_batches
        self.history.add({"step": step} | scalars("val", module.val_metrics))
        config = module.model.config
        rising = (module.options.final_free_bits or 0) > config.free_bits
        judge_latent = bool(config.latent_bits) and step >= (RISING_GRACE if rising else LATENT_GRACE) * steps
        delayed = module.options.latent_delay > 0 and step <= module.options.latent_delay_steps
        found = self.history.problems(judge_latent, delayed)
        for kind, warning in found.items():
            if kind not in self.warned or step == steps:
                log.warning(warning)
        self.warned = found

    def on_fit_end(self, *_: Any) -> None:
        self.history, self.warned = None, ()


class Samples(Callback):
    """Continues `prompt` after each validation, keeps the result as `text`, and gives it to the loggers.

    A prompt with markers in it, such as a conversation's, is given as ids. Without `upload`, the only
    logger that gets the text is TensorBoard. A model with modes gives each code's greedy continuation.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: str | list[int], max_new_tokens: int = 64, upload: bool = True
    ) -> None:
        self.tokenizer, self.prompt, self.max_new_tokens, self.text = tokenizer, prompt, max_new_tokens, ""
        self.upload = upload

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        """Every rank draws the sample, for a fixed number of steps, since each needs the others' shards."""
        model = module.model
        if trainer.sanity_checking or not math.isfinite(module.val_metrics["nll"]):
            return
        ids, prompt = sample_prompt(model, self.tokenizer, self.prompt)
        options: dict[str, Any] = {**FULL_DISTRIBUTION, "seed": 0, "stop_at_eos": False}
        if codes := range(model.config.n_codes):
            options |= {"code": codes, "temperature": 0}
        self.text, prompts = "", [ids] * (len(codes) or 1)
        try:
            with evaluating(trainer, model):
                samples = generate(
                    model, self.tokenizer, prompts, max_new_tokens=self.max_new_tokens, **options
                )
        except RuntimeError as error:  # such as no memory; this step has not been saved yet
            if isinstance(model, FSDPModule):  # the others would wait for this rank's shards
                raise
            log.warning(
                f"no sample at step {trainer.global_step} ({error}); train.sample_tokens=0 draws none."
            )
            return
        texts = [self._whole_text(ids, prompt, sample, model.config.end_ids) for sample in samples]
        by_code = [f"[code {code}] {texts[code].removeprefix(prompt)}" for code in codes]
        self.text = "\n".join([prompt, *by_code]) if codes else texts[0]
        for logger in trainer.loggers if trainer.is_global_zero else ():
            with ignore_logger_errors():
                log_sample(logger, trainer.global_step, self.text, self.upload)

    def _whole_text(self, ids: list[int], prompt: str, sample: Completion, end_ids: list[int]) -> str:
        """The prompt and its sample. An answer is over at its end marker."""
        if isinstance(self.prompt, str):
            return prompt + sample.text
        answer = itertools.takewhile(lambda i: i not in end_ids, sample.tokens)
        return self.tokenizer.decode([*ids, *answer], skip_special_tokens=False)


@contextmanager
def evaluating(trainer: Trainer, model: torch.nn.Module) -> Iterator[None]:
    """A block that runs the model during a fit, and leaves its modes, its shards and the RNG as they were."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    model.training = True  # The root's flag alone: it keeps the decoder from taking memory for a CUDA graph.
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), trainer.precision_plugin.forward_context():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode
        if isinstance(model, FSDPModule):
            model.reshard()


class Throughput(Callback):
    """Logs the speed of the steps and the wait for their data. Validation does not count."""

    def __init__(self) -> None:
        self.seconds = 0.0  # in all steps so far
        self.started = self.idle_since = 0.0

    def leave_out(self, seconds: float) -> None:
        """Discounts time that another callback has just spent, before or after this one's turn."""
        self.started += seconds
        self.idle_since += seconds

    def on_train_start(self, *_: Any) -> None:
        self.idle_since = time.perf_counter()

    def on_validation_end(self, *_: Any) -> None:
        self.idle_since = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.started, self.tokens = time.perf_counter(), module.tokens
        self.waited = self.started - self.idle_since

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        self.idle_since = time.perf_counter()
        seconds = self.waited + self.idle_since - self.started
        self.seconds += seconds
        speed = (module.tokens - self.tokens) / seconds
        metrics = {"seconds": self.seconds, "tokens_per_s": speed, "data_wait": self.waited / seconds}
        if trainer.precision.startswith("bf16") and (peak := peak_flops(module.device)):
            flops = flops_per_token(module.model.config, as_batch(batch)["tokens"].shape[1])
            metrics["mfu"] = flops * speed / (peak * trainer.world_size)
        if module.device.type == "cuda":
            metrics["peak_memory_gb"] = torch.cuda.max_memory_allocated(module.device) / 1e9
        log_float64(module, {f"train/{name}": value for name, value in metrics.items()})


class BlockNorms(Callback):
    """Logs `grad_norm/PART` and `weight_norm/PART` every so many steps.

    A part is a block, such as `blocks.3`, or another child of the model, such as `embedding`.
    """

    def __init__(self, every: int = 1) -> None:
        self.every, self.due = every, False
        self.gradients: dict[str, Tensor] = {}

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.due = (trainer.global_step + 1) % self.every == 0

    def on_after_backward(self, trainer: Trainer, module: Any) -> None:
        """The last micro-batch's figures stand. Any later hook would see a clipped or dropped gradient."""
        if self.due:
            self.gradients = _norms({name: p.grad for name, p in module.model.named_parameters()})

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if not self.due:
            return
        found = {"grad_norm": self.gradients, "weight_norm": _norms(dict(module.model.named_parameters()))}
        metrics = {f"{kind}/{part}": gather(x).item() for kind in found for part, x in found[kind].items()}
        log_now(trainer, metrics)


def _norms(tensors: dict[str, Tensor | None]) -> dict[str, Tensor]:
    """The norm of each part's tensors."""
    parts = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor is not None:
            depth = 2 if name.startswith("blocks.") else 1
            parts[".".join(name.split(".")[:depth])].append(tensor)
    return {part: torch.nn.utils.get_total_norm(members) for part, members in parts.items()}


@contextmanager
def blocked_signals() -> Iterator[None]:
    """A block that holds the stop signals back. Processes that start in it inherit that, and survive them."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class GracefulStop(Callback):
    """Stops after a signal, at the step `stop_at`, or after `max_minutes`. Fit within `listening`.

    Lightning's own SIGTERM handler saves nothing, and makes a collective call that can hang the job.
    """

    def __init__(self, stop_at: int | None = None, max_minutes: float | None = None) -> None:
        self.stop_at = stop_at
        self.deadline = None if max_minutes is None else time.monotonic() + 60 * max_minutes
        self.wanted = False  # by this rank, for a reason of its own
        self.signal: signal.Signals | None = None  # the first that this rank got, or heard of

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A block in which a signal only sets a flag, however often torchrun or SLURM repeats it.

        Signals are blocked until training starts, for the sake of ranks and workers with no handler yet.
        """
        previous = self._listen()
        try:
            with blocked_signals():
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _listen(self) -> dict[signal.Signals, Any]:
        def note(number: int, frame: object) -> None:
            self.signal = self.signal or signal.Signals(number)

        allowed = threading.current_thread() is threading.main_thread()
        return {number: signal.signal(number, note) for number in STOP_SIGNALS if allowed}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # On a GPU the vote would wait for the optimizer's step, and that would count as waiting for data.
        self._hosts = dist.new_group(backend="gloo", timeout=TIMEOUT) if trainer.world_size > 1 else None
        self._listen()  # again, since Lightning has just set its own handler
        signal.pthread_sigmask(signal.SIG_UNBLOCK, set(STOP_SIGNALS) - _SCHEDULER_SIGNALS)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        held = signal.pthread_sigmask(signal.SIG_UNBLOCK, _SCHEDULER_SIGNALS)  # one that has come arrives now
        signal.pthread_sigmask(signal.SIG_SETMASK, held)
        step, late = trainer.global_step, self.deadline is not None and time.monotonic() > self.deadline
        ballot = [late or self.wanted, *(self.signal == number for number in STOP_SIGNALS)]
        tally = torch.tensor(ballot, dtype=torch.int32, device="cpu")
        if self._hosts is not None:
            dist.all_reduce(tally, group=self._hosts)
        votes = tally.tolist()
        self.signal = (
            next((n for n, vote in zip(STOP_SIGNALS, votes[1:], strict=True) if vote), None) or self.signal
        )
        if any(votes) or step in (self.stop_at, trainer.max_steps):
            # Lightning validates whenever it is told to stop, which is wanted only at the last step.
            trainer.should_stop = True
            if step != trainer.max_steps and step % trainer.val_check_batch:  # type: ignore[operator]
                trainer.limit_val_batches = 0


class BetweenSteps(Callback):
    """A callback with a hook that Lightning lacks: after a step, its validation and their logging."""

    stepped = validated = False

    def on_train_batch_end(self, *_: Any) -> None:
        self.stepped, self.validated = True, False

    def on_validation_end(self, *_: Any) -> None:
        self.validated = True

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.stepped:
            self.after_step(trainer, module, last=False)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self.stepped:
            self.after_step(trainer, module, last=True)

    def after_step(self, trainer: Trainer, module: Any, last: bool) -> None:
        raise NotImplementedError


class ProgressDisplay(BetweenSteps):
    """The progress: a bar on a terminal, or a line now and then in a log, which Lightning's bars flood."""

    def __init__(self, held_out: bool = True) -> None:
        self.label = "held out" if held_out else "validation"
        self.stack, self.printed = ExitStack(), -math.inf
        self.first: tuple[int, float] | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.show = self.stack.enter_context(progress("", trainer.max_steps, file=sys.stdout))

    def after_step(self, trainer: Trainer, module: Any, last: bool) -> None:
        metrics, step, now = trainer.callback_metrics, trainer.global_step, time.monotonic()
        modes = "train/code_bits" in metrics
        latent = f"codes {metrics['train/code_bits']:.2f}" if modes else f"KL {metrics['train/kl_bits']:.2f}"
        text = (
            f"{step}/{trainer.max_steps}  loss {metrics['train/loss']:.3f}  "
            f"{latent} bits  {metrics['train/tokens_per_s']:,.0f} tokens/s"
        )
        self.show(step, text)
        self.first = self.first or (step, now)  # the first step may have compiled, so the pace leaves it out
        if not sys.stdout.isatty() and now - self.printed >= LINE_EVERY:
            self.printed, pace = now, (now - self.first[1]) / max(1, step - self.first[0])
            left = timedelta(seconds=round(pace * (trainer.max_steps - step))) if pace else "?"
            echo(f"step {text}  {left} left")
        if self.validated:
            held_out, names = module.val_metrics, ("nll", "bits_per_byte", "latent_gain", "code_bits")
            found = "  ".join(f"{name} {held_out[name]:.3f}" for name in names if name in held_out)
            if shares := held_out.get("code_share"):
                found += "  code_share " + " ".join(f"{share:.0%}" for share in shares)
            echo(f"step {step}  {self.label}: {found}")

    def teardown(self, *_: Any, **__: Any) -> None:
        self.stack.close()

    on_exception = teardown
