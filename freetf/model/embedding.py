"""The token embedding: a full table, or two factors."""

import math

from torch import Tensor, nn

from freetf.model.config import FreeTransformerConfig
from freetf.model.initialisation import FACTOR_BOUND, GAIN, VECTOR_RMS, generator, normal


class FEDEmbedding(nn.Module):
    """A vocab_size x d_model table stored as A (vocab_size x k) times B (k to d_model)."""

    def __init__(self, vocab_size: int, d_model: int, k: int = 256, padding_idx: int | None = None) -> None:
        super().__init__()
        if min(vocab_size, d_model, k) <= 0:
            raise ValueError(f"vocab_size, d_model and k must be positive, not {vocab_size}, {d_model}, {k}")
        if padding_idx is not None and not -vocab_size <= padding_idx < vocab_size:
            raise ValueError(f"padding_idx ({padding_idx}) must be below vocab_size ({vocab_size})")
        self.vocab_size, self.d_model, self.k = vocab_size, d_model, k
        self.scale = math.sqrt(d_model)
        self.A = nn.Embedding(vocab_size, k, padding_idx=padding_idx)
        self.B = nn.Linear(k, d_model, bias=False)
        nn.init.uniform_(self.A.weight, -FACTOR_BOUND, FACTOR_BOUND)
        nn.init.uniform_(self.B.weight, -FACTOR_BOUND, FACTOR_BOUND)
        if padding_idx is not None:
            nn.init.zeros_(self.A.weight[padding_idx])

    def forward(self, ids: Tensor) -> Tensor:
        """Ids of any shape (...) to vectors (..., d_model)."""
        return self.B(self.A(ids)) * self.scale

    def get_embedding_matrix(self) -> Tensor:
        """The (vocab_size, d_model) table that `forward` looks up."""
        return self.B(self.A.weight) * self.scale


def token_embedding(config: FreeTransformerConfig) -> nn.Embedding | FEDEmbedding:
    """The model's embedding: a full table, or with `embedding_rank` two factors."""
    c = config
    if c.embedding_rank is None:
        std = GAIN / math.sqrt(c.d_model) if c.tie_embeddings else VECTOR_RMS
        return nn.Embedding.from_pretrained(
            normal("embedding.weight", std, c.vocab_size, c.d_model), freeze=False
        )
    embedding = FEDEmbedding(c.vocab_size, c.d_model, c.embedding_rank)
    for name, factor in embedding.named_parameters("embedding"):
        nn.init.uniform_(factor, -FACTOR_BOUND, FACTOR_BOUND, generator(name))
    return embedding


def initial_rms(d_model: int, k: int) -> float:
    """RMS of a fresh FEDEmbedding's output."""
    return math.sqrt(d_model * k) * FACTOR_BOUND**2 / 3


def tied_head_scale(d_model: int, k: int) -> float:
    """Factor on the logits of a head tied to the two factors. Stored weights rely on this formula.

    At first the stream is mostly the token's own embedding, so that token's unscaled logit is about
    sqrt(d_model) * initial_rms: 55 at d_model 4,096. Holding it to 2.5 keeps the first loss near ln(vocab).
    """
    return min(1.0, 2.5 / (math.sqrt(d_model) * initial_rms(d_model, k)))
