"""The Free Transformer: a decoder that is conditioned, at mid-depth, on a discrete latent."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from freetf.errors import UserError
from freetf.model.cache import KVCache
from freetf.model.config import FreeTransformerConfig
from freetf.model.embedding import FEDEmbedding, tied_head_scale
from freetf.model.initialisation import initial_value
from freetf.model.latent import BinaryMapper, LatentTable, bit_kl
from freetf.model.layers import Block, Encoder, RMSNorm
from freetf.model.layout import Arrangement, repeat_rows
from freetf.model.losses import IGNORE, charged_positions, free_bits_kl, linear_cross_entropy
from freetf.model.precision import compute_dtype
from freetf.model.products import linear


@dataclass
class Output:
    """What a forward pass returns. With given codes the KL is zero and there are no bit logits."""

    codes: Tensor  # (B, T)
    kl: Tensor  # (B, T), nats; zero on padding
    bit_logits: Tensor | None = None  # (B, T, H)
    logits: Tensor | None = None  # (B, T, vocab); only without targets
    loss: Tensor | None = None  # the objective, in nats per scored target
    ce: Tensor | None = None  # (B, T), nats; zero where there is no target; has no gradient
    charged: Tensor | None = None  # (B, T), the positions whose KL counts


class FreeTransformer(nn.Module):
    """With `latent_bits=0`, a plain Llama decoder."""

    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__()
        self.config = c = config
        self.fuse_loss = False
        device = torch.get_default_device()
        with torch.device("meta"):
            self.embedding = (
                nn.Embedding.from_pretrained(torch.empty(c.vocab_size, c.d_model), freeze=False)
                if c.embedding_rank is None
                else FEDEmbedding(c.vocab_size, c.d_model, c.embedding_rank)
            )
            self.blocks = nn.ModuleList(
                Block(c, i, focused=i == c.injection_layer and c.latent_init != "plain")
                for i in range(c.n_layers)
            )
            self.norm = RMSNorm(c)
            self.head = None if c.tie_embeddings else nn.Linear(c.d_model, c.vocab_size, bias=False)
            if c.latent_bits:
                self.encoder = Encoder(c)
                self.mapper = BinaryMapper(c.latent_bits, c.d_model)
                self.table = LatentTable(c.latent_bits, c.latent_groups, c.d_model, c.latent_init == "gated")
        if device.type != "meta":
            self.to_empty(device=device).initialise(int(torch.randint(2**62, (), device="cpu")))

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
            free_bits: a budget to use in place of the config's.
        """
        self._check(tokens, targets, codes, cache, draws)
        mask = None if mask is None else mask.bool()
        x = self.embedding(tokens)
        x = x.to(compute_dtype(x))
        arrangement = Arrangement(self.config, x, mask, documents, cache)
        layout, bit_logits = arrangement.decoder(), None
        for index, block in enumerate(self.blocks):
            source = None
            if index == self.config.injection_layer:
                if codes is None:
                    features = self.encoder(x, arrangement.encoder())
                    bit_logits = repeat_rows(self.mapper.bit_logits(features), draws)
                    codes = self.mapper.draw(bit_logits, noise)
                if draws > 1:
                    x, layout = repeat_rows(x, draws), arrangement.decoder(draws)
                source = x + self.table(codes, bit_logits).to(x.dtype)
                if self.config.latent_residual:
                    x, source = source, None
            x = block(x, layout, source)

        kl = (
            x.new_zeros(x.shape[:2], dtype=torch.float32)
            if bit_logits is None
            else bit_kl(bit_logits).sum(-1)
        )
        kl = kl if mask is None else torch.where(repeat_rows(mask, draws), kl, 0)
        out = Output(torch.zeros_like(tokens) if codes is None else codes, kl, bit_logits)
        if targets is None:
            out.logits = linear(*self._head(x if last is None else x[:, -last:]))
            return out

        targets = repeat_rows(targets if mask is None else torch.where(mask, targets, IGNORE), draws)
        segments = repeat_rows(arrangement.segments, draws)
        total, out.ce = linear_cross_entropy(*self._head(x), targets, self.fuse_loss)
        out.charged = charged_positions(targets, segments)
        if bit_logits is not None:
            budget = self.config.free_bits if free_bits is None else free_bits
            total = total + free_bits_kl(kl, out.charged, segments, budget, self.config.free_bits_scope)
        out.loss = total / (targets != IGNORE).sum().clamp(min=1)
        return out

    @torch.no_grad()
    def initialise(self, seed: int, assign: Callable[[Tensor, Tensor], object] = Tensor.copy_) -> None:
        """Sets every parameter by `assign(parameter, whole value)`; a sharded model passes its own."""
        for name, parameter in self.named_parameters():
            assign(parameter, initial_value(self.config, name, parameter.shape, seed, parameter.device))

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def _head(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Features and a (vocab, width) matrix whose product is the logits."""
        x = self.norm(x)
        if self.head is not None:
            return x, self.head.weight
        if isinstance(self.embedding, FEDEmbedding):
            scale = tied_head_scale(self.embedding.d_model, self.embedding.k)
            return x @ self.embedding.B.weight * scale, self.embedding.A.weight
        return x, self.embedding.weight

    def _check(
        self, tokens: Tensor, targets: Tensor | None, codes: Tensor | None, cache: KVCache | None, draws: int
    ) -> None:
        if tokens.ndim != 2 or tokens.numel() == 0:
            raise UserError(f"tokens must be (batch, length) and not empty, not {tuple(tokens.shape)}")
        rows, length = tokens.shape
        # A cache counts padding too, so there the caller watches each row's length.
        if cache is None and length > self.config.max_seq_len:
            raise UserError(f"{length} tokens exceed max_seq_len ({self.config.max_seq_len}): pass fewer")
        if targets is not None and targets.shape != tokens.shape:
            raise UserError(
                f"targets must have the tokens' shape {(rows, length)}, not {tuple(targets.shape)}"
            )
        if draws > 1 and not self.config.latent_bits:
            raise UserError("a model with latent_bits=0 has nothing to draw: pass draws=1")
        if codes is not None and codes.shape != (rows * draws, length):
            raise UserError(f"codes must have the shape {(rows * draws, length)}, not {tuple(codes.shape)}")
        if codes is None and self.config.latent_bits and cache is not None and cache.length:
            raise UserError("the encoder cannot see cached positions: pass codes to continue from a cache")
