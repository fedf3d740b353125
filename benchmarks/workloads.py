"""The models and batches that are measured on a GPU.

They repeat the recipes' sizes, because reading a preset would need Hydra. A test keeps the two equal.
"""

from dataclasses import dataclass, replace

from freetf.model.config import FreeTransformerConfig


@dataclass(frozen=True)
class Workload:
    config: FreeTransformerConfig
    rows: int  # sequences in a step
    micro_rows: int  # the most in one pass
    recipe: str | None = None  # the experiment= whose model and micro-batch these are

    @property
    def baseline(self) -> "Workload":
        return replace(self, config=replace(self.config, latent_bits=0))

    @property
    def modes(self) -> "Workload":
        return replace(self, config=self.config.overridden({"latent_posterior": "exact"}))


WORKLOADS = {
    "124M": Workload(
        FreeTransformerConfig(
            vocab_size=50304, d_model=768, n_layers=12, n_heads=12, d_ff=2048, max_seq_len=1024,
            tie_embeddings=True, latent_groups=2,
        ),
        rows=128, micro_rows=32, recipe="fineweb_124m",
    ),
    "1.5B": Workload(
        FreeTransformerConfig(
            vocab_size=131072, d_model=1536, n_layers=28, n_heads=12, n_kv_heads=2, d_ff=8960,
            max_seq_len=2048, tie_embeddings=True, qkv_bias=True, norm_eps=1e-6, rope_theta=1e6,
            latent_init="plain",
        ),
        rows=16, micro_rows=4, recipe="paper_1_5b",  # one GPU's share of the recipe's step, on the paper's 32
    ),
    "toy": Workload(
        FreeTransformerConfig(
            vocab_size=320, d_model=64, n_layers=2, n_heads=4, n_kv_heads=2, d_ff=128, max_seq_len=48,
            tie_embeddings=True, latent_groups=4,
        ),
        rows=4, micro_rows=2,
    ),
}  # fmt: skip
