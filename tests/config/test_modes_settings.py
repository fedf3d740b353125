import pytest
import yaml

from freetf import FreeTransformerConfig
from freetf.cli import train
from freetf.errors import UserError
from freetf.runs.settings import as_settings
from freetf.runs.spec import make_spec

EXACT = "model.latent_posterior=exact"


def model_of(*arguments):
    return make_spec(as_settings(arguments)).model


def test_modes_have_two_bits_unless_told_otherwise():
    assert FreeTransformerConfig(latent_posterior="exact").n_codes == 4
    assert FreeTransformerConfig().latent_bits == 16
    for wrong in ({"latent_bits": 16}, {"latent_groups": 2}, {"free_bits": 1.0}):
        with pytest.raises(UserError, match=next(iter(wrong))):
            FreeTransformerConfig(latent_posterior="exact", **wrong)


@pytest.mark.parametrize("preset", ["model=free_small", "model=paper_8b", "experiment=rules"])
def test_a_presets_encoder_gives_way_to_modes(preset):
    model = model_of(preset, EXACT)
    assert (model.n_codes, model.latent_groups, model.has_encoder) == (4, 1, False)
    assert model_of(preset, EXACT, "model.latent_bits=3").n_codes == 8


def test_a_presets_modes_give_way_to_an_encoder_or_a_baseline():
    settings = as_settings(["experiment=modes", "data=stdlib", "model.latent_posterior=encoder"])
    assert "latent_bits" not in settings.model and settings.train.codes_first == 0
    assert as_settings(["experiment=modes", "data=stdlib", "model.latent_bits=0"]).model["latent_bits"] == 0


def test_a_users_file_is_held_to_the_rules_and_a_runs_config_is_not(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("model.latent_groups: 2\nmodel.latent_bits: 4")
    with pytest.raises(UserError, match=r"model\.latent_groups needs an encoder"):
        as_settings(["--config", str(file), EXACT])
    file.write_text(yaml.safe_dump(make_spec(as_settings(["experiment=rules"])).resolved()))
    assert model_of("--config", str(file), EXACT).n_codes == 4
    file.write_text(yaml.safe_dump(make_spec(as_settings([EXACT, "model.latent_bits=3"])).resolved()))
    assert model_of("--config", str(file), EXACT).n_codes == 8


@pytest.mark.parametrize(
    "arguments",
    [
        [EXACT, "model.free_bits=0.5"],
        [EXACT, "train.final_free_bits=1"],
        [EXACT, "data.mask_documents=false"],
        [EXACT, "train.particles=64"],
        [EXACT, "train.particle_tokens=64"],
        [EXACT, "optimizer.latent_lr=0.1"],
        ["model.latent_bits=0", "model.latent_posterior=exakt"],
        ["train.codes_first=0.5"],
    ],
)
def test_a_key_that_would_do_nothing_is_refused(arguments):
    with pytest.raises(UserError, match=arguments[-1].partition("=")[0].removeprefix("model.")):
        model_of(*arguments)


def test_the_help_and_a_dry_run_know_modes(capsys):
    train.run([EXACT, "--help"])
    assert "latent_bits: 2 " in capsys.readouterr().out
    sizes = []
    for bits in (0, 2):
        train.run([EXACT, f"model.latent_bits={bits}", "dry_run=true"])
        sizes.append(int(capsys.readouterr().out.partition("parameters")[2].split()[0].replace(",", "")))
    assert sizes[1] - sizes[0] == 4 * 128


def test_a_baseline_keeps_the_stored_options_that_a_resume_compares(tmp_path):
    file, first = tmp_path / "config.yaml", as_settings(["model.latent_bits=0", "train.codes_first=0.5"])
    file.write_text(yaml.safe_dump(make_spec(first).resolved()))
    assert as_settings(["--config", str(file)]).train.codes_first == 0.5
