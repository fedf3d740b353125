import math
from dataclasses import fields

import pytest

from freetf import FreeTransformerConfig
from freetf.errors import UserError

NUMBERS = [f.name for f in fields(FreeTransformerConfig) if f.type in (int, float, int | None)]


@pytest.mark.parametrize("value", [10**20, -(10**20), 10**5000, 1e300, math.inf, math.nan], ids=lambda _: "")
def test_a_vast_number_is_refused_in_every_field(value):
    assert {"latent_span", "free_bits", "head_dim"} <= set(NUMBERS)
    for name in NUMBERS:
        with pytest.raises(UserError, match=f"{name} must be finite"):
            FreeTransformerConfig(**{name: value})
    with pytest.raises(UserError, match=r"rope_scaling\.factor must be finite"):
        FreeTransformerConfig(rope_scaling={"rope_type": "linear", "factor": value})


@pytest.mark.parametrize("name", ["vocab_size", "d_model", "n_layers", "head_dim", "d_ff", "embedding_rank"])
def test_a_size_that_no_machine_could_build_is_refused(name):
    with pytest.raises(UserError, match=f"{name} must be"):
        FreeTransformerConfig(**{name: 2**30})


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": -1}, {"temperature": "hot"}, {"top_k": 0}, {"top_k": 1.5}, {"top_p": 2}, {"min_p": 0.1}],
)
def test_sampling_that_generation_could_not_use_is_refused(sampling):
    with pytest.raises(UserError, match=f"sampling.*{next(iter(sampling))}"):
        FreeTransformerConfig(sampling=sampling)
