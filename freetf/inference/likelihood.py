"""The metrics of held-out text: the ELBO, tighter bounds on the likelihood, and the use of the latent."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from freetf.data.windows import Windows
from freetf.distributed import on_every_rank, rank_and_size
from freetf.inference.batches import model_inputs, prior_inputs, require_memory, sample_noise
from freetf.inference.diagnostics import mean_distance, redraw_one_latent
from freetf.inference.particles import particle_filter
from freetf.model.latent import IGNORE, bit_kl
from freetf.model.modes import Trial
from freetf.model.positions import find_segments
from freetf.model.transformer import FreeTransformer, Output

HEADLINE = ("nll", "bits_per_byte", "ce", "kl_bits", "prior_ce", "latent_gain")
LIVE_BIT = 0.005  # bits of information per latent, from which a bit counts as live
LN2 = math.log(2)

Metrics = dict[str, Any]


@dataclass
class WindowScorer:
    """A scorer of windows of held-out text.

    A window's noise depends on the seed and its index alone, so no metric depends on the batch size or the
    number of ranks.
    """

    model: FreeTransformer
    batch_size: int = 8
    seed: int = 0
    samples: int = 0  # posterior draws for the importance-weighted bound; 0: none
    on_batch: Callable[[int], object] = lambda windows: None  # is told how many were just scored
    reach: bool = False  # costs one more forward pass
    particles: int = 0  # of the particle filter; 0: none

    def metrics(self, sources: Mapping[str, Windows], weights: Mapping[str, float]) -> Metrics:
        """Metrics in nats per scored token, unless named otherwise. Sources count by their weights.

        Under torch.distributed every rank must call this, with a whole model of its own.
        """
        rank, ranks = rank_and_size()
        scored = {
            (name, weights[name]): list(self.score_windows(windows, range(rank, len(windows), ranks)))
            for name, windows in sources.items()
        }
        return gather_and_summarise(scored)

    @torch.no_grad()
    def score_windows(self, windows: Windows, indices: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        """The sums of `score` for each batch of these windows, on the CPU and with their `index`."""
        for start in range(0, len(indices), self.batch_size):
            batch = indices[start : start + self.batch_size]
            sums = self.score(windows.batch(batch), batch) | {"index": torch.tensor(batch)}
            yield {name: value.cpu() for name, value in sums.items()}
            self.on_batch(len(batch))

    def score(self, batch: Mapping[str, Any], indices: Sequence[int]) -> dict[str, Tensor]:
        """Each quantity's sum in each row, (B,) or (B, H), for the windows with these indices."""
        model, config = self.model, self.model.config
        bits = config.latent_bits if config.has_encoder else 0  # with no encoder, nothing is drawn
        require_memory(model, read=batch["tokens"].numel() * max(1, config.n_codes))
        inputs = model_inputs(batch, model.device)

        def noise(stream: str) -> Tensor:
            return sample_noise(self.seed, stream, indices, batch["tokens"].shape[1], bits).to(model.device)

        # One noise for both, so that a bit which the encoder leaves to chance gives no gain by luck.
        shared = noise("posterior 0")
        out = model(**inputs, noise=shared)
        ce, kl = _total(out.ce), _total(out.kl * out.charged)
        if config.has_modes:
            prior_ce = _total(out.code_ce) @ model.modes.log_prior().exp()
        else:
            prior_ce = _total(model(**inputs, **prior_inputs(config, shared)).ce) if bits else ce
        sums = {
            "targets": (inputs["targets"] != IGNORE).sum(1),
            "nll": ce + kl,
            "ce": ce,
            "kl_bits": kl / LN2,
            "prior_ce": prior_ce,
            "latent_gain": prior_ce - ce,
        }
        if "n_bytes" in batch:
            sums["bytes"] = batch["n_bytes"].to(model.device)
        if self.samples:
            sums["iw_nll"] = self._importance_weighted(inputs, noise) if bits else ce + kl
        if self.particles:
            filtered = partial(particle_filter, particles=self.particles, seed=self.seed, indices=indices)
            text = {name: x for name, x in inputs.items() if name not in ("noise", "budgeted")}
            sums["pf_nll"] = _total(filtered(model, **text)) if bits else ce + kl
        if config.has_modes:
            sums |= _code_sums(out, inputs)
        if bits:
            charged = out.charged.unsqueeze(-1)
            sums["positions"] = out.charged.sum(1)
            sums["over_budget"] = (out.charged & (out.kl > config.free_bits * LN2)).sum(1)
            sums["bit_kl"] = _total(out.distributions.bit_kl() * charged)
            if out.distributions.prior is None:  # a learned prior has already taken up a bit's lean
                sums["bit_on"] = _total(torch.sigmoid(out.bit_logits) * charged)
        if bits and self.reach:
            trials = sample_noise(self.seed, "reach 0", indices, batch["tokens"].shape[1], bits + 1)
            sums["rise"], sums["rise_targets"] = redraw_one_latent(
                model, inputs, out, trials.to(model.device)
            )
        return sums

    def _importance_weighted(self, inputs: dict[str, Any], noise: Callable[[str], Tensor]) -> Tensor:
        """-log of the mean over draws of p(x, z) / q(z | x), for each row."""
        rows = len(inputs["tokens"])
        log_weights = []
        # Draws share the first half of the model, so several go into one pass.
        for draws in torch.arange(self.samples).split(4 * self.batch_size // rows):
            require_memory(self.model, read=inputs["tokens"].numel() * len(draws))
            stacked = torch.stack([noise(f"posterior {draw}") for draw in draws.tolist()], 1)
            out = self.model(**inputs, noise=stacked.flatten(0, 1), draws=len(draws))
            log_weights.append(_log_weight(out).view(rows, -1))
        return math.log(self.samples) - torch.cat(log_weights, 1).logsumexp(1)


def _code_sums(out: Output, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Sums over each row's examples: their number, their posteriors (B, K), and those posteriors' entropy."""
    assert out.code_ce is not None and out.code_probs is not None and out.charged is not None
    segments = find_segments(inputs.get("mask"), inputs.get("documents"))
    weight, probs = Trial.of(out.code_ce, out.charged, segments).weight, out.code_probs.double()
    return {
        "examples": _total(weight).squeeze(1).round(),
        "code_share": _total(probs * weight),
        "code_entropy": _total(torch.special.entr(probs) * weight).sum(1),
    }


def _log_weight(out: Output) -> Tensor:
    """log p(x, z) / q(z | x) for each row, (B,)."""
    assert out.distributions is not None and out.charged is not None and out.ce is not None
    return -_total(out.ce) - _total(out.distributions.log_ratio(out.codes) * out.charged)


def _total(values: Tensor) -> Tensor:
    return values.sum(1, dtype=torch.float64)


def gather_and_summarise(scored: Mapping[tuple[str, float], list[dict[str, Tensor]]]) -> Metrics:
    """The metrics of all ranks' results of `score`, which are listed by their source's name and weight.

    Each also has the `index` of its windows, with -1 for a row that only filled a batch.
    """
    shares = on_every_rank(lambda: dict(scored))
    sums, weights = {}, dict(source for share in shares for source in share)
    for name, weight in weights.items():
        parts = [part for share in shares for part in share.get((name, weight), [])]
        index, order = torch.cat([part["index"] for part in parts]).sort()
        sums[name] = {key: torch.cat([p[key] for p in parts])[order[index >= 0]].double() for key in parts[0]}
    return summarise(sums, {name: weight / math.fsum(weights.values()) for name, weight in weights.items()})


def summarise(sums: Mapping[str, dict[str, Tensor]], weights: Mapping[str, float]) -> Metrics:
    """The metrics of the windows' sums, which `score` gave for each source."""
    result = _weighted_metrics([(weights[name], sums[name]) for name in sums])
    if len(sums) > 1:
        result["sources"] = {name: _weighted_metrics([(1.0, sums[name])]) for name in sums}
    return result


def _weighted_metrics(sources: list[tuple[float, dict[str, Tensor]]]) -> Metrics:
    """The metrics of a mixture of sources, each with its weight."""

    def mean(name: str, per: str = "targets") -> Tensor:
        return sum((w * s[name].sum(0) / s[per].sum() for w, s in sources), torch.zeros(()))

    def error(name: str, per: str = "targets") -> float | None:
        """Standard error of the ratio, with windows as the independent units."""
        variance = 0.0
        for weight, s in sources:
            if (n := len(s[per])) < 2:
                return None
            residuals = s[name] - s[per] * s[name].sum() / s[per].sum()
            variance += float(weight**2 * residuals.square().sum() * n / (n - 1) / s[per].sum() ** 2)
        return math.sqrt(variance)

    present = sources[0][1]
    names = [name for name in (*HEADLINE, "iw_nll", "pf_nll") if name in present]
    result: Metrics = {name: float(mean(name)) for name in names}
    errors = {name: error(name) for name in names}
    if "bytes" in present:  # ids alone do not tell how much text they stand for
        for name, in_bits in (("nll", "bits_per_byte"), ("pf_nll", "pf_bits_per_byte")):
            if name in present:
                result[in_bits] = float(mean(name) / mean("bytes")) / LN2
                errors[in_bits] = (per_byte := error(name, "bytes")) and per_byte / LN2
        result["scored_bytes"] = sum(int(s["bytes"].sum()) for _, s in sources)
    if "bit_kl" in present:
        per_bit = information = mean("bit_kl", "positions") / LN2
        if "bit_on" in present:  # A bit that always leans one way has a KL, but tells the decoder nothing.
            information = per_bit - bit_kl(torch.logit(mean("bit_on", "positions"), 1e-12)) / LN2
        result["kl_per_bit"] = per_bit.tolist()
        result["live_bits"] = int((information > LIVE_BIT).sum())
        result["over_budget"] = float(mean("over_budget", "positions"))
    if "code_share" in present:  # the bits are the mutual information of an example and its code
        shares = mean("code_share", "examples")
        information = torch.special.entr(shares).sum() - mean("code_entropy", "examples")
        result["code_share"], result["code_bits"] = shares.tolist(), float(information.clamp(min=0)) / LN2
        result["scored_examples"] = sum(int(s["examples"].sum()) for _, s in sources)
    if "rise" in present:
        result["reach"] = mean_distance(mean("rise") / mean("rise_targets"))
    result["scored_tokens"] = sum(int(s["targets"].sum()) for _, s in sources)
    return result | {"stderr": errors}
