"""Warnings about a run that has gone wrong, each with its cure. Importing this does not load torch."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, TypeGuard

IGNORED_GAIN = 0.02  # nats per token
CLEARLY_WORSE = 0.05  # nats per token, which is 5% in perplexity
EMPTY_KL = 0.015  # bits of one latent; just below the paper's smallest budget, at which the latent works
COPYING_KL = 1.5  # bits per token. Less cannot waste much, so a latent may hold all that a text leaves open.
EMPTY_CODES = 0.1  # bits of an example's code
DEAD_SHARE = 0.05  # of an even share of the held-out examples
EXAMPLES_PER_CODE = 16  # held out; among fewer, a rare code may be missing by chance
DIVERGED = 1.5  # times the loss of guessing
DIVERGED_SHARE = 0.02  # of the steps. Fewer are a spike, which the validations judge.
RECENT = 20  # steps over which the training loss is averaged; fewer in a short run, where it falls fast

UNSTABLE = "Training is unstable: {}. Try a lower optimizer.lr, or a longer warm-up."
OVERFITS = "The model overfits: {}. Try more training data, a shorter run, or more optimizer.weight_decay."
COLLAPSED = (
    "The posterior has collapsed: the latent carries next to nothing, at a KL of {kl_bits:.3f} bits. "
    "Try a higher model.free_bits, a lower model.kl_floor or optimizer.lr, or more steps."
)
IGNORED = (
    "The decoder ignores the latent: latent_gain is {latent_gain:.3f} nats at a KL of {kl_bits:.2f} bits. "
    "Try more steps, a higher model.free_bits, or a lower optimizer.lr."
)
AUTOENCODER = (
    "The model has become an autoencoder: the latent carries the text (ce {ce:.2f} nats with the encoder, "
    "{prior_ce:.2f} without), so samples will fall apart. Try a lower model.free_bits."
)
ALIKE = (
    "The codes are all alike: they hold {code_bits:.2f} bits of a held-out example. "
    "Try more steps, or a higher train.codes_first or optimizer.table_lr."
)
DEAD = (
    "Not every code is in use: next to no held-out example has the code {dead}. "
    "Try more steps, or fewer codes with a lower model.latent_bits."
)
NO_LONGER_FINITE = "Start again in another run_dir, with a lower optimizer.lr."
NEVER_FINITE = (
    "No step was finite, so no learning rate is at fault: "
    "check the starting weights and the loss, or try trainer.precision=fp32."
)


class TrainingHistory:
    """A run's losses so far, from the lines of its metrics.jsonl. Its size does not grow with the steps."""

    def __init__(self, vocab_size: float = math.inf, lines: Iterable[Mapping[str, Any]] = ()) -> None:
        self.guessing_loss = math.log(vocab_size)
        self.first_loss: float | None = None
        self.peak = (0.0, 0)  # the highest training loss, and its step
        self.steps = self.diverged_steps = 0
        self.recent: deque[float] = deque(maxlen=RECENT)
        # Validations: the held-out metrics, with `step` and the recent training loss as `train`.
        self.best: dict[str, float] = {}
        self.last: dict[str, Any] = {}
        for line in lines:
            self.add(line)

    def add(self, line: Mapping[str, Any]) -> None:
        if is_finite(ce := line.get("train/ce")):
            self.first_loss = ce if self.first_loss is None else self.first_loss
            self.peak = max(self.peak, (ce, line["step"]))
            self.steps += 1
            self.diverged_steps += ce > DIVERGED * max(self.guessing_loss, self.first_loss)
            self.recent.append(ce)
        if is_finite(nll := line.get("val/nll")):
            recent = list(self.recent)[-max(3, self.steps // 5) :]
            train = fmean(recent) if recent else math.nan  # which no comparison passes
            self.last = {"ce": nll, "step": line["step"], "train": train} | validation_metrics(line)
            if scored_text(self.last) != scored_text(self.best) or nll < self.best.get("nll", math.inf):
                self.best = self.last
        elif "val/nll" in line:
            self.last = {}

    def problems(self, judge_latent: bool, delayed: bool = False) -> dict[str, str]:
        """The warnings that are due, by their templates. Unstable training explains all else.

        While training's latent is `delayed`, validation's is not, so it says nothing about the run.
        """
        if symptom := self._instability():
            return {UNSTABLE: UNSTABLE.format(symptom)}
        found: dict[str, str] = {}
        if delayed:
            return found
        if symptom := self._overfitting():
            found[OVERFITS] = OVERFITS.format(symptom)
        measured = {"prior_ce", "latent_gain", "kl_bits"} <= self.last.keys()
        if judge_latent and measured and (template := diagnose(self.last)):
            found[template] = template.format(**self.last, dead=" or ".join(dead_codes(self.last)))
        return found

    def setback(self) -> str | None:
        """A warning if the last validation is clearly worse than the best."""
        if not self._rise():
            return None
        return (
            f"The last validation is clearly worse than the best: nll {self.last['nll']:.3f}, "
            f"against {self.best['nll']:.3f} at step {self.best['step']:,}."
        )

    def _rise(self) -> float:
        """The held-out loss's rise since the best validation, if it is clear; else 0.

        A growing KL raises `nll` alone, as it loosens the bound, and a shrinking one raises `ce` alone.
        """
        rise = min(self.last[name] - self.best[name] for name in ("nll", "ce")) if self.last else 0
        return rise if rise > CLEARLY_WORSE else 0

    def _instability(self) -> str | None:
        best, last, first = self.best, self.last, self.first_loss
        if self.diverged_steps >= max(2, DIVERGED_SHARE * self.steps):
            (loss, step), guess = self.peak, self.guessing_loss
            return f"the cross-entropy reached {loss:,.1f} at step {step:,}, and guessing gives {guess:.1f}"
        if last and first is not None and last["train"] > 2 * first + 1:  # as in a fine-tuning
            return f"the training cross-entropy rose from {first:.2f} to {last['train']:.2f}"
        if self._rise() and last["train"] - best["train"] > self._rise() / 2:
            return f"since step {best['step']:,} the training and the held-out loss have both risen"
        return None

    def _overfitting(self) -> str | None:
        best, last = self.best, self.last
        if self._rise() and last["train"] < best["train"]:
            return (
                f"since step {best['step']:,} the held-out nll has risen from {best['nll']:.3f} "
                f"to {last['nll']:.3f}, while the training loss fell"
            )
        if last and last["ce"] > max(2 * last["train"], last["train"] + 1):
            return f"its cross-entropy is {last['train']:.2f} in training, and {last['ce']:.2f} held out"
        return None


def diagnose(metrics: Mapping[str, Any]) -> str | None:
    """The template of the warning that the held-out metrics of a model with a latent call for, if any."""
    if "code_bits" in metrics:
        if metrics["code_bits"] < EMPTY_CODES and metrics["scored_examples"] >= EXAMPLES_PER_CODE // 2:
            return ALIKE
        return DEAD if dead_codes(metrics) else None
    ce, gain, kl_bits = metrics["ce"], metrics["latent_gain"], metrics["kl_bits"]
    # A latent that spans many tokens may hold much, and yet little per token.
    per_latent = sum(value for name, value in metrics.items() if name.startswith("kl_per_bit/"))
    if max(kl_bits, per_latent) < EMPTY_KL:
        return COLLAPSED
    if gain < min(IGNORED_GAIN, kl_bits * math.log(2)):
        return IGNORED
    if kl_bits > COPYING_KL and (ce < 0.05 * metrics["prior_ce"] or (gain > 2 and ce < metrics["nll"] / 2)):
        return AUTOENCODER
    return None


def dead_codes(metrics: Mapping[str, Any]) -> list[str]:
    """The modes that held-out examples do not use, if there are enough examples to tell."""
    shares = {name.partition("/")[2]: x for name, x in metrics.items() if name.startswith("code_share/")}
    enough = metrics.get("scored_examples", 0) >= EXAMPLES_PER_CODE * len(shares)
    return [code for code, share in shares.items() if enough and share < DEAD_SHARE / len(shares)]


def validation_metrics(line: Mapping[str, Any]) -> dict[str, float]:
    """The finite `val/` metrics in a line of metrics.jsonl, under their bare names."""
    return {key[4:]: value for key, value in line.items() if key.startswith("val/") and is_finite(value)}


def scored_text(metrics: Mapping[str, Any]) -> tuple:
    """A key that tells a validation's windows from those under another `train.val_tokens`."""
    return metrics.get("scored_tokens"), metrics.get("scored_bytes")


def is_finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
