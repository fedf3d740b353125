"""What has gone wrong in a run, and what to change. Importing this does not load torch.

`settings` are by their keys, such as "model.free_bits". Advice never names what they already follow.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, TypeGuard

from freetf.config.schema import ramp

# In nats per token.
IGNORED_GAIN = 0.02
CLEARLY_WORSE = 0.05  # 5% in perplexity
WIDE_GAP = 0.3  # between the held-out and the training loss, beyond which more steps do not help

# In bits.
EMPTY_KL = 0.015  # of one latent; just below the paper's smallest budget, at which the latent still works
COPYING_KL = 1.5  # per token. Less cannot waste much, so a latent may hold all that a text leaves open.

WILD = 1.5  # times the loss of guessing
WILD_SHARE = 0.02  # of the steps. Fewer are a spike, which the validations judge.
RECENT = 20  # steps over which the training loss is averaged; fewer in a short run, where it falls fast

IGNORED = (
    "The decoder ignores the latent: latent_gain is {latent_gain:.3f} nats at a KL of {kl_bits:.2f} bits."
)
COLLAPSED = "The posterior has collapsed: the latent carries next to nothing, at a KL of {kl_bits:.3f} bits."
AUTOENCODER = (
    "The model has become an autoencoder: the latent carries the text (ce {ce:.2f} nats with the encoder, "
    "{prior_ce:.2f} without), so samples will fall apart."
)


def diagnose(metrics: Mapping[str, Any]) -> str | None:
    """The template of the warning that the metrics of a model with a latent call for, if any."""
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


def scored_text(metrics: Mapping[str, Any]) -> tuple:
    """What tells a validation's windows from those of the same run with another `train.val_tokens`."""
    return metrics.get("scored_tokens"), metrics.get("scored_bytes")


