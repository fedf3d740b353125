"""Which runs take their steps in bf16 on a CPU. All else stays in float32 there."""

from freetf.config.schema import RunConfig
from freetf.model.config import FreeTransformerConfig
from freetf.model.precision import cpu_has_bf16

MIN_WIDTH = 128  # a narrower model's step goes to other work than products


def has_bf16_steps(settings: RunConfig, config: FreeTransformerConfig, gpu: bool) -> bool:
    """Whether `trainer.precision=auto` means `Bf16Steps`. It was measured only on models from scratch."""
    # FSDP2 has its own bf16. Autocast's copies of its float32 weights would lose a micro-batch's gradients.
    automatic = settings.trainer.precision == "auto" and not gpu and settings.trainer.strategy != "fsdp"
    return automatic and settings.init_from is None and config.d_model >= MIN_WIDTH and cpu_has_bf16()
