"""A Free Transformer and its baselines, over seeds."""

import logging
from collections.abc import Sequence
from pathlib import Path

from freetf.config.loading import read_run_config
from freetf.errors import UserError
from freetf.experiments.runner import Variant, make_variant, refuse_keys
from freetf.runs.spec import make_spec

log = logging.getLogger(__name__)

DEEPER = "baseline-deeper"
VARIANTS = {
    "free-token": ["model.free_bits_scope=token"],
    "free-sequence": ["model.free_bits_scope=sequence"],
    "baseline": ["model.latent_bits=0"],
}


def compared_variants(
    out: Path, shared: list[str], seeds: Sequence[int], added: Sequence[tuple[str, list[str]]] = ()
) -> list[tuple[str, Variant]]:
    """Each run with its model's name. `shared` overrides apply to all; `added` are further models."""
    refuse_keys(shared, seed="use --seeds", **{"model.free_bits_scope": "it trains both scopes"})
    spec, models = make_spec(read_run_config(shared)[0]), dict(VARIANTS)
    if not spec.model.latent_bits:
        raise UserError("the model has no latent to compare: set model.latent_bits above 0.")
    if spec.settings.init_from is None:
        models[DEEPER] = [*VARIANTS["baseline"], f"model.n_layers={spec.model.n_layers + 1}"]
    else:
        log.warning(f"{DEEPER} is left out: init_from has no weights for a further block.")
    for name, overrides in added:
        if name in models:
            raise UserError(f"there already is a variant {name}: choose another name.")
        refuse_keys(overrides, seed="use --seeds")
        models[name] = overrides
    # Seed by seed, so that a sweep that is cut short still holds a whole comparison.
    return [
        (name, make_variant(out / f"{name}-seed{seed}", [*shared, *own, f"seed={seed}"]))
        for seed in seeds
        for name, own in models.items()
    ]
