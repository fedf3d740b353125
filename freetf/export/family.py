"""Which stock architecture holds a model exactly, and the refusal of a model that none holds."""

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig


def find_family(config: FreeTransformerConfig) -> str:
    """transformers' `model_type` for the decoder: that of its base model, or else the plainest that fits."""
    if config.qk_norm:
        return "qwen3"
    if config.nope_layers:
        return "smollm3"
    fits = {
        "smollm3": True,
        "mistral": not (config.qkv_bias or config.out_bias or config.mlp_bias),
        "qwen2": config.qkv_bias and not (config.out_bias or config.mlp_bias),
    }
    family = (config.base_model or {}).get("family", "llama")
    return family if fits.get(family) else "llama"


def require_exportable(config: FreeTransformerConfig, format: str, code: int | None) -> None:
    """Refuses a model that the format cannot hold exactly."""
    if config.has_encoder:
        where = "at every position" if config.latent_span == 1 else "for each span"
        raise UserError(
            f"this model draws a latent {where} and reads a prompt with its encoder, which no stock decoder "
            "does. Open it in transformers with `import freetf.hf`, or train one that can be exported: with "
            "experiment=modes, or the baseline with model.latent_bits=0."
        )
    if config.qk_norm and (config.nope_layers or config.mlp_bias):
        other = "nope_layers" if config.nope_layers else "mlp_bias"
        raise UserError(f"no stock decoder has both qk_norm and {other}: open the model with freetf.hf.")
    if format != "transformers" or not config.has_modes:
        return
    if config.qk_norm and config.injection_layer:
        raise UserError(
            "transformers' Qwen3 has no feed-forward bias, which would hold the code: use --format gguf."
        )
    if code is None:
        raise UserError(
            f"a model of transformers holds one of this model's codes: give --code, from 0 to "
            f"{config.n_codes - 1}. `freetf codes` describes them, and --format gguf holds them all."
        )