class Course:
    """How a run has gone, from the lines of its metrics.jsonl. Its size does not depend on their number."""

    def __init__(self, vocab_size: float = math.inf, lines: Iterable[Mapping[str, Any]] = ()) -> None:
        self.guess = math.log(vocab_size)  # the loss of a uniform guess
        self.first: float | None = None  # training loss
        self.peak, self.steps, self.wild_steps = (0.0, 0), 0, 0
        self.recent: deque[float] = deque(maxlen=RECENT)
        # Validations: the held-out metrics, with `step` and the recent training loss as `train`.
        self.best: dict[str, float] = {}
        self.last: dict[str, Any] = {}
        for line in lines:
            self.add(line)

    def add(self, line: Mapping[str, Any]) -> None:
        if _is_finite(ce := line.get("train/ce")):
            self.first = first = ce if self.first is None else self.first
            self.peak, self.steps = max(self.peak, (ce, line["step"])), self.steps + 1
            self.wild_steps += ce > WILD * max(self.guess, first)
            self.recent.append(ce)
        if "val/nll" in line:
            found = {k.removeprefix("val/"): v for k, v in line.items() if k.startswith("val/")}
            found = {name: value for name, value in found.items() if _is_finite(value)}
            recent = list(self.recent)[-max(3, self.steps // 5) :]
            train = fmean(recent) if recent else math.nan  # which no comparison passes
            self.last = (
                {"ce": found["nll"], **found, "step": line["step"], "train": train} if "nll" in found else {}
            )
            if self.last and scored_text(self.last) != scored_text(self.best):
                self.best = {}
            if self.last and self.last["nll"] < self.best.get("nll", math.inf):
                self.best = self.last

    def setback(self) -> str | None:
        """If the last validation is clearly worse than the best."""
        if not self._rise():
            return None
        best, last = self.best, self.last
        return (
            f"The last validation is clearly worse than the best: nll {last['nll']:.3f}, "
            f"against {best['nll']:.3f} at step {best['step']:,}."
        )

    def warnings(self, settings: Mapping[str, Any], judge_latent: bool = True) -> dict[str, str]:
        """By their kinds. Unstable training explains all else, so it stands alone."""
        if fault := self._instability():
            return {"unstable": f"Training is unstable: {fault}.{_trying(_for_stability(settings))}"}
        found: dict[str, str] = {}
        if (
            settings.get("train.latent_delay")
            and self.last.get("step", 0) <= settings["train.latent_delay_steps"]
        ):
            return found  # Validation never delays the latent, so it does not yet show what training does.
        if fault := self._overfitting():
            cures = ["more training data", "a shorter run", "a higher optimizer.weight_decay"]
            found["overfit"] = f"The model overfits: {fault}.{_trying(cures)}"
        judged = (
            judge_latent
            and settings["model.latent_bits"]
            and {"prior_ce", "latent_gain", "kl_bits"} <= {*self.last}
        )
        if judged and (template := diagnose(self.last)):
            cures = (
                [f"a lower {_budget_key(settings)}"] if template == AUTOENCODER else self._for_use(settings)
            )
            found[template] = template.format(**self.last) + _trying(cures)
        return found

    def _rise(self) -> float:
        """The held-out loss's rise since the best validation, if it is clear.

        A growing KL raises `nll` alone, as it loosens the bound, and a shrinking one raises `ce` alone.
        """
        rise = min(self.last[name] - self.best[name] for name in ("nll", "ce")) if self.last else 0
        return rise if rise > CLEARLY_WORSE else 0

    def _instability(self) -> str | None:
        best, last = self.best, self.last
        if self.wild_steps >= max(2, WILD_SHARE * self.steps):
            loss, step = self.peak
            return (
                f"the cross-entropy reached {loss:,.1f} at step {step:,}, and guessing gives {self.guess:.1f}"
            )
        if last and self.first is not None and last["train"] > 2 * self.first + 1:  # as in a fine-tuning
            return f"the training cross-entropy rose from {self.first:.2f} to {last['train']:.2f}"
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

    def _for_use(self, settings: Mapping[str, Any]) -> list[str]:
        """The cures for a latent that is ignored or empty."""
        last, init, key = self.last, settings["model.latent_init"], _budget_key(settings)
        first, final = settings["model.free_bits"], settings.get("train.final_free_bits")
        budget = ramp(first, final, last["step"], settings["train.steps"])
        if last["kl_bits"] > budget + 2:  # The bits have saturated, and get no gradient.
            return [_lower_rate(settings)]
        if not settings[key]:
            return [f"a {key} above 0"]
        fast_adamw = settings.get("optimizer.name") == "adamw" and settings["optimizer.lr"] > 1e-3
        spans = settings.get("model.latent_span", 1) != 1  # they share their budget already
        overfits = self._overfitting() or last["ce"] - last["train"] > WIDE_GAP
        fitting = {
            "model.kl_floor=0 with a train.final_kl_floor": bool(settings.get("model.kl_floor")),
            "model.latent_residual=true": spans and not settings["model.latent_residual"],
            "model.latent_init=live": init == "plain",  # "gated" keeps what a pretrained decoder knows
            "optimizer=muon": fast_adamw,
            _lower_rate(settings): fast_adamw,
            f"a higher {key}": budget / 2 < last["kl_bits"] and budget < settings["model.latent_bits"],
            "model.free_bits_scope=sequence": settings["model.free_bits_scope"] == "token" and not spans,
            "more training data" if overfits else "more steps": True,
        }
        return [cure for cure, fits in fitting.items() if fits]


def non_finite_cure(settings: Mapping[str, Any], ever_finite: bool) -> str:
    """For a run whose loss or gradient is no longer finite."""
    if ever_finite:
        return f"Start again in another run_dir.{_trying(_for_stability(settings))}"
    fp32 = ", or try trainer.precision=fp32" * (settings.get("trainer.precision") == "bf16")
    return (
        f"No step was finite, so no learning rate is at fault: check the starting weights and the loss{fp32}."
    )


def _for_stability(settings: Mapping[str, Any]) -> list[str]:
    cures = [_lower_rate(settings)]
    if "optimizer.lr" in settings:  # and not an optimizer of the user's
        key = "optimizer.warmup" + "_steps" * (settings.get("optimizer.warmup_steps") is not None)
        cures += [f"an {key} above 0"] * (not settings[key])
        cures += ["optimizer.clip=1"] * (settings["optimizer.clip"] is None)
    return cures


def _lower_rate(settings: Mapping[str, Any]) -> str:
    names = ["lr", *["muon_lr"] * (settings.get("optimizer.name") == "muon")]
    names += ["latent_lr", "table_lr"] * bool(settings["model.latent_bits"])
    rates = [f"optimizer.{name} (now {lr:g})" for name in names if (lr := settings.get(f"optimizer.{name}"))]
    return f"a lower {' or '.join(rates) or 'learning rate'}"


def _budget_key(settings: Mapping[str, Any]) -> str:
    return "model.free_bits" if settings.get("train.final_free_bits") is None else "train.final_free_bits"


def _trying(cures: list[str]) -> str:
    return f" Try {', '.join(cures[:-1])}{', or ' * (len(cures) > 1)}{cures[-1]}."


def _is_finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
