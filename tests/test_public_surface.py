"""Programs and commands written for a release keep working. Never edit a released surface: add new ones."""

from pathlib import Path

import pytest

from freetf.cli.train import default_run_dir
from freetf.runs.overrides import read_run_config
from tests.surface import surface


def test_every_released_name_argument_flag_key_and_default_is_still_there():
    released = (Path(__file__).parent / "fixtures/surface_v1.txt").read_text().splitlines()
    assert len(released) == 616
    assert sorted(set(released) - set(surface())) == []


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        ("", "free_small-stdlib-0aace5"),
        ("model=free_tiny optimizer=adamw seed=3", "free_tiny-stdlib-be3578"),
        ("experiment=synthetic", "synthetic-346b72"),
        ("experiment=free_8b", "free_8b-5f7751"),
        (
            "data=tinystories train.steps=9 train.final_free_bits=0.1 train.freeze_first_half=true",
            "free_small-tinystories-c3e504",
        ),
        ("init_from=HuggingFaceTB/SmolLM2-135M data=files data.path=/texts", "SmolLM2-135M-files-ed9d2b"),
        (
            "data=mixture +data.sources.a={path:/a,weight:3} +data.sources.b={source:stdlib}",
            "free_small-mixture-6a5585",
        ),
    ],
)
def test_a_released_command_keeps_its_default_folder(command, folder):
    assert default_run_dir(*read_run_config(command.split())) == Path("runs", folder)
