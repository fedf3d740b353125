"""The recipes that no test can train: their dry runs, and what they take from the paper."""

import re

import pytest

from freetf.cli import train
from freetf.runs.settings import as_settings
from freetf.runs.spec import make_spec


@pytest.mark.parametrize(
    ("arguments", "parameters", "tokens"),
    [
        ("experiment=fineweb_124m trainer.devices=1", 131e6, 2.5e9),
        ("experiment=fineweb_124m trainer.devices=1 model.latent_bits=0", 124e6, 2.5e9),
        ("experiment=paper_1_5b trainer.devices=8 trainer.num_nodes=4", 1.66e9, 47e9),
        ("experiment=paper_8b trainer.devices=8 trainer.num_nodes=32", 8.54e9, 200e9),
    ],
)
def test_a_recipe_fits_gpus_of_80_gb_and_sees_no_token_twice(
    arguments, parameters, tokens, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert train.run([*arguments.split(), "trainer.accelerator=cuda", "dry_run=true"]) == 0
    rows = re.findall(r"^ *(\w.*?)  +([\d,.]+)", capsys.readouterr().out, re.MULTILINE)
    found = {name: float(value.replace(",", "")) for name, value in rows}
    assert found["parameters"] == pytest.approx(parameters, rel=0.005)
    assert found["tokens"] == pytest.approx(tokens, rel=1e-4)
    assert found["tokens"] < as_settings(arguments.split()).data.max_tokens
    assert found["estimated memory per device"] < 60 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "shape"), [("paper_1_5b", (28, 1536, 12, 2, True)), ("paper_8b", (32, 4096, 32, 8, False))]
)
def test_the_papers_recipes_have_its_model_and_none_of_our_departures(name, shape):
    settings = as_settings([f"experiment={name}"])
    c = make_spec(settings).model
    assert (c.n_layers, c.d_model, c.n_heads, c.kv_heads, c.tie_embeddings) == shape
    assert c.vocab_size == settings.data.vocab_size == 2**17 and c.embedding_rank is None
    assert (c.latent_bits, c.latent_groups, c.latent_init, c.latent_residual) == (16, 1, "plain", False)
    assert (c.free_bits, c.free_bits_scope, c.kl_floor, c.has_independent_latents) == (0.5, "token", 0, True)
