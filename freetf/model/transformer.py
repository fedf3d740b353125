"""The Free Transformer: a decoder that is conditioned, at mid-depth, on a discrete latent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from freetf.errors import UserError
from freetf.model import ops
from freetf.model.cache import KVCache
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import (
    IGNORE,
    BitDistributions,
    LatentTable,
    LearnedPrior,
    binary_mapper,
    charged_positions,
    kl_penalty,
)
from freetf.model.layers import (
    Adapter,
    Block,
    Encoder,
    Linear,
    RMSNorm,
    tied_head_scale,
    token_embedding,
    weight_of,
)
from freetf.model.modes import Modes, Trial
from freetf.model.positions import AttentionContext, Positions, Spans, longest_segment, repeat_rows
from freetf.model.precision import compute_dtype, widen
from freetf.model.rng import Rebuildable, build, model_seed, rebuild, unsharded_class

Source = Literal["encoder", "prompt", "prior"]


@dataclass
class Output:
    """The result of a forward pass. With given codes the KL is zero, and there are no bit logits."""

    codes: Tensor  # (B, T)
    kl: Tensor  # (B, T), nats; zero on padding
    bit_logits: Tensor | None = None  # (B, T, H)
    logits: Tensor | None = None  # (B, T, vocab); only without targets
    loss: Tensor | None = None  # the objective, in nats per scored target
    ce: Tensor | None = None  # (B, T), nats; zero where there is no target; has no gradient
    charged: Tensor | None = None  # (B, T), the positions whose KL counts
    distributions: BitDistributions | None = None  # the posterior that gave the codes, and the prior
    # With modes and targets, but no given codes. `ce` is then the posterior's mean, and ce + kl is exact.
    code_ce: Tensor | None = None  # (B, T, K), each code's cross-entropy
    code_probs: Tensor | None = None  # (B, T, K), the posterior of the position's example
    code_sums: Tensor | None = None  # for `Modes.update`
    stream: Tensor | None = None  # (B, T, d), the last block's output; only without targets


class FreeTransformer(Rebuildable):
    """A Llama decoder with a latent at mid-depth; with `latent_bits=0`, the plain decoder.

    A subclass may set `block_class` for the decoder's blocks; the encoder's is always a `Block`.
    """

    block_class: Callable[[FreeTransformerConfig, int], Block] = Block

    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__()
        self.config = c = config
        self.fuse_loss = False
        seed = model_seed()
        self.embedding = build(seed, "embedding", token_embedding, c)
        self.blocks = nn.ModuleList(
            build(seed, f"blocks.{i}", self.block_class, c, i) for i in range(c.n_layers)
        )
        self.norm = build(seed, "norm", RMSNorm, c)
        self.head = (
            None if c.tie_embeddings else build(seed, "head", Linear, "head", c.d_model, c.vocab_size, False)
        )
        if c.has_modes:
            self.modes = build(seed, "modes", Modes, c)
        if c.has_encoder:
            self.encoder = build(seed, "encoder", Encoder, c)
            self.mapper = build(seed, "mapper", binary_mapper, c)
            self.table = build(seed, "table", LatentTable, c)
            self.prior = build(seed, "prior", LearnedPrior, c) if c.latent_prior == "learned" else None

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        *,
        codes: Tensor | None = None,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        noise: Tensor | None = None,
        cache: KVCache | None = None,
        draws: int = 1,
        last: int | None = None,
        free_bits: float | None = None,
        budgeted: Tensor | None = None,
        z_loss: float = 0.0,
        draw_from: Source = "encoder",
        kl_floor: float | None = None,
        delay: int = 0,
        strength: float = 1.0,
        embedded: Tensor | None = None,
    ) -> Output:
        """Runs tokens (B, T) through the model.

        Args:
            targets: (B, T), already shifted, -100 for none. Gives a loss in place of logits.
            codes: (B, T) latents to use. The encoder does not run, and the model is strictly causal.
            mask: (B, T), false on padding.
            documents: (B, T) document numbers; no attention crosses from one to another.
            noise: (B, T, H) uniform numbers that decide the bits. By default torch's generator does.
            cache: holds earlier positions, and receives these.
            draws: latent sequences per row, which share the first half's work. `codes`, `noise` and
                the outputs then have B * draws rows, with a row's draws side by side.
            last: compute logits for only so many final positions.
            free_bits, kl_floor: to use in place of the config's.
            budgeted: (B, T), the positions that get free bits. By default those with a target do.
            z_loss: the weight of the logits' squared log-sum-exp, which `loss` has and `ce` has not.
            draw_from: where latents come from, without `codes`. "prior" runs no encoder. "prompt" is for
                a text that goes on: the encoder, but the prior for a last span that is unfinished.
            delay: so many positions at the start of each span do not get its latent.
            strength: with modes, scales each code's distance from the mean of the codes.
            embedded: (B, T, d) vectors to use in place of the tokens' own.
        """
        c, mask = self.config, None if mask is None else mask.bool()
        self._check(tokens, targets, codes, cache, draws, draw_from, mask, documents)
        if targets is not None and mask is not None:
            targets = torch.where(mask, targets, IGNORE)
        x = self.embed(tokens) if embedded is None else embedded.to(compute_dtype(embedded))
        positions = Positions(c, x, mask, documents, cache)
        context, bits, bit_logits = positions.decoder(), None, None
        x = self.first_half(x, context)
        if c.has_modes and codes is None and targets is not None and draw_from != "prior":
            return self._best_codes(x, positions, targets, z_loss, strength)
        if c.latent_bits:
            if codes is None and c.has_modes:
                codes = self._prior_modes(positions, noise, draws)
            elif codes is None:  # the encoder gives each bit a logit, and the binary mapper draws the bits
                bits = self.distributions(x, positions, draw_from).repeat(draws)
                bit_logits = bits.posterior
                codes = self.mapper.draw(bit_logits, noise)
                if bits.spans is not None:
                    codes = bits.spans.hold(codes, None if cache is None else cache.codes)
            if cache is not None and positions.spans is not None:
                cache.keep_codes(codes)
            if draws > 1:
                x, context = repeat_rows(x, draws), positions.decoder(draws)
            x = self.second_half(x, codes, context, bit_logits, positions.spans, delay, strength)

        kl = x.new_zeros(x.shape[:2], dtype=torch.float32) if bits is None else bits.kl()
        kl = kl if mask is None else torch.where(repeat_rows(mask, draws), kl, 0)
        out = Output(torch.zeros_like(tokens) if codes is None else codes, kl, bit_logits, distributions=bits)
        if targets is None:
            out.stream, out.logits = x, ops.linear(*self.head_factors(x if last is None else x[:, -last:]))
            return out

        targets = repeat_rows(targets, draws)
        segments = repeat_rows(positions.segments, draws)
        total, out.ce = ops.linear_cross_entropy(*self.head_factors(x), targets, self.fuse_loss, z_loss)
        out.charged = charged_positions(targets, segments)
        if bits is not None:
            budgeted = targets != IGNORE if budgeted is None else repeat_rows(budgeted, draws)
            total = total + kl_penalty(bits, c, out.charged, segments, free_bits, budgeted, kl_floor)
        out.loss = total / (targets != IGNORE).sum().clamp(min=1)
        return out

    def embed(self, tokens: Tensor) -> Tensor:
        """Tokens (B, T) to vectors (B, T, d), in the type that the blocks compute in."""
        x = self.embedding(tokens)
        return x.to(compute_dtype(x))

    def first_half(self, x: Tensor, context: AttentionContext) -> Tensor:
        """The blocks before the latent, on x (B, T, d). For a plain decoder, that is all of them."""
        for block in islice(self.blocks, self.config.injection_layer):
            x = block(x, context, None)
        return x

    def distributions(self, x: Tensor, positions: Positions, source: Source = "encoder") -> BitDistributions:
        """The distribution to draw the latents from, and the prior, for the first half's output (B, T, d)."""
        spans, prior = positions.spans, None if self.prior is None else self.prior(x)
        if prior is not None and spans is not None:
            prior = spans.from_start(prior)  # later ones have seen tokens that the latent helps to choose
        if source == "encoder" or (source == "prompt" and spans is None):
            return BitDistributions(self.bit_logits(x, positions), prior, spans)
        logits = widen(x.new_zeros(*x.shape[:2], self.config.latent_bits)) if prior is None else prior
        if source == "prompt" and spans is not None and self.config.latent_span:
            unfinished = spans.unfinished(self.config.latent_span).unsqueeze(2)
            logits = torch.where(unfinished, logits, self.bit_logits(x, positions))
        return BitDistributions(logits, prior, spans)

    def bit_logits(self, x: Tensor, positions: Positions) -> Tensor:
        """The encoder's logits (B, T, H) for the first half's output. A span's positions pool theirs."""
        features, spans = self.encoder(x, positions.encoder()), positions.spans
        if spans is None:
            return self.mapper.bit_logits(features)
        return spans.pool(self.mapper.bit_logits(spans.turn(features)))

    def second_half(
        self,
        x: Tensor,
        codes: Tensor,
        context: AttentionContext,
        bit_logits: Tensor | None = None,
        spans: Spans | None = None,
        delay: int = 0,
        strength: float = 1.0,
    ) -> Tensor:
        """Injects the codes (B, T) and runs the other blocks. Given `bit_logits`, those get a gradient."""
        if self.config.has_modes:
            rows = self.modes(codes, strength)
        else:
            rows = self.table(codes, bit_logits)
            if spans is not None:
                spans = spans.repeat(len(rows) // len(spans.starts))
                rows = spans.turn(rows * (spans.offsets >= delay).unsqueeze(2) if delay else rows)
        source = x + rows.to(x.dtype)
        if self.config.latent_residual or self.config.has_modes:
            x, source = source, None
        for block in islice(self.blocks, self.config.injection_layer, None):
            x, source = block(x, context, source), None
        return x

    def _best_codes(
        self, x: Tensor, positions: Positions, targets: Tensor, z_loss: float, strength: float
    ) -> Output:
        """Tries every mode on the first half's output. The loss is that of each example's chosen one."""
        k, scored = self.config.n_codes, targets != IGNORE

        def score(codes: Tensor) -> tuple[Tensor, Tensor]:
            draws = len(codes) // len(x)
            y = self.second_half(repeat_rows(x, draws), codes, positions.decoder(draws), strength=strength)
            wanted = repeat_rows(targets, draws)
            return ops.linear_cross_entropy(*self.head_factors(y), wanted, self.fuse_loss, z_loss)

        with torch.no_grad():
            _, ce = score(torch.arange(k, device=x.device).repeat(len(x)).unsqueeze(1).expand(-1, x.shape[1]))
        torch.clear_autocast_cache()  # its copies of the weights would pass no gradient on
        trial = Trial.of(ce.unflatten(0, (-1, k)).mT, scored, positions.segments)
        probs, kl = self.modes.posterior(trial)
        codes = self.modes.choose(trial) if self.training else probs.argmax(2)
        total = score(codes)[0] if torch.is_grad_enabled() else trial.ce.gather(2, codes.unsqueeze(2)).sum()
        return Output(
            codes,
            kl=(kl * trial.weight.squeeze(2)).to(ce),
            loss=total / scored.sum().clamp(min=1),
            ce=(probs * trial.ce).sum(2).to(ce),
            charged=scored,
            code_ce=trial.ce,
            code_probs=probs.to(ce),
            code_sums=self.modes.sums(trial, codes, x),
        )

    def _prior_modes(self, positions: Positions, noise: Tensor | None, draws: int) -> Tensor:
        """A mode (B * draws, T) from the prior for each example. One begun in the cache keeps its own."""
        assert positions.spans is not None
        spans, cache = positions.spans.repeat(draws), positions.cache
        uniform = torch.rand(spans.starts.shape, device=self.device) if noise is None else noise[..., 0]
        return spans.hold(self.modes.draw(uniform), None if cache is None else cache.codes)

    def head_factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Features and a (vocab, width) matrix whose product is the logits."""
        x = self.norm(x)
        if self.head is not None:
            return x, weight_of(self.head)
        embedding: Any = self.embedding
        if hasattr(embedding, "A"):  # a FEDEmbedding, which peft may have wrapped
            scale = tied_head_scale(embedding.d_model, embedding.k)
            return x @ weight_of(embedding.B) * scale, weight_of(embedding.A)
        return x, weight_of(embedding)

    @torch.no_grad()
    def initialise(self, seed: int, assign: Callable[[Tensor, Tensor], object] = Tensor.copy_) -> None:
        """Gives every parameter and buffer the value that `__init__` gives it, as a function of `seed`.

        Each is set by `assign(target, whole value)`; a sharded model passes its own. The values come from
        building the model again, a block at a time. A subclass with an `__init__` of its own may change
        any part, so it is built whole, in the host's memory.
        """
        targets = _tensors(self, "")
        for prefix, twin in self._twins(seed):
            for name, value in _tensors(twin, prefix).items():
                if name in targets and value is not targets[name] and value.shape == targets[name].shape:
                    assign(targets.pop(name), value)
        if targets:
            raise UserError(
                f"{next(iter(targets))} has no initial value, since no `__init__` made it: "
                "create it in the `__init__` of a Block or FreeTransformer subclass."
            )

    def _twins(self, seed: int) -> Iterator[tuple[str, nn.Module]]:
        """Freshly built parts of this model, each with its name here."""
        for name, part in self.named_modules():
            if isinstance(part, Adapter):  # added after `__init__`
                yield name, rebuild(part, seed, name, self.device)
        parts = dict(self.named_children()) | {f"blocks.{i}": block for i, block in enumerate(self.blocks)}
        parts = {name: part for name, part in parts.items() if hasattr(part, "_rebuild")}
        if type(self).__init__ is FreeTransformer.__init__:
            yield from ((name, rebuild(part, seed, name, self.device)) for name, part in parts.items())
            return
        whole = rebuild(self, seed, "", "cpu")
        built = {
            name: unsharded_class(module) for name, module in whole.named_modules(remove_duplicate=False)
        }
        for name, part in parts.items():
            if unsharded_class(part) is not built.get(name):  # it was put in by hand afterwards
                whole.set_submodule(name, rebuild(part, seed, name, "cpu"))
        yield "", whole

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def _check(
        self,
        tokens: Tensor,
        targets: Tensor | None,
        codes: Tensor | None,
        cache: KVCache | None,
        draws: int,
        source: Source = "encoder",
        mask: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> None:
        """Refuses arguments of `forward` that do not fit each other or the model."""
        if source not in get_args(Source):
            raise UserError(f"draw_from must be encoder, prompt or prior, not {source!r}")
        if tokens.ndim != 2 or tokens.numel() == 0:
            raise UserError(f"tokens must be (batch, length) and not empty, not {tuple(tokens.shape)}")
        rows, length = tokens.shape
        # A cache counts padding too, so there the caller watches each row's length.
        limit = self.config.max_seq_len
        if cache is None and length > limit and (longest := longest_segment(tokens, mask, documents)) > limit:
            raise UserError(f"{longest} tokens exceed max_seq_len ({limit}): pass fewer")
        if targets is not None and targets.shape != tokens.shape:
            raise UserError(
                f"targets must have the tokens' shape {(rows, length)}, not {tuple(targets.shape)}"
            )
        if draws > 1 and not self.config.latent_bits:
            raise UserError("a model with latent_bits=0 has nothing to draw: pass draws=1")
        tries_modes = self.config.has_modes and codes is None and targets is not None and source != "prior"
        if tries_modes and (draws > 1 or cache is not None):
            raise UserError("with targets, every mode is tried: pass no draws and no cache, or pass codes")
        if codes is not None and (not isinstance(codes, Tensor) or codes.is_floating_point()):
            raise UserError("codes must be a tensor of integers: pass torch.as_tensor(codes).long()")
        if codes is not None and codes.shape != (rows * draws, length):
            raise UserError(f"codes must have the shape {(rows * draws, length)}, not {tuple(codes.shape)}")
        if codes is None and source != "prior" and self.config.has_encoder and cache and cache.length:
            raise UserError(
                'the encoder cannot see cached positions: pass codes or draw_from="prior" to go on'
            )


def is_latent(name: str) -> bool:
    """Whether the parameter is one of those that the latent adds to the decoder."""
    return name.startswith(("encoder.", "mapper.", "table.", "prior.", "modes.")) or name.endswith("_focus")


def _tensors(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """The module's parameters and buffers by name, tied ones under each of their names."""
    parameters = module.named_parameters(prefix, remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(prefix, remove_duplicate=False)])
