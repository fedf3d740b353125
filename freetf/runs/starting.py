"""The weights that a run starts from."""

from pathlib import Path
from typing import Any

import torch

from freetf.errors import UserError
from freetf.model.lora import adapters, decoder_names
from freetf.model.transformer import FreeTransformer
from freetf.runs.spec import RunSpec
from freetf.weights import folder
from freetf.weights.description import is_ours
from freetf.weights.lazy import Weights
from freetf.weights.locating import resolve
from freetf.weights.pretrained import open_pretrained
from freetf.weights.reading import as_base, open_weights


def starting_weights(
    spec: RunSpec, model: FreeTransformer, run_dir: Path
) -> tuple[Weights, dict[str, Any] | None]:
    """Those of `init_from`, unread. With LoRA, also what checkpoints say in place of the frozen ones."""
    name = str(spec.settings.init_from)
    if is_ours(origin := resolve(name)):
        if (custom := folder.stored_class(origin)) and not folder.class_name(model):
            raise folder.custom_class_error(name, custom)
        weights = open_weights(origin)
        if not custom:
            with torch.device("meta"):
                folder.require_fit(FreeTransformer(spec.model), weights, origin)
        elif lacking := [key for key in model.state_dict() if key not in weights and ".lora." not in key]:
            raise UserError(f"{origin} lacks {lacking[0]}: use the classes that it was saved with.")
    else:
        weights = open_pretrained(name, spec.settings.seed, spec.settings.model_fields)[1]
    if not adapters(model):
        return weights, None
    frozen = decoder_names(model) - {key for key, p in model.named_parameters() if p.requires_grad}
    return as_base(name, origin, weights, frozen, run_dir)
